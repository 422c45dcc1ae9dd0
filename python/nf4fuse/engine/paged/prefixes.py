"""The pages that rows have filled, found again by their tokens: a tree with a node for each page.

Nodes are compared by the tokens themselves, never by a hash. The tree lives as long as its pool,
which serves one model as it was when the call, the job or the server began.

A recurrent model can go on only from where it has a saved state. Those hang on the node of the last
full page before them.
"""

import bisect
import functools
import operator
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...backends.program import PAGE_TOKENS
from ..logprobs import Logprobs
from .pages import pages_for
from .pool import Pool
from .recurrent import SavedState

_IDS = operator.attrgetter("ids")
_MOST_NEIGHBOURS = 64  # that a search tries on each side, as a server may hold many thousands


class _Node:
    """Up to a page of tokens. Only a full one has children."""

    def __init__(self, parent: "_Node | None" = None, ids: tuple[int, ...] = ()) -> None:
        self.parent = parent
        self.ids = ids
        self.pages: list[int] = []  # one for each table; -1 once the pool has taken it back
        self.children: list[_Node] = []  # sorted by their ids
        self.scores: dict[int, Logprobs] = {}  # of its first tokens, by the count of alternatives
        # By their tokens after this node's, each with the ids that it has logged.
        self.states: dict[tuple[int, ...], tuple[SavedState, list[int]]] = {}

    def scored(self, alternatives: int) -> int:
        """How many of its tokens are scored. A row's first token has no score, and needs none."""
        if alternatives not in self.scores:
            return 0
        return len(self.scores[alternatives].values) + (not (self.parent and self.parent.parent))

    def nearest(self, ids: tuple[int, ...], alternatives: int | None) -> tuple["_Node", int]:
        """The child that begins with the most of those tokens, and how many."""
        best = self
        most = 0
        middle = bisect.bisect_left(self.children, ids, key=_IDS)
        for places in (range(middle, len(self.children)), range(middle - 1, -1, -1)):
            for child in map(self.children.__getitem__, places[:_MOST_NEIGHBOURS]):
                if (count := _common_length(child.ids, ids)) <= most:
                    break  # those further out have no more in common
                if count < len(child.ids) and min(child.pages) < 0:
                    continue  # with a page lost, it only leads to its children
                count = count if alternatives is None else min(count, child.scored(alternatives))
                if count > most:
                    best = child
                    most = count
        return best, most

    def lose(self, table: int) -> None:
        node = self
        self.pages[table] = -1
        while node.parent and not node.children and max(node.pages) < 0:
            node.parent.children.remove(node)
            node = node.parent


class Prefix(NamedTuple):
    """The cached start of a row, which it need not prefill."""

    length: int
    tables: np.ndarray  # its last page may hold other tokens after these
    scores: list[Logprobs]  # in pieces: at least those of its tokens 1 to `length`
    state: SavedState | None = None
    branch: int = 0  # what its length would be, were there a state for that


class Prefixes:
    """The tree of cached prefixes.

    Rows share only within a `kind`: their client, their adapter and their rotary table.
    `alternatives` is None, unless a row is scored.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # A root lives as long as its children hold it, so past clients leave nothing behind.
        self._roots = weakref.WeakValueDictionary[Hashable, _Node]()

    def find(self, ids: list[int], kind: Hashable, alternatives: int | None) -> Prefix | None:
        """The longest cached prefix of those ids, if any.

        The last token is left to prefill, for its logits. So is the last scored one.
        """
        if (root := self._roots.get(kind)) is None:
            return None
        node = root
        path: list[_Node] = []
        length = 0
        while length == len(path) * PAGE_TOKENS:
            node, count = node.nearest(tuple(ids[length : length + PAGE_TOKENS]), alternatives)
            path.append(node)
            length += count
        most = min(length, len(ids) - 1) if alternatives is None else length - 1
        if most <= 0:
            return None
        pages = np.array([node.pages for node in path[: pages_for(most)]], np.int32).T
        is_recurrent = self._pool.layout.state_tables > 0
        branch = most if is_recurrent else 0
        starts = _saved_starts([root, *path], ids, most) if is_recurrent else _paged_starts(most)
        for length, state in starts:
            is_behind = np.arange(pages_for(length)) < self._pool.layout.behind(length)[:, None]
            tables = np.where(is_behind, -1, pages[:, : pages_for(length)])
            if (is_behind | (tables >= 0)).all():
                scored = path[: pages_for(length + 1)] if alternatives is not None else []
                scores = [node.scores[alternatives or 0] for node in scored]
                return Prefix(length, tables, scores, state, branch)
        return Prefix(0, pages[:, :0], [], None, branch)

    def add(
        self,
        ids: list[int],
        kind: Hashable,
        tables: np.ndarray,
        scores: tuple[int, Logprobs] | None,
        state: SavedState | None = None,
    ) -> None:
        """Keeps a row's pages, which hold those tokens. The row may go on to fill the last one."""
        node = self._roots.setdefault(kind, _Node())
        for start, pages in zip(range(0, len(ids), PAGE_TOKENS), tables.T.tolist(), strict=False):
            own = tuple(ids[start : start + PAGE_TOKENS])
            if state and start < state.length <= start + PAGE_TOKENS:
                self._keep_state(node, own[: state.length - start], state, ids[state.length :])
            node = self._child(node, own, pages)
            if scores:
                alternatives, logprobs = scores
                end = min(start + len(own), len(logprobs.values) + 1)
                if end - start > node.scored(alternatives):
                    node.scores[alternatives] = logprobs[max(start - 1, 0) : end - 1]

    def _keep_state(
        self, node: _Node, key: tuple[int, ...], state: SavedState, logged: list[int]
    ) -> None:
        """Keeps a state, unless one of the same tokens has already logged all that it has."""

        def lose() -> None:
            lost, _ = node.states.pop(key)
            self._pool.forget(lost.pages.tolist())

        if key in node.states:
            if node.states[key][1][: len(logged)] == logged:
                return
            lose()
        for page in state.pages.tolist():
            self._pool.keep(page, lose)
        node.states[key] = state, logged

    def _child(self, parent: _Node, ids: tuple[int, ...], pages: list[int]) -> _Node:
        """The one that begins with those tokens. It takes the pages, unless it has better ones."""
        node, count = parent.nearest(ids, None)
        if not count or count < min(len(ids), len(node.ids)):
            node = _Node(parent)
        if len(ids) > len(node.ids):
            if node.ids:
                parent.children.remove(node)
            self._pool.forget(node.pages)
            node.ids = ids
            node.pages = [-1] * len(pages)
            bisect.insort(parent.children, node, key=_IDS)
        for table, page in enumerate(pages if len(ids) == len(node.ids) else ()):
            if node.pages[table] < 0 <= page:
                node.pages[table] = page
                self._pool.keep(page, functools.partial(node.lose, table))
        return node


def _paged_starts(most: int) -> Iterator[tuple[int, None]]:
    """The lengths to try, the longest first. A window may have lost the pages that one needs."""
    for length in (most, *range((pages_for(most) - 1) * PAGE_TOKENS, 0, -PAGE_TOKENS)):
        yield length, None


def _saved_starts(path: list[_Node], ids: list[int], most: int) -> Iterator[tuple[int, SavedState]]:
    """The lengths that have a saved state, the longest first. The path begins at the root."""
    for depth in reversed(range(pages_for(most))):
        start = depth * PAGE_TOKENS
        states = path[depth].states
        for end in range(min(most, start + PAGE_TOKENS), start, -1) if states else ():
            if found := states.get(tuple(ids[start:end])):
                state, logged = found
                yield end + _common_length(logged, ids[end : min(most, end + len(logged))]), state


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    if first == second:
        return len(first)
    return [*map(operator.eq, first, second), False].index(False)
