"""Runs rows on the engine. A step has the rows that decode, and beside them pieces of prompts.

Each step is planned, executed and committed:

    plan      chooses the rows' tokens, and the logits that each row gets
    execute   computes those logits and samples, and writes keys, values and states to the cache
    commit    notes what the cache now holds, once the rows have their new tokens
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from time import perf_counter

from ...backends import trust
from ...backends.delta_net import LOGGED_TOKENS
from ...backends.sampler import Draw
from ...backends.traits import Screen
from ...errors import is_out_of_memory
from ...hf.reasons import UnsupportedError
from ...torch_compat import is_any_autocast_on, without_autocast
from ..draft_model import warn_of_no_guesses
from ..drafts import Budget, Opening
from ..logprobs import measure
from ..model import Model
from ..next_tokens import StepOutput, Turn, pick_drafted
from ..rows import Group, Row
from ..runner import MOST_BATCHES, Capacity, Limits, Load, Runner
from ..transfer import wait
from . import ranks
from .cache import PagedCache
from .compiling import DistrustError, borrow, give_back
from .guesser import Guesser
from .pages import pages_for
from .plan import Plan, Planner, StepSize
from .screen import SamplingStep
from .step import Run, flatten

CPU_STEP = StepSize(64, 256, 2**25)
GPU_STEP = StepSize(256, 2048, 2**28)
# Where all rows are being scored, none waits for a token, and a longer step is a little faster.
_CPU_SCORING_FACTOR = 2
DRAFT_TOKENS = 15
# What a further token adds to a step of one token. A GPU's is not measured.
CPU_TOKEN_COST = 0.2
GPU_TOKEN_COST = 0.05


class Engine(Runner[Plan]):
    """The runner with a paged cache. For a model that it cannot run, it raises as `borrow` does."""

    name = "engine"
    can_preempt = True

    def __init__(
        self, model: Model, limits: Limits, widens: bool = False, draft: Model | None = None
    ) -> None:
        super().__init__(model, limits)
        self._loan = borrow(model, widens)
        compiled = self._loan.compiled
        self.compiled = ranks.LeadingModel(compiled, model.share.group) if model.share else compiled
        self.cache = PagedCache(
            model, self.compiled, limits.max_cache_bytes, limits.shares_prefixes
        )
        if model.share:
            ranks.open_caches(model.share.group, self.cache, limits.max_cache_bytes)
        self.is_batch_invariant = compiled.backend.TRAITS.is_batch_invariant
        on_cpu = model.device.type == "cpu"
        size = CPU_STEP if on_cpu else GPU_STEP
        self.step_size = size._replace(rows=limits.micro_batch_size or size.rows)
        self._token_cost = CPU_TOKEN_COST if on_cpu else GPU_TOKEN_COST
        self._guesser = self._open_guesser(draft) if draft and limits.draft_tokens != 0 else None
        screens: dict[int, Screen | None] = {}
        self._steps = {key: SamplingStep(self.compiled, key, screens) for key in model.adapters}
        self._last_steps: dict[Group, int] = {}  # the number of the last one that each was in
        self._step_numbers = itertools.count()

    def close(self, is_sound: bool = True) -> None:
        self._steps = {}
        self.cache.free()
        if self._guesser:
            self._guesser.close(is_sound)
        if is_sound:
            give_back(self.model, self._loan)

    def is_current(self) -> bool:
        """Whether the model is still as it was compiled."""
        return self._loan.holds(self.model)

    def check_cache(self, name: str, length: int, new_tokens: int, beams: int = 1) -> None:
        self.cache.check(name, length, new_tokens, beams)

    def longest_row(self) -> int:
        return self.cache.longest_row()

    def order_key(self, prompt: list[int]) -> list[int]:
        """Sorts prompts by their ids, so that those which begin alike run side by side."""
        return prompt

    def reserve(self, groups: Sequence[Group] | None) -> None:
        if groups is None:
            self.cache.reserve_share(MOST_BATCHES * self.step_size.rows, self.step_size)
            self._reserve_for_guesses(self.step_size.rows, self.compiled.context)
            return
        rows = [row for group in groups for row in group.rows]
        lengths = [row.final_length for row in rows]
        needs = sorted(map(self.cache.layout.need, lengths))
        if self.limits.max_cache_bytes:  # all of it may hold prefixes
            self.reserve_pages(rows, sum(needs))
            return
        pages = sum(needs[-self.step_size.rows :])
        if self.limits.token_budget or not self.limits.micro_batch_size:
            in_budget = pages_for(self.budget(True)) + 2 * self.step_size.rows
            layout = self.cache.layout
            of_states = 2 * layout.state_tables * self.step_size.rows
            pages = min(pages, len(layout.tables) * in_budget + of_states)
        self.reserve_pages(rows, pages)

    def reserve_pages(self, rows: Sequence[Row], pages: int) -> None:
        """Makes ready for those rows to hold that many pages, as far as the cache's limit goes."""
        layout = self.cache.layout
        if layout.slides:  # such a layer holds more than it needs while it prefills a long piece
            pages += len(layout.windows) * pages_for(self.step_size.prompt_tokens)
        if self.limits.shares_prefixes and len(rows) > 1:  # a few states that no row holds
            pages += layout.state_tables * (2 + min(len(rows), self.step_size.rows) // 4)
        lengths = [row.final_length for row in rows]
        scored = sum(len(row.prompt) for row in rows if row.params.scores_prompt)
        largest = StepSize(
            min(self.step_size.rows, len(rows)),
            min(self.step_size.prompt_tokens, sum(lengths)),
            min(self.step_size.scored_logits, scored * self.compiled.description.vocabulary),
        )
        with without_autocast(self.model.device):
            self.cache.reserve(max(lengths, default=1), pages, largest)
        if longer := [row.final_length for row in rows if not row.is_prefill_only]:
            self._reserve_for_guesses(min(self.step_size.rows, len(longer)), max(longer))

    def warm_ups(self) -> list[Callable[[], object]]:
        rows, tokens, logits = self.step_size
        tokens = min(tokens + rows, self.limits.token_budget or tokens + rows)
        wanted = max(1, logits // self.compiled.description.vocabulary) + rows
        steps = map(self.compiled.step, self.model.adapters)
        works = [work for step in steps for work in step.warm_ups(tokens, rows, wanted)]
        return works + (self._guesser.warm_ups() if self._guesser else [])

    def _arguments_to_lower(self, generates: bool) -> str:
        """Names the cache's limit too, since a step has only the memory that the cache leaves."""
        size = self.cache.pool.count * self.cache.layout.page_bytes
        return f"max_cache_bytes from {size}, or {super()._arguments_to_lower(generates)}"

    def batch(self, running: Sequence[Group]) -> Capacity | None:
        batch = _Batch(self)
        return batch if all(map(batch.try_add, running)) else None

    def memory(self) -> Capacity:
        return _Memory(self)

    def plan(self, running: Sequence[Group]) -> Plan:
        """Chooses the next step.

        Groups that have waited longest come first, new ones before all.
        """
        size = self.step_size
        if self.is_batch_invariant and all([group.rows[0].awaits_scoring for group in running]):
            size = size._replace(prompt_tokens=_CPU_SCORING_FACTOR * size.prompt_tokens)
        planner = Planner(self.cache.blocks, size, self.compiled.description.vocabulary, running)
        number = next(self._step_numbers)
        for group in sorted(running, key=lambda group: self._last_steps.get(group, -1)):
            # One that waits for another's pages counts too, so that it stays behind that one.
            if planner.add(group):
                self._last_steps[group] = number
        if most := self._most_guesses():
            guess = self._guess if self._guesser else None
            planner.add_drafts(most, self._token_cost, self.compiled.switch, guess)
        return planner.finish()

    def run(self, plan: Plan) -> Load:
        start = perf_counter()
        turn = Turn.of(plan.picking)
        found = self.execute(plan, turn.draws, any([piece.needs_logits for piece in plan.pieces]))
        sources = self._advance_rows(plan, turn, found)
        self.commit(plan)
        self.cache.blocks.reorder([piece.state for piece in plan.pieces if piece.picks], sources)
        tokens = sum([len(piece.ids) + len(piece.draft) for piece in plan.pieces])
        if self._guesser:
            self._guesser.learn(tokens, len(plan.picking), perf_counter() - start)
        return Load(len(plan.pieces), 0, tokens, 0, plan.cached_tokens)

    def execute(self, plan: Plan, draws: Sequence[Draw], needs_logits: bool) -> StepOutput:
        runs = []
        for piece in plan.pieces:
            state = piece.state
            transitions = self.cache.blocks.begin_step(state, len(piece.ids), len(piece.draft))
            ids = piece.ids + piece.draft
            runs.append(Run(ids, piece.start, state.rope_row_offset, state.tables, transitions))
        step = self._steps[plan.pieces[0].row.params.adapter]
        steps_left = max([each.row.tokens_left for each in plan.picking], default=0)
        with _outside_autocast(self.model):
            return step.run(flatten(runs, plan.wanted), draws, needs_logits, steps_left)

    def commit(self, plan: Plan) -> None:
        for piece in plan.pieces:
            # Each guess that was right has been followed by a token.
            right = piece.draft[: max(piece.row.length - 1 - piece.end, 0)]
            self.cache.blocks.advance(piece.row, piece.state, piece.ids + right)

    def forget_prefixes(self) -> None:
        if self.cache.is_allocated:
            self.cache.pool.evict(0)

    def release(self, group: Group) -> None:
        self._last_steps.pop(group, None)
        for row in group.rows:
            self.cache.blocks.release(row)
            if self._guesser:
                self._guesser.release(row)

    def _open_guesser(self, draft: Model) -> Guesser | None:
        try:
            if draft.is_patched:
                return Guesser(draft, self.model, self.limits.max_cache_bytes, self._token_cost)
            reason = "it is not patched"
        except DistrustError as error:
            reason = str(error)
        except UnsupportedError as error:
            reason = error.explain(draft.module)
        warn_of_no_guesses(f"the engine cannot run it: {reason}")
        return None

    def _reserve_for_guesses(self, rows: int, length: int) -> None:
        if self._guesser:
            with self._dropping_draft_on_failure():
                self._guesser.reserve(rows, length)

    def _guess(self, openings: Sequence[Opening], budget: Budget) -> None:
        assert self._guesser
        with self._dropping_draft_on_failure():
            self._guesser.fill(openings, budget)

    @contextmanager
    def _dropping_draft_on_failure(self) -> Iterator[None]:
        """Goes on without the draft model, and warns, if the guarded work fails.

        No row needs the draft model. If the device itself is lost, their next step says so.
        """
        guesser = self._guesser
        assert guesser
        try:
            with _outside_autocast(guesser.model):
                yield
        except Exception as error:
            self._guesser = None
            with suppress(Exception):
                guesser.close(is_sound=False)
            if is_out_of_memory(error):
                warn_of_no_guesses("there is no memory for it")
            else:
                warn_of_no_guesses(f"it has failed ({trust.summary(error)})")

    def _most_guesses(self) -> int:
        """The most guesses for one row.

        Drafts change a GPU's rounding, so there they are opt-in.
        """
        most = self.limits.draft_tokens
        if most is None:
            most = DRAFT_TOKENS if self.is_batch_invariant or self._guesser else 0
        return min(most, LOGGED_TOKENS) if self.compiled.layout.state_tables else most

    def _advance_rows(self, plan: Plan, turn: Turn, found: StepOutput) -> list[int]:
        """Gives the rows their scores and tokens, with one wait for the device. See `Turn`."""
        measured = []
        for piece in plan.pieces:
            if piece.scored:
                following = piece.row.prompt[piece.scored.start + 1 : piece.scored.stop + 1]
                logits = found.logits[piece.scored_logits.start : piece.scored_logits.stop]
                measured.append((piece.row, measure(logits, following, piece.row.alternatives)))
        whole = [p.row for p in plan.pieces if p.row.awaits_scoring and p.end == p.row.length]
        sources = pick_drafted(plan.picking, turn, found) if plan.picking else []
        if measured and not plan.picking:
            wait(self.model.device)
        for row, values in measured:
            row.prompt_logprobs.extend(values)
        for row in whole:
            row.end_scoring()
        return sources


def _outside_autocast(model: Model) -> AbstractContextManager[object]:
    return without_autocast(model.device) if is_any_autocast_on() else nullcontext()


class _Batch:
    """One request's rows: a step's worth, with no more prompts than the next step can begin."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rows = 0
        self._cost = 0
        self._uncached_tokens = 0

    def try_add(self, group: Group) -> bool:
        engine = self._engine
        first = group.rows[0]
        count = len(group.rows)
        rows = self._rows + count
        cost = self._cost
        if not engine.limits.micro_batch_size:
            cost += count * engine.cost(first, first.tokens_left)
        fits = rows <= engine.step_size.rows and cost <= engine.budget(True)
        if self._rows and not (fits and self._uncached_tokens < engine.step_size.prompt_tokens):
            return False
        self._rows = rows
        self._cost = cost
        self._uncached_tokens += count * (engine.cache.blocks.count_uncached(first) - 1)
        return True


class _Memory:
    """The running rows of all requests. Each counts the pages of its tokens so far."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rows = 0
        self._tokens = 0
        self._pages = 0

    def try_add(self, group: Group) -> bool:
        engine = self._engine
        first = group.rows[0]
        count = len(group.rows)
        rows = self._rows + count
        tokens = self._tokens + count * (len(first.prompt) + first.params.max_new_tokens)
        pages = self._pages + count * engine.cache.layout.need(first.length)
        if self._rows and not (
            rows <= MOST_BATCHES * engine.step_size.rows
            and tokens <= (engine.limits.token_budget or tokens)
            and pages <= engine.cache.pool.count
            and first.final_length <= engine.compiled.length
        ):
            return False
        self._rows = rows
        self._tokens = tokens
        self._pages = pages
        return True
