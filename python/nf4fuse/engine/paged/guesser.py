"""Has a draft model guess rows' next tokens, a step of its own for each.

A sampled row's guess is drawn with that row's own noise. So the closer the two models' logits are,
the more often it is the very token that the row will draw, and no draw has to be corrected.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter

import torch

from ...backends.delta_net import LOGGED_TOKENS
from ...backends.sampler import Draw
from ..draft_policy import Calibration, Ledger
from ..drafts import Budget, Opening
from ..model import Model
from ..rows import Row
from ..transfer import to_device
from .block_manager import SequenceState
from .cache import PagedCache
from .compiling import borrow, give_back
from .screen import SamplingStep
from .step import Run, flatten

_MOST_ROWS = 16  # with more, a step has no time to spare for guesses
# The draft model need not see all of a row, only its first token and its last ones. It begins with
# as many as it can afford, and begins again when it has its limit.
_FEWEST_SEEN = 32
_MOST_SEEN = 2048
_MOST_NEW_TOKENS = 512  # in a step
_SHARE_OF_CACHE = 4  # by default it takes at most one in so many of the bytes that a cache may


@dataclass
class _Shadow:
    """A row as the draft model has it."""

    state: SequenceState
    skipped: int  # of the row's tokens, after the first
    # What it has run since `state.ids`: tokens that the row had, and then guesses.
    certain: list[int] = field(default_factory=list)
    guessed: list[int] = field(default_factory=list)


@dataclass
class _Chain:
    """One row's guesses for one step."""

    opening: Opening
    length: int  # of the row, before them
    guesses: list[tuple[int, float]] = field(default_factory=list)  # each with its probability
    taken: int = 0  # of those, into the draft
    chance: float = 1.0  # that the taken ones are all right


class Guesser:
    """Guesses for `target`. It raises what `borrow` does, if the engine cannot run `model`."""

    def __init__(
        self, model: Model, target: Model, max_cache_bytes: int | None, token_cost: float
    ) -> None:
        self.model = model
        self._vocabulary = target.vocabulary
        self._loan = borrow(model)
        self._compiled = self._loan.compiled
        self._cache = PagedCache(model, self._compiled, None, shares_prefixes=False)
        self._most_pages = self._cache.usual_pages // _SHARE_OF_CACHE
        if max_cache_bytes:
            self._most_pages = max_cache_bytes // self._cache.layout.page_bytes
        self._step = SamplingStep(self._compiled, None, {})
        self._calibration = Calibration()
        self._ledger = Ledger(token_cost, _size(model) / _size(target))
        self._shadows: dict[Row, _Shadow] = {}
        self._chains: list[_Chain] = []  # of the step under way
        self._most_rows = 0
        self._most_seen = 0

    def close(self, is_sound: bool) -> None:
        self._step = SamplingStep(self._compiled, None, {})  # frees the screen
        self._cache.free()
        if is_sound:
            give_back(self.model, self._loan)

    def reserve(self, rows: int, length: int) -> None:
        """While nothing runs, makes ready for that many rows, of up to that length.

        Short of memory, it keeps the length and takes fewer rows. It raises MemoryError for none.
        """
        cache = self._cache
        layout = cache.layout
        rows = max(min(rows, _MOST_ROWS), self._most_rows)
        length = min(length, _MOST_SEEN, self._compiled.switch, self._compiled.context)
        length = max(length, self._most_seen)
        while length > 1 and layout.held(0, length) > self._most_pages:
            length //= 2
        if not (rows := min(rows, self._most_pages // layout.held(0, length))):
            raise MemoryError("the draft model's cache has no room for one row")
        if rows > self._most_rows or length > self._most_seen:
            pages = rows * layout.held(0, length)
            self._shadows = {}
            cache.allocate(length, pages, self._most_pages)
            self._most_rows = rows
            self._most_seen = length

    def warm_ups(self) -> list[Callable[[], object]]:
        if not self._most_rows:
            return []
        return self._compiled.step().warm_ups(_MOST_NEW_TOKENS, self._most_rows, self._most_rows)

    def release(self, row: Row) -> None:
        if shadow := self._shadows.pop(row, None):
            self._cache.blocks.free(shadow.state)

    def fill(self, openings: Sequence[Opening], budget: Budget) -> None:
        """Gives drafts to the rows for which that repays. The others' are left empty."""
        self._chains = []
        chains = [
            _Chain(each, each.row.length)
            for each in openings
            if each.own_chance < self._mean_rate(each.row)
        ]
        steps_left = max([chain.opening.row.tokens_left for chain in chains], default=0)
        if not chains or not (self._ledger.is_trial_due or self._promises(chains, budget)):
            return
        chains = self._chains = self._admit(chains, self._ledger.available(steps_left))
        while chains:
            for chain, guess in zip(chains, self._guess(chains, steps_left, budget), strict=True):
                self._extend(chain, *guess, budget)
            chains = [chain for chain in chains if self._may_go_on(chain)]
            if self._ledger.available(steps_left) <= 0 or not self._promises(chains, budget):
                break

    def learn(self, tokens: int, rows: int, seconds: float) -> None:
        """Learns from a step of the model, in which `rows` rows got a new token."""
        guesses = 0
        right = 0
        for chain in self._chains:
            row = chain.opening.row
            got = row.between(chain.length, row.length)
            for (guess, probability), token in zip(chain.guesses, got, strict=False):
                self._calibration.learn(row.params.is_greedy, probability, guess == token)
                if guess != token:
                    break
            guesses += chain.taken
            right += min(chain.taken, max(len(got) - 1, 0))
        self._chains = []
        self._ledger.note_step(tokens, rows, guesses, right, seconds)

    def _mean_rate(self, row: Row) -> float:
        return self._calibration.mean_rates[row.params.is_greedy]

    def _promises(self, chains: Sequence[_Chain], budget: Budget) -> bool:
        """Whether one more guess for each is likely to repay the step that makes them."""
        chances = [chain.chance * self._mean_rate(chain.opening.row) for chain in chains]
        return budget.repays(chances, self._ledger.draft_cost(len(chains)))

    def _admit(self, chains: list[_Chain], credit: float) -> list[_Chain]:
        """The chains whose rows the draft model has room for, and can afford to catch up with."""
        # Some credit must be left for the first guesses.
        spare = min(self._ledger.affordable_tokens(credit * 2 / 3), _MOST_NEW_TOKENS)
        half = max(self._most_seen // 2, 1)
        admitted = []
        for chain in chains:
            row = chain.opening.row
            missing = self._catch_up(row)
            if not 0 < len(missing) <= spare:
                seen = min(row.length, spare, max(self._most_seen + 1 - row.tokens_left, half))
                has_room = row in self._shadows or len(self._shadows) < self._most_rows
                if not has_room or seen < min(row.length, _FEWEST_SEEN, half):
                    continue
                self.release(row)
                state = SequenceState(self._cache.pool.empty_tables(), 0)
                self._shadows[row] = _Shadow(state, row.length - seen)
                missing = row.between(0, 1) + row.between(row.length - seen + 1, row.length)
            self._shadows[row].certain = missing
            spare -= len(missing)
            admitted.append(chain)
        return admitted

    def _catch_up(self, row: Row) -> list[int]:
        """Keeps what its shadow has run rightly, and gives the tokens that it then lacks.

        The list is empty if the row needs a new shadow.
        """
        shadow = self._shadows.get(row)
        if not shadow or row.length - shadow.skipped > self._most_seen:
            return []
        state = shadow.state
        start = shadow.skipped + len(state.ids) + len(shadow.certain)
        if row.length <= start:  # the step that it guessed for has failed
            return []
        later = row.between(start, row.length)
        pairs = zip(shadow.guessed, later[:-1], strict=False)
        right = [guess for guess, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        if shadow.certain:
            self._cache.blocks.end_step(state, shadow.certain + right)
        shadow.certain = []
        shadow.guessed = []
        return later[len(right) :]

    def _guess(
        self, chains: Sequence[_Chain], steps_left: int, budget: Budget
    ) -> list[tuple[int, float]]:
        """One step of the draft model. Gives each chain's next token, and its probability."""
        start = perf_counter()
        runs = [self._next_run(chain) for chain in chains]
        ends = list(itertools.accumulate(len(run.ids) for run in runs))
        draws = [self._next_draw(chain, slot) for slot, chain in enumerate(chains)]
        inputs = flatten(runs, [end - 1 for end in ends])
        inputs.ids[inputs.ids >= self.model.vocabulary] = 0  # added tokens, or padding
        logits, tokens, _ = self._step.run(inputs, draws, False, steps_left)
        inverses = [[draw.inverse_temperature or 1.0] for draw in draws]
        factors = to_device(
            torch.tensor(inverses, dtype=torch.float32, device="cpu"), logits.device
        )
        probabilities = (logits * factors).softmax(1).gather(1, tokens.clamp(min=0)[:, None])
        guesses = list(zip(tokens.tolist(), probabilities[:, 0].tolist(), strict=True))
        self._ledger.note_draft_step(ends[-1], perf_counter() - start)
        budget.spend(self._ledger.draft_cost(len(chains)))
        return guesses

    def _next_run(self, chain: _Chain) -> Run:
        shadow = self._shadows[chain.opening.row]
        state = shadow.state
        shadow.guessed = list(chain.opening.draft)
        ids = shadow.certain + shadow.guessed
        start = len(state.ids)
        transitions = self._cache.blocks.begin_step(state, len(shadow.certain), len(shadow.guessed))
        state.tables = self._cache.pool.extended(state.tables, start + len(ids))
        # A recurrent state must start from the certain tokens again, or it could not go back.
        done = len(ids) - 1 if shadow.guessed and transitions is None else 0
        return Run(ids[done:], start + done, 0, state.tables, transitions)

    def _next_draw(self, chain: _Chain, slot: int) -> Draw:
        """The row's own draw, without its schema, and without a top-p that takes the whole head."""
        row = chain.opening.row
        draft = chain.opening.draft
        last_token = draft[-1] if draft else row.last_token
        draw = row.sampler.draw(slot, row.prompt, len(row.tokens) + len(draft), last_token)
        return draw._replace(top_p=1.0) if draw.needs_every_logit else draw

    def _extend(self, chain: _Chain, token: int, probability: float, budget: Budget) -> None:
        chain.guesses.append((token, probability))
        chance = chain.chance * self._calibration.rate(
            chain.opening.row.params.is_greedy, probability
        )
        if 0 <= token < self._vocabulary and budget.try_add(chance):
            chain.opening.draft.append(token)
            chain.taken += 1
            chain.chance = chance

    def _may_go_on(self, chain: _Chain) -> bool:
        row, draft, room, _ = chain.opening
        if self._cache.layout.state_tables:
            room = min(room, LOGGED_TOKENS)
        room = min(room, self._most_seen - (row.length - self._shadows[row].skipped) + 1)
        return len(chain.guesses) == len(draft) < room and draft[-1] not in row.params.end_ids


def _size(model: Model) -> int:
    """The bytes of its weights, which a step has to read."""
    return sum([parameter.nbytes for parameter in model.module.parameters()])
