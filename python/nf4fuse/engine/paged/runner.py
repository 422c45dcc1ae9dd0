"""Runs rows on the engine. A step has the rows that decode, and beside them pieces of prompts."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...backends import cpu
from ...backends.program import PAGE_TOKENS
from ..logprobs import measure
from ..model import Model
from ..picking import pick
from ..rows import Group, Row
from ..runner import MOST_BATCHES, Limits, Load, Room, Runner
from ..transfer import wait
from .cache import Cache
from .pool import Pool, pages_for
from .step import Run, flatten


class StepSize(NamedTuple):
    """The most that a step has of each."""

    rows: int
    prompt_tokens: int  # enough for full speed, and few enough that decoding rows hardly wait
    scored_logits: int


CPU_STEP, GPU_STEP = StepSize(64, 256, 2**25), StepSize(256, 2048, 2**28)


@dataclass
class _Past:
    """What the cache holds of a row."""

    tables: np.ndarray
    first_angle: int
    length: int = 0


class _Piece(NamedTuple):
    row: Row
    past: _Past
    end: int  # it takes the row's tokens from past.length up to this position


class Engine(Runner):
    name, sets_aside = "engine", True

    def __init__(self, model: Model, limits: Limits) -> None:
        super().__init__(model, limits)
        self.cache = Cache(model, limits.cache_bytes)
        self.is_batch_invariant = self.cache.backend is cpu
        size = CPU_STEP if model.device.type == "cpu" else GPU_STEP
        self.step_size = size._replace(rows=limits.size or size.rows)
        self._pasts: dict[Row, _Past] = {}
        self._last_steps: dict[Group, int] = {}
        self._steps = itertools.count()
        self._pieces: list[_Piece] = []

    @property
    def pool(self) -> Pool:
        assert self.cache.pool
        return self.cache.pool

    def check_cache(self, name: str, length: int, new_tokens: int, beams: int = 1) -> None:
        self.cache.check(name, length, new_tokens, beams)

    def longest_row(self) -> int:
        return self.cache.longest_row()

    def reserve(self, groups: Sequence[Group] | None) -> None:
        if groups is None:
            return self.cache.reserve_share(MOST_BATCHES * self.step_size.rows)
        lengths = [_final_length(row) for group in groups for row in group.rows]
        layout, rows = self.cache.layout, self.step_size.rows
        # A sliding layer holds more than it needs while it reads a long piece.
        piece = len(layout.windows) * pages_for(self.step_size.prompt_tokens) * layout.slides
        pages = sum(sorted(map(layout.need, lengths))[-rows:]) + piece
        if self.limits.budget or not self.limits.size:
            pages = min(pages, len(layout.windows) * (pages_for(self.budget(True)) + 2 * rows))
        return self.cache.reserve(max(lengths, default=1), pages)

    def warm_ups(self) -> list[Callable[[], object]]:
        rows, tokens, logits = self.step_size
        tokens = min(tokens + rows, self.limits.budget or tokens + rows)
        wanted = max(1, logits // self.cache.vocabulary) + rows
        assert self.cache.step
        return self.cache.step.warm_ups(tokens, rows, wanted)

    def _arguments_to_lower(self, generates: bool) -> str:
        """A step has the memory that the cache leaves."""
        size = self.pool.count * self.cache.layout.page_bytes
        return f"max_cache_bytes from {size}, or {super()._arguments_to_lower(generates)}"

    def batch(self, running: Sequence[Group]) -> Room | None:
        batch = _Batch(self)
        return batch if all(map(batch.take, running)) else None

    def memory(self) -> Room:
        return _Memory(self)

    def unread(self, row: Row) -> int:
        past = self._pasts.get(row)
        return row.length - (past.length if past else 0)

    def choose(self, running: Sequence[Group]) -> list[Group]:
        """Those that have waited longest come first, so a new group starts at once."""
        rows_left, tokens_left, logits_left = self.step_size
        scored_left = max(1, logits_left // self.cache.vocabulary)
        layout, number, spare = self.cache.layout, next(self._steps), 0
        if layout.slides:
            spare = self.pool.count - sum(layout.need(r.length) for g in running for r in g.rows)
        chosen, self._pieces = list[Group](), []
        for group in sorted(running, key=lambda group: self._last_steps.get(group, -1)):
            if chosen and (
                len(group.rows) > rows_left or group.isolation is not chosen[0].isolation
            ):
                continue
            pieces = [_Piece(row, self._past_of(row), row.length) for row in group.rows]
            if any([piece.end - piece.past.length > 1 for piece in pieces]):
                whole, pieces = pieces, []
                for row, past, end in whole:
                    most = min(tokens_left, scored_left) if row.awaits_scoring else tokens_left
                    end = min(end - (len(whole) > 1), past.length + most)  # beams pick together
                    if layout.slides:
                        extra = max(layout.held(past.length, end) - layout.need(row.length), 0)
                        if extra > spare:
                            end, extra = min(end, (past.length // PAGE_TOKENS + 1) * PAGE_TOKENS), 0
                        spare -= extra
                    if (count := end - past.length) > 0:
                        pieces.append(_Piece(row, past, end))
                        tokens_left -= count
                        scored_left -= count * row.awaits_scoring
            if pieces:
                chosen.append(group)
                self._pieces += pieces
                self._last_steps[group], rows_left = number, rows_left - len(pieces)
        return chosen

    def run(self) -> Load:
        pieces, runs, last_tokens, scored_tokens = self._pieces, [], [], list[int]()
        picking, scoring, offset = list[_Piece](), list[tuple[Row, range]](), 0
        for piece in pieces:
            row, past, end = piece
            past.tables = self.pool.extended(past.tables, end)
            runs.append(
                Run(row.between(past.length, end), past.length, past.first_angle, past.tables)
            )
            offset += end - past.length  # the flat batch has position p at offset - end + p
            if end == row.length and row.max_new_tokens:
                picking.append(piece)
                last_tokens.append(offset - 1)
            if row.awaits_scoring:  # one that was set aside has some of its values already
                positions = range(len(row.prompt_logprobs.values), min(end, row.length - 1))
                scoring.append((row, positions))
                scored_tokens += (offset - end + position for position in positions)
        whole = [
            piece.row
            for piece in pieces
            if piece.row.awaits_scoring and piece.end == piece.row.length
        ]
        assert self.cache.run
        logits = self.cache.run(flatten(runs, last_tokens + scored_tokens))

        measured, first = [], len(picking)
        for row, positions in scoring:
            if positions:
                following = row.prompt[positions.start + 1 : positions.stop + 1]
                own, first = logits[first : first + len(positions)], first + len(positions)
                measured.append((row, measure(own, following, row.alternatives)))
        sources = pick([piece.row for piece in picking], logits[: len(picking)]) if picking else []
        if measured and not picking:
            wait(logits.device)
        for row, found in measured:
            row.prompt_logprobs.extend(found)
        for row in whole:
            row.end_scoring()

        for _, past, end in pieces:
            past.length = end
            if self.cache.layout.slides:
                self.pool.trim(past.tables, end)
        self._reorder([piece.past for piece in picking], sources)
        return Load(len(pieces), 0, offset, 0)

    def release(self, group: Group) -> None:
        self._last_steps.pop(group, None)
        for row in group.rows:
            if past := self._pasts.pop(row, None):
                self.pool.release(past.tables)

    def _past_of(self, row: Row) -> _Past:
        """A row that has just passed longrope's switch is read again, as in transformers' Phi3."""
        past, switch = self._pasts.get(row), self.cache.switch
        first_angle = switch if row.length > switch else 0
        if past is None or past.first_angle != first_angle:
            if past:
                self.pool.release(past.tables)
            past = self._pasts[row] = _Past(self.pool.empty_tables(), first_angle)
        return past

    def _reorder(self, pasts: list[_Past], sources: list[int]) -> None:
        """Beams take the pages of their parents."""
        moved = [(pasts[slot], source) for slot, source in enumerate(sources) if slot != source]
        tables = [self.pool.shared(pasts[source].tables) for _, source in moved]
        for (past, _), new in zip(moved, tables, strict=True):
            self.pool.release(past.tables)
            past.tables = new
        for past, _ in moved:
            self.pool.unshare(past.tables, past.length)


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
        self._unread += count * (engine.unread(first) - 1)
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
