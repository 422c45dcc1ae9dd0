"""Which tokens a step reads: those of the rows that decode, pieces of prompts, and then drafts."""

from typing import NamedTuple

from ...backends.program import PAGE_TOKENS
from ..drafts import Budget, Drafter
from ..rows import Group, Row
from .pasts import Past, Pasts
from .pool import pages_for

_WORTH_WAITING = 8  # tokens, for which a row rather waits a step than reads them beside another


class StepSize(NamedTuple):
    """The most that a step has of each."""

    rows: int
    prompt_tokens: int  # enough for full speed, and few enough that decoding rows hardly wait
    scored_logits: int


class Piece(NamedTuple):
    """One row's tokens in a step."""

    row: Row
    past: Past
    start: int
    ids: list[int]
    draft: list[int]  # guesses of the tokens after those

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Plan:
    """Collects the pieces of the next step.

    `spare` counts the pages that sliding layers may hold beyond their need, for long pieces.
    """

    def __init__(self, pasts: Pasts, size: StepSize, vocabulary: int, spare: int) -> None:
        self._pasts, self._layout, self._spare = pasts, pasts.pool.layout, spare
        self.rows_left, self._tokens_left, logits = size
        self._logits_left = max(1, logits // vocabulary)
        self.pieces: list[Piece] = []
        self.cached_tokens = 0
        self._long_pieces: list[Piece] = []

    def add(self, group: Group) -> tuple[bool, bool]:
        """Gives whether the group is in the step, and whether it waits for one that is."""
        pasts, pieces, waits = list(map(self._pasts.of, group.rows)), list[Piece](), False
        length = group.rows[0].length
        for row, past in zip(group.rows, pasts, strict=True):
            if length - len(past.ids) > 1:
                self.cached_tokens += self._pasts.share(row, past)
        decodes = all([length - len(past.ids) == 1 for past in pasts])
        for row, past in zip(group.rows, pasts, strict=True):
            start = len(past.ids)
            if decodes:
                pieces.append(Piece(row, past, start, [row.last_token], []))
            elif self._is_being_read(row, past):
                waits, past.waited_at = True, start
            elif ids := self._cut(row, start, length - (len(pasts) > 1)):  # beams pick together
                pieces.append(Piece(row, past, start, ids, []))
                self._long_pieces.append(pieces[-1])
        self.pieces += pieces
        self.rows_left -= len(pieces)
        return bool(pieces), waits

    def add_drafts(self, most: int, token_cost: float, switch: int) -> None:
        """A draft ends with its row's page, so it needs no memory, and at longrope's switch."""
        budget = Budget(sum([len(piece.ids) for piece in self.pieces]), token_cost)
        for row, past, start, ids, draft in self.pieces:
            length = start + len(ids)
            if row.search or not row.tokens or length < row.length:
                continue
            if past.drafter is None:
                past.drafter = Drafter(row.between(0, length))
            past.drafter.extend(row.between(len(past.drafter), length))
            last = min(pages_for(length) * PAGE_TOKENS, len(row.prompt) + row.max_new_tokens - 1)
            last = min(last, switch) if length <= switch else last
            room = min(most, last - length, self._tokens_left, self._logits_left)
            draft += budget.draft(past.drafter, room)
            self._tokens_left -= len(draft)
            self._logits_left -= len(draft)

    def _cut(self, row: Row, start: int, end: int) -> list[int]:
        """As many of those tokens as the step has room for."""
        most = (
            min(self._tokens_left, self._logits_left) if row.awaits_scoring else self._tokens_left
        )
        end = min(end, start + most)
        if self._layout.slides:
            extra = max(self._layout.held(start, end) - self._layout.need(row.length), 0)
            if extra > self._spare:
                end, extra = min(end, (start // PAGE_TOKENS + 1) * PAGE_TOKENS), 0
            self._spare -= extra
        self._tokens_left -= end - start
        self._logits_left -= (end - start) * row.awaits_scoring
        return row.between(start, end)

    def _is_being_read(self, row: Row, past: Past) -> bool:
        """Whether another piece has the row's next tokens, so that it can share them after this."""
        end = len(past.ids) + _WORTH_WAITING
        if end >= row.length or not self._pasts.shares_prefixes:
            return False
        if past.waited_at == len(past.ids):  # in vain, and it might for ever
            return False
        (token,), wanted = row.between(end - 1, end), row.scored_alternatives
        return any(
            start < end <= start + len(ids)
            and ids[end - 1 - start] == token
            and own.first_angle == past.first_angle
            and other.client == row.client
            and wanted in (None, other.scored_alternatives)
            and other.between(0, end) == row.between(0, end)
            for other, own, start, ids, _ in self._long_pieces
        )
