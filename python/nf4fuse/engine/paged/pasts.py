"""What the cache holds of each running row, and how rows come to share it."""

import functools
from dataclasses import dataclass, field

import numpy as np

from ...backends.program import PAGE_TOKENS
from ..drafts import Drafter
from ..logprobs import Logprobs
from ..rows import Row
from .pool import Pool
from .prefixes import Prefix, Prefixes


@dataclass
class Past:
    tables: np.ndarray
    first_angle: int
    # Its own record, so that a step which fails halfway files no page under other tokens.
    ids: list[int] = field(default_factory=list)
    drafter: Drafter | None = None
    waited_at: int = -1  # its length when it last waited for another row's pages


class Pasts:
    """A row that is longer than `switch` has longrope's other rotary table."""

    def __init__(self, pool: Pool, switch: int, shares_prefixes: bool) -> None:
        self.pool, self._switch, self.shares_prefixes = pool, switch, shares_prefixes
        self._prefixes = Prefixes(pool) if shares_prefixes else None
        self._pasts: dict[Row, Past] = {}

    def of(self, row: Row) -> Past:
        """A row that has just passed the switch is read again, as in transformers' Phi3."""
        past, first_angle = self._pasts.get(row), self._first_angle(row)
        if past is None or past.first_angle != first_angle:
            self.release(row)
            past = self._pasts[row] = Past(self.pool.empty_tables(), first_angle)
        return past

    def unread(self, row: Row) -> int:
        """Counts a row's unread tokens. One that has yet to start counts on what it could share."""
        if past := self._pasts.get(row):
            return row.length - len(past.ids)
        prefix = self._find(row)
        return row.length - (prefix.length if prefix else 0)

    def share(self, row: Row, past: Past) -> int:
        """Takes a longer prefix than it has, if there is one. Gives the prompt tokens spared."""
        prefix = self._find(row)
        if not prefix or prefix.length <= len(past.ids):
            return 0
        spared = max(min(prefix.length, len(row.prompt)) - row.furthest, 0)
        tables = self.pool.shared(prefix.tables)
        self.pool.release(past.tables)
        past.tables, past.ids = tables, row.between(0, prefix.length)
        self.pool.unshare(tables, prefix.length, always=True)
        if prefix.scores and prefix.length > len(row.prompt_logprobs.values):
            scores = functools.reduce(Logprobs.then, prefix.scores, Logprobs())
            row.prompt_logprobs = scores[: prefix.length]
        row.cached_tokens += spared
        row.furthest = max(row.furthest, prefix.length)
        return spared

    def advance(self, row: Row, past: Past, ids: list[int]) -> None:
        """Notes that a step has read those tokens."""
        pages = len(past.ids) // PAGE_TOKENS
        is_in_prompt = len(past.ids) < len(row.prompt)
        past.ids += ids
        row.furthest = max(row.furthest, len(past.ids))
        if is_in_prompt or len(past.ids) // PAGE_TOKENS > pages:
            self._offer(row, past)
        if self.pool.layout.slides:
            self.pool.trim(past.tables, len(past.ids))

    def reorder(self, pasts: list[Past], sources: list[int]) -> None:
        """Beams take the pages of their parents."""
        moved = [
            (pasts[slot], pasts[source]) for slot, source in enumerate(sources) if slot != source
        ]
        taken = [(self.pool.shared(parent.tables), list(parent.ids)) for _, parent in moved]
        for (past, _), (tables, ids) in zip(moved, taken, strict=True):
            self.pool.release(past.tables)
            past.tables, past.ids = tables, ids
        for past, _ in moved:
            self.pool.unshare(past.tables, len(past.ids))

    def release(self, row: Row) -> None:
        if past := self._pasts.pop(row, None):
            self._offer(row, past)
            self.pool.release(past.tables)

    def _first_angle(self, row: Row) -> int:
        return self._switch if row.length > self._switch else 0

    def _find(self, row: Row) -> Prefix | None:
        if not self._prefixes:
            return None
        ids = row.between(0, row.length)
        return self._prefixes.find(
            ids, (row.adapter, self._first_angle(row)), row.scored_alternatives
        )

    def _offer(self, row: Row, past: Past) -> None:
        if self._prefixes:
            scores = (row.alternatives, row.prompt_logprobs) if row.scores_prompt else None
            self._prefixes.add(past.ids, (row.adapter, past.first_angle), past.tables, scores)
