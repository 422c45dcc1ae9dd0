"""What the cache holds of each running row, and how rows come to share it."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ...backends.delta_net import LOGGED_TOKENS
from ...backends.program import PAGE_TOKENS
from ..drafts import Drafter
from ..logprobs import Logprobs
from ..rows import Row
from .pool import Pool
from .prefixes import Prefix, Prefixes
from .recurrent import SavedState, transitions


@dataclass
class SequenceState:
    tables: np.ndarray
    rope_row_offset: int
    # Its own record, so that a step which fails halfway files no page under other tokens.
    ids: list[int] = field(default_factory=list)
    drafter: Drafter | None = None
    waited_at: int = -1  # its `reach` when it last waited for another row's pages
    # Of a recurrent model:
    saved: SavedState | None = None  # from which it goes on
    pending: SavedState | None = None  # which the step under way writes
    branch: int = 0  # where its prompt leaves all earlier ones. A state there may serve later ones.

    @property
    def reach(self) -> int:
        """How many of its row's tokens the cache has seen."""
        return max(len(self.ids), self.branch)


def shown_tokens(cached: int) -> int:
    """A count of shared tokens as clients may see it: in whole pages.

    With the exact count, one could guess another's prompt a token at a time.
    """
    return cached - cached % PAGE_TOKENS


class BlockManager:
    """Gives running rows their pages, and lets them share prefixes.

    A row that is longer than `switch` has longrope's other rotary table.
    """

    def __init__(self, pool: Pool, switch: int, shares_prefixes: bool) -> None:
        self.pool = pool
        self._switch = switch
        self.shares_prefixes = shares_prefixes
        self._prefixes = Prefixes(pool) if shares_prefixes else None
        self._states: dict[Row, SequenceState] = {}

    @property
    def rows(self) -> Iterable[Row]:
        """The rows that have a state in the cache."""
        return self._states.keys()

    def state_of(self, row: Row) -> SequenceState:
        """The row's state, which is an empty one at first.

        A row that has just passed the switch is prefilled again, as in transformers' Phi3.
        """
        state = self._states.get(row)
        rope_row_offset = self._rope_row_offset(row.length)
        if state is None or state.rope_row_offset != rope_row_offset:
            self.release(row)
            state = self._states[row] = SequenceState(self.pool.empty_tables(), rope_row_offset)
        return state

    def count_uncached(self, row: Row) -> int:
        """The tokens that a row must still compute. One that has yet to start counts on sharing."""
        if state := self._states.get(row):
            return row.length - len(state.ids)
        prefix = self._find(row)
        return row.length - (prefix.length if prefix else 0)

    def share(self, row: Row, state: SequenceState) -> int:
        """Takes a longer prefix than it has, if there is one. Gives the gain in `shown_tokens`."""
        prefix = self._find(row)
        state.branch = prefix.branch if prefix else 0
        if not prefix or prefix.length <= len(state.ids):
            return 0
        spared = max(min(prefix.length, len(row.prompt)) - row.max_cached_length, 0)
        tables = self.pool.shared(prefix.tables)
        self.pool.release(state.tables)
        state.tables = tables
        state.ids = row.between(0, prefix.length)
        self._replace_saved(state, self._held(prefix.state))
        self.pool.unshare(tables, prefix.length, always=True)
        if prefix.scores and prefix.length > len(row.prompt_logprobs.values):
            scores = functools.reduce(Logprobs.then, prefix.scores, Logprobs())
            row.prompt_logprobs = scores[: prefix.length]
        shown = shown_tokens(row.cached_tokens)
        row.cached_tokens += spared
        row.max_cached_length = max(row.max_cached_length, prefix.length)
        return shown_tokens(row.cached_tokens) - shown

    def begin_step(self, state: SequenceState, count: int, guesses: int) -> np.ndarray | None:
        """Takes the pages for that many more tokens, and a draft. Gives any Run.transitions."""
        start = len(state.ids)
        state.tables = self.pool.extended(state.tables, start + count)
        if not self.pool.layout.state_tables:
            return None
        # The end of a prompt is logged too, since prompts often part just before it.
        logged = min(count - 1 + guesses, LOGGED_TOKENS)
        pages = state.pending.pages if state.pending else self.pool.new_state()
        state.pending = SavedState(pages, start + count + guesses - logged, logged)
        return transitions(state.saved, state.pending, start)

    def end_step(self, state: SequenceState, ids: list[int]) -> None:
        state.ids += ids
        self._replace_saved(state, state.pending)
        state.pending = None

    def advance(self, row: Row, state: SequenceState, ids: list[int]) -> None:
        """Ends a step that has cached those tokens, and offers them to other rows."""
        pages = len(state.ids) // PAGE_TOKENS
        is_in_prompt = len(state.ids) < len(row.prompt)
        self.end_step(state, ids)
        row.max_cached_length = max(row.max_cached_length, len(state.ids))
        if is_in_prompt or len(state.ids) // PAGE_TOKENS > pages:
            self._offer(row, state, state.saved if is_in_prompt else None)
        if self.pool.layout.slides:
            self.pool.trim(state.tables, len(state.ids))

    def reorder(self, states: list[SequenceState], sources: list[int]) -> None:
        """Beams take the pages of their parents."""
        moved = [
            (states[slot], states[source]) for slot, source in enumerate(sources) if slot != source
        ]
        taken = [
            (self.pool.shared(parent.tables), list(parent.ids), self._held(parent.saved))
            for _, parent in moved
        ]
        for (state, _), (tables, ids, saved) in zip(moved, taken, strict=True):
            self.pool.release(state.tables)
            state.tables = tables
            state.ids = ids
            self._replace_saved(state, saved)
        for state, _ in moved:
            self.pool.unshare(state.tables, len(state.ids))

    def release(self, row: Row) -> None:
        if state := self._states.pop(row, None):
            self._offer(row, state, state.saved)
            self.free(state)

    def free(self, state: SequenceState) -> None:
        # First, so that the pool takes them back first: they are of no use without the keys.
        for saved in filter(None, (state.pending, state.saved)):
            self.pool.release(saved.pages)
        self.pool.release(state.tables)

    def _held(self, saved: SavedState | None) -> SavedState | None:
        """Adds a holder to a saved state's pages, and returns the state."""
        if saved:
            self.pool.shared(saved.pages)
        return saved

    def _replace_saved(self, state: SequenceState, saved: SavedState | None) -> None:
        if state.saved:
            self.pool.release(state.saved.pages)
        state.saved = saved

    def _rope_row_offset(self, length: int) -> int:
        return self._switch if length > self._switch else 0

    def _find(self, row: Row) -> Prefix | None:
        if not self._prefixes:
            return None
        kind = row.params.client, row.params.adapter, self._rope_row_offset(row.length)
        return self._prefixes.find(row.between(0, row.length), kind, row.scored_alternatives)

    def _offer(self, row: Row, state: SequenceState, saved: SavedState | None) -> None:
        if not self._prefixes:
            return
        # A row that has since passed the switch was scored with the other table.
        has_scores = row.params.scores_prompt and state.rope_row_offset == self._rope_row_offset(
            len(row.prompt)
        )
        scores = (row.alternatives, row.prompt_logprobs) if has_scores else None
        kind = row.params.client, row.params.adapter, state.rope_row_offset
        self._prefixes.add(state.ids, kind, state.tables, scores, saved)
