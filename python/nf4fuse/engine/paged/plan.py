"""Which tokens a step has: those of the rows that decode, pieces of prompts, and then drafts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...backends.delta_net import LOGGED_TOKENS
from ...backends.program import PAGE_TOKENS
from ..drafts import Budget, Drafter, Opening
from ..next_tokens import Drafted
from ..rows import Group, Row
from .block_manager import BlockManager, SequenceState
from .pages import pages_for

_WORTH_WAITING = 8  # tokens, for which a row rather waits a step than prefills them beside another

Guess = Callable[[Sequence[Opening], Budget], None]  # as Guesser.fill


class StepSize(NamedTuple):
    """The most that a step has of each."""

    rows: int
    prompt_tokens: int  # enough for full speed, and few enough that decoding rows hardly wait
    scored_logits: int


@dataclass(slots=True)
class Piece:
    """One row's tokens in a step."""

    row: Row
    state: SequenceState
    start: int  # the position of the first
    ids: list[int]
    draft: list[int] = field(default_factory=list)  # guesses of the tokens after those
    scored: range = range(0)  # the positions whose successors in the prompt are scored
    # Its rows of the step's logits: for those positions; and for its last token and each guess.
    scored_logits: range = range(0)
    next_logits: range = range(0)

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    @property
    def picks(self) -> bool:
        """Whether the row gets a new token."""
        return bool(self.next_logits)

    @property
    def needs_logits(self) -> bool:
        """Whether it takes more than the sampler's tokens."""
        return bool(self.scored) or (self.picks and self.row.needs_logits)


class Plan(NamedTuple):
    groups: list[Group]
    pieces: list[Piece]
    picking: list[Drafted]  # the rows that get a new token
    wanted: list[int]  # the step's tokens that get logits, in the order of those
    cached_tokens: int  # of prompts, which rows have just taken from others


class Planner:
    """Collects the pieces of the next step, from among the running groups."""

    def __init__(
        self, blocks: BlockManager, size: StepSize, vocabulary: int, running: Sequence[Group]
    ) -> None:
        self._blocks = blocks
        self._layout = blocks.pool.layout
        self._rows_left = size.rows
        self._tokens_left = size.prompt_tokens
        self._logits_left = max(1, size.scored_logits // vocabulary)
        self._groups: list[Group] = []
        self._pieces: list[Piece] = []
        self._long_pieces: list[Piece] = []
        self._cached_tokens = 0
        self._spare = 0  # pages that sliding layers may hold beyond their need, for long pieces
        if self._layout.slides:
            rows = {*blocks.rows, *(row for group in running for row in group.rows)}
            self._spare = blocks.pool.count - sum(self._layout.need(row.length) for row in rows)

    def add(self, group: Group) -> bool:
        """Adds what fits of the group. Gives whether it is in the step, or waits for one in it."""
        if self._groups and (
            len(group.rows) > self._rows_left or group.isolation != self._groups[0].isolation
        ):
            return False
        pairs = [(row, self._blocks.state_of(row)) for row in group.rows]
        length = group.rows[0].length
        for row, state in pairs:
            if length - len(state.ids) > 1:
                self._cached_tokens += self._blocks.share(row, state)
        decodes = all([length - len(state.ids) == 1 for _, state in pairs])
        prefill_end = length - 1 if len(pairs) > 1 else length  # beams pick together
        pieces = []
        waits = False
        for row, state in pairs:
            start = len(state.ids)
            if decodes:
                pieces.append(Piece(row, state, start, [row.last_token]))
            elif self._is_being_prefilled(row, state):
                state.waited_at = state.reach
                waits = True
            elif ids := self._cut(row, state, prefill_end):
                pieces.append(Piece(row, state, start, ids))
                self._long_pieces.append(pieces[-1])
        if pieces:
            self._groups.append(group)
            self._pieces += pieces
            self._rows_left -= len(pieces)
        return bool(pieces) or waits

    def add_drafts(self, most: int, token_cost: float, switch: int, guesser: Guess | None) -> None:
        """Adds up to `most` guesses to each row that decodes.

        A draft ends with its row's page, so that it needs no memory, and at longrope's switch. Rows
        to which the guesser gives none guess from their earlier tokens.
        """
        openings = []
        for piece in self._pieces:
            row = piece.row
            state = piece.state
            length = piece.end
            if row.search or not row.tokens or length < row.length:
                continue
            if state.drafter is None:
                state.drafter = Drafter(row.between(0, length))
            state.drafter.extend(row.between(len(state.drafter), length))
            last = min(pages_for(length) * PAGE_TOKENS, length + row.tokens_left - 1)
            last = min(last, switch) if length <= switch else last
            if (room := min(most, last - length)) > 0:
                _, chance = next(state.drafter.guesses(), (0, 0.0))
                openings.append((Opening(row, piece.draft, room, chance), state.drafter))
        tokens = sum([len(piece.ids) for piece in self._pieces])
        budget = Budget(tokens, token_cost, max(min(self._tokens_left, self._logits_left), 0))
        if guesser:
            guesser([opening for opening, _ in openings], budget)
        for opening, drafter in openings:
            if not opening.draft:
                opening.draft.extend(budget.draft(drafter, opening.room))

    def finish(self) -> Plan:
        """Gives each piece its rows of the logits."""
        wanted: list[int] = []

        def want(first: int, count: int) -> range:
            wanted.extend(range(first, first + count))
            return range(len(wanted) - count, len(wanted))

        first_token = 0  # of the piece, among the step's
        for piece in self._pieces:
            row = piece.row
            if row.awaits_scoring:  # one that was preempted has some of its values already
                piece.scored = range(
                    len(row.prompt_logprobs.values), min(piece.end, row.length - 1)
                )
                first_scored = first_token + piece.scored.start - piece.start
                piece.scored_logits = want(first_scored, len(piece.scored))
            if piece.end == row.length and row.params.max_new_tokens:
                piece.next_logits = want(first_token + len(piece.ids) - 1, 1 + len(piece.draft))
            first_token += len(piece.ids) + len(piece.draft)
        picking = [Drafted(p.row, p.draft, p.next_logits) for p in self._pieces if p.picks]
        return Plan(self._groups, self._pieces, picking, wanted, self._cached_tokens)

    def _cut(self, row: Row, state: SequenceState, end: int) -> list[int]:
        """As many of its next tokens, up to `end`, as the step has room for."""
        start = len(state.ids)
        most = (
            min(self._tokens_left, self._logits_left) if row.awaits_scoring else self._tokens_left
        )
        end = min(end, start + most)
        if start + _WORTH_WAITING < state.branch < end - LOGGED_TOKENS:  # a piece's end has a state
            end = state.branch
        if self._layout.slides:
            extra = max(self._layout.held(start, end) - self._layout.need(row.length), 0)
            if extra > self._spare:
                end = min(end, (start // PAGE_TOKENS + 1) * PAGE_TOKENS)
                extra = 0
            self._spare -= extra
        self._tokens_left -= end - start
        self._logits_left -= (end - start) * row.awaits_scoring
        return row.between(start, end)

    def _is_being_prefilled(self, row: Row, state: SequenceState) -> bool:
        """Whether another piece has the row's next tokens, so that it can share them after this."""
        end = len(state.ids) + _WORTH_WAITING
        if end >= row.length or not self._blocks.shares_prefixes:
            return False
        if state.waited_at == state.reach:  # in vain, and it might for ever
            return False
        (token,) = row.between(end - 1, end)
        return any(
            other.start < end <= other.end
            and other.ids[end - 1 - other.start] == token
            and other.state.rope_row_offset == state.rope_row_offset
            and other.row.params.client == row.params.client
            and row.scored_alternatives in (None, other.row.scored_alternatives)
            and other.row.between(0, end) == row.between(0, end)
            for other in self._long_pieces
        )
