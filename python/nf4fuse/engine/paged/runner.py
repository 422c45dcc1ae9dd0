"""Runs rows on the engine. A step has the rows that decode, and beside them pieces of prompts."""

import itertools
from collections.abc import Callable, Sequence

from torch import Tensor

from ...backends import cpu
from ..logprobs import measure
from ..model import Model
from ..picking import pick_drafted
from ..rows import Group, Row
from ..runner import MOST_BATCHES, Limits, Load, Room, Runner
from ..transfer import wait
from .cache import Cache
from .pasts import Pasts
from .plan import Piece, Plan, StepSize
from .pool import Pool, pages_for
from .ranks import LeadingCache
from .step import Inputs, Run, flatten

CPU_STEP, GPU_STEP = StepSize(64, 256, 2**25), StepSize(256, 2048, 2**28)
# Where all rows are being scored, none waits for a token, and a longer step is a little faster.
_CPU_SCORING_FACTOR = 2
CPU_DRAFT_TOKENS = 15
# What a further token adds to a step of one token. A GPU's is not measured.
CPU_TOKEN_COST, GPU_TOKEN_COST = 0.2, 0.05


class Engine(Runner):
    name, sets_aside = "engine", True

    def __init__(self, model: Model, limits: Limits) -> None:
        super().__init__(model, limits)
        kind = LeadingCache if model.share else Cache
        self.cache = kind(model, limits.cache_bytes, limits.shares_prefixes)
        self.is_batch_invariant = self.cache.backend is cpu
        on_cpu = model.device.type == "cpu"
        size = CPU_STEP if on_cpu else GPU_STEP
        self.step_size = size._replace(rows=limits.size or size.rows)
        usual_drafts = CPU_DRAFT_TOKENS if self.is_batch_invariant else 0
        self._drafts = usual_drafts if limits.draft_tokens is None else limits.draft_tokens
        self._token_cost = CPU_TOKEN_COST if on_cpu else GPU_TOKEN_COST
        self._plan: Plan | None = None
        self._last_steps: dict[Group, int] = {}
        self._steps = itertools.count()

    @property
    def pool(self) -> Pool:
        assert self.cache.pool
        return self.cache.pool

    @property
    def pasts(self) -> Pasts:
        assert self.cache.pasts
        return self.cache.pasts

    def check_cache(self, name: str, length: int, new_tokens: int, beams: int = 1) -> None:
        self.cache.check(name, length, new_tokens, beams)

    def longest_row(self) -> int:
        return self.cache.longest_row()

    def reserve(self, groups: Sequence[Group] | None) -> None:
        if groups is None:
            return self.cache.reserve_share(MOST_BATCHES * self.step_size.rows, self.step_size)
        lengths = [_final_length(row) for group in groups for row in group.rows]
        layout, rows = self.cache.layout, self.step_size.rows
        # A sliding layer holds more than it needs while it reads a long piece.
        piece = len(layout.windows) * pages_for(self.step_size.prompt_tokens) * layout.slides
        pages = sum(sorted(map(layout.need, lengths))[-rows:]) + piece
        if self.limits.budget or not self.limits.size:
            pages = min(pages, len(layout.windows) * (pages_for(self.budget(True)) + 2 * rows))
        scored = [len(row.prompt) for group in groups for row in group.rows if row.scores_prompt]
        largest = StepSize(
            min(rows, len(lengths)),
            min(self.step_size.prompt_tokens, sum(lengths)),
            min(self.step_size.scored_logits, sum(scored) * self.cache.vocabulary),
        )
        return self.cache.reserve(max(lengths, default=1), pages, largest)

    def warm_ups(self) -> list[Callable[[], object]]:
        rows, tokens, logits = self.step_size
        tokens = min(tokens + rows, self.limits.budget or tokens + rows)
        wanted = max(1, logits // self.cache.vocabulary) + rows
        steps = self.cache.steps.values()
        return [work for step in steps for work in step.warm_ups(tokens, rows, wanted)]

    def _arguments_to_lower(self, generates: bool) -> str:
        """A step has the memory that the cache leaves."""
        size = self.pool.count * self.cache.layout.page_bytes
        return f"max_cache_bytes from {size}, or {super()._arguments_to_lower(generates)}"

    def batch(self, running: Sequence[Group]) -> Room | None:
        batch = _Batch(self)
        return batch if all(map(batch.take, running)) else None

    def memory(self) -> Room:
        return _Memory(self)

    def choose(self, running: Sequence[Group]) -> list[Group]:
        """Plans a step. Groups that have waited longest come first, so a new one starts at once."""
        layout, number, spare = self.cache.layout, next(self._steps), 0
        if layout.slides:
            spare = self.pool.count - sum(layout.need(r.length) for g in running for r in g.rows)
        size = self.step_size
        if self.is_batch_invariant and all([group.rows[0].awaits_scoring for group in running]):
            size = size._replace(prompt_tokens=_CPU_SCORING_FACTOR * size.prompt_tokens)
        plan = self._plan = Plan(self.pasts, size, self.cache.vocabulary, spare)
        chosen = list[Group]()
        for group in sorted(running, key=lambda group: self._last_steps.get(group, -1)):
            if chosen and (
                len(group.rows) > plan.rows_left or group.isolation != chosen[0].isolation
            ):
                continue
            runs, waits = plan.add(group)
            if runs:
                chosen.append(group)
            if runs or waits:  # so that it stays behind the one that it waits for
                self._last_steps[group] = number
        if self._drafts:
            plan.add_drafts(self._drafts, self._token_cost, self.cache.switch)
        return chosen

    def run(self) -> Load:
        assert self._plan
        plan, self._plan = self._plan, None
        self.cache.adapter = plan.pieces[0].row.adapter
        runs, picking, scoring, offset = [], list[Piece](), list[tuple[Row, range]](), 0
        last_tokens, guessed_tokens, scored_tokens = list[int](), list[int](), list[int]()
        for piece in plan.pieces:
            row, past, start, ids, draft = piece
            past.tables = self.pool.extended(past.tables, end := piece.end)
            runs.append(Run(ids + draft, start, past.first_angle, past.tables))
            if row.awaits_scoring:  # one that was set aside has some of its values already
                positions = range(len(row.prompt_logprobs.values), min(end, row.length - 1))
                scoring.append((row, positions))
                scored_tokens += (offset - start + position for position in positions)
            offset += len(ids)
            if end == row.length and row.max_new_tokens:
                picking.append(piece)
                last_tokens.append(offset - 1)
                guessed_tokens += range(offset, offset := offset + len(draft))
        whole = [p.row for p in plan.pieces if p.row.awaits_scoring and p.end == p.row.length]
        rows, first = [piece.row for piece in picking], len(last_tokens) + len(guessed_tokens)
        inputs = flatten(runs, last_tokens + guessed_tokens + scored_tokens)
        found = self._compute(inputs, [] if scored_tokens else rows)

        measured = []
        for row, positions in scoring:
            if positions and isinstance(found, Tensor):
                following = row.prompt[positions.start + 1 : positions.stop + 1]
                own, first = found[first : first + len(positions)], first + len(positions)
                measured.append((row, measure(own, following, row.alternatives)))
        sources = pick_drafted(rows, [piece.draft for piece in picking], found) if rows else []
        if measured and not rows:
            wait(self.model.device)
        for row, values in measured:
            row.prompt_logprobs.extend(values)
        for row in whole:
            row.end_scoring()

        for row, past, start, ids, draft in plan.pieces:
            # Each guess that was right has been followed by a token.
            right = draft[: max(row.length - 1 - start - len(ids), 0)]
            self.pasts.advance(row, past, ids + right)
        self.pasts.reorder([piece.past for piece in picking], sources)
        return Load(len(plan.pieces), 0, offset, 0, plan.cached_tokens)

    def forget_prefixes(self) -> None:
        if self.cache.pool:
            self.pool.evict(0)

    def release(self, group: Group) -> None:
        self._last_steps.pop(group, None)
        for row in group.rows:
            self.pasts.release(row)

    def _compute(self, inputs: Inputs, rows: list[Row]) -> Tensor | list[int]:
        """The wanted logits; or, if all are for those rows, perhaps just the best tokens."""
        if self.cache.screened and rows and not any([row.needs_logits for row in rows]):
            steps_left = max([row.max_new_tokens - len(row.tokens) for row in rows])
            if tokens := self.cache.screened.argmax(inputs, steps_left):
                return tokens
        return self.cache.step.run(inputs)


class _Batch:
    """One request's rows: a step's worth, with no more prompts than the next step can begin."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._rows, self._cost, self._unread = engine, 0, 0, 0

    def take(self, group: Group) -> bool:
        engine, first, count = self._engine, group.rows[0], len(group.rows)
        rows, cost = self._rows + count, self._cost
        if not engine.limits.size:
            cost += count * engine.cost(first, first.max_new_tokens - len(first.tokens))
        fits = rows <= engine.step_size.rows and cost <= engine.budget(True)
        if self._rows and not (fits and self._unread < engine.step_size.prompt_tokens):
            return False
        self._rows, self._cost = rows, cost
        self._unread += count * (engine.pasts.unread(first) - 1)
        return True


class _Memory:
    """The running rows of all requests. Each counts the pages of its tokens so far."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._rows, self._tokens, self._pages = engine, 0, 0, 0

    def take(self, group: Group) -> bool:
        engine, first, count = self._engine, group.rows[0], len(group.rows)
        rows = self._rows + count
        tokens = self._tokens + count * (len(first.prompt) + first.max_new_tokens)
        pages = self._pages + count * engine.cache.layout.need(first.length)
        if self._rows and not (
            rows <= MOST_BATCHES * engine.step_size.rows
            and tokens <= (engine.limits.budget or tokens)
            and pages <= engine.pool.count
            and _final_length(first) <= engine.cache.length
        ):
            return False
        self._rows, self._tokens, self._pages = rows, tokens, pages
        return True


def _final_length(row: Row) -> int:
    """The most tokens of it that the cache will hold."""
    return len(row.prompt) + max(row.max_new_tokens - 1, 0)
