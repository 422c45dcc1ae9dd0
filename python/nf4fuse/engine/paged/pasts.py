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


def shown_tokens(cached: int) -> int:
    """A count of shared tokens as clients may see it: in whole pages.

    With the exact count, one could guess another's prompt a token at a time.
    """
    return cached - cached % PAGE_TOKENS


class Pasts:
    """A row that is longer than `switch` has longrope's other rotary table."""

    def __init__(self, pool: Pool, switch: int, shares_prefixes: bool) -> None:
        self.pool, self._switch, self.shares_prefixes = pool, switch, shares_prefixes
        self._prefixes = Prefixes(pool) if shares_prefixes else None
        self._pasts: dict[Row, Past] = {}

    def of(self, row: Row) -> Past:
        """A row that has just passed the switch is read again, as in transformers' Phi3."""
        past, first_angle = self._pasts.get(row), self._first_angle(row.length)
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
        """Takes a longer prefix than it has, if there is one. Gives the gain in `shown_tokens`."""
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
        shown = shown_tokens(row.cached_tokens)
        row.cached_tokens += spared
        row.furthest = max(row.furthest, prefix.length)
        return shown_tokens(row.cached_tokens) - shown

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

    def _first_angle(self, length: int) -> int:
        return self._switch if length > self._switch else 0

    def _find(self, row: Row) -> Prefix | None:
        if not self._prefixes:
            return None
        kind = row.client, row.adapter, self._first_angle(row.length)
        return self._prefixes.find(row.between(0, row.length), kind, row.scored_alternatives)

    def _offer(self, row: Row, past: Past) -> None:
        if not self._prefixes:
            return
        # A row that has since passed the switch was scored with the other table.
        has_scores = row.scores_prompt and past.first_angle == self._first_angle(len(row.prompt))
        scores = (row.alternatives, row.prompt_logprobs) if has_scores else None
        kind = row.client, row.adapter, past.first_angle
        self._prefixes.add(past.ids, kind, past.tables, scores)
