"""Advances rows a token at a time, all together, for a caller that has its own decoding loop."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.sampler import Draw
from ...errors import DeviceMemoryError
from ..next_tokens import StepOutput, Turn, pick_drafted
from ..params import Params
from ..rows import Group, Request, Row
from ..text import Text
from .engine import Engine
from .export import export
from .plan import Plan

_ADVICE = "generate fewer rows at a time, or fewer tokens"


class Lockstep:
    """Some rows that all get their next token at once.

    For each token, call `next_logits` or `next_argmax`, and then `append`.

    Only `next_argmax` can use an engine's drafts.
    """

    def __init__(self, engine: Engine, prompts: Sequence[list[int]], max_new_tokens: int) -> None:
        self._engine = engine
        params = Params(max_new_tokens=max_new_tokens)
        self._rows = [Row("", prompt, params, Text(None, prompt, ())) for prompt in prompts]
        self._slots = {row: slot for slot, row in enumerate(self._rows)}
        request = Request()
        self._live = [Group([row], request) for row in self._rows]
        self._position = 0  # the count of new tokens that the caller has appended
        pages = sum(engine.cache.layout.need(row.final_length) for row in self._rows)
        with _explaining_lack_of_memory():
            engine.reserve_pages(self._rows, pages)

    def has_model_changed(self) -> bool:
        """Whether the model has changed. No step may run then: a weight's memory may be gone."""
        return not self._engine.is_current()

    def next_logits(self) -> Tensor:
        """float32 of [rows, vocabulary], which is the caller's own. A finished row has zeros."""
        logits = None
        for plan in self._plans():
            found = self._engine.execute(plan, (), needs_logits=True).logits
            slots = [self._slots[each.row] for each in plan.picking]
            if slots == list(range(len(self._rows))):
                logits = found.to(torch.float32, copy=True)
            elif slots:
                if logits is None:
                    logits = found.new_zeros(len(self._rows), found.shape[1], dtype=torch.float32)
                logits[slots] = found.float()
        assert logits is not None
        return logits

    def next_argmax(self) -> list[int]:
        """Each row's likeliest token, or 0 for a finished row. After a draft it may be known."""
        for plan in self._plans():
            turn = Turn.of(plan.picking)
            pick_drafted(plan.picking, turn, self._execute_greedy(plan, turn.draws))
        tokens = [0] * len(self._rows)
        for row in self._live_rows():
            tokens[self._slots[row]] = row.tokens[self._position]
        return tokens

    def append(self, tokens: Sequence[int]) -> None:
        """Takes a token for every row. With drafts, it must be the one that `next_argmax` gave."""
        for row in self._live_rows():
            row.tokens[self._position : self._position + 1] = [tokens[self._slots[row]]]
        self._position += 1

    def fill(self, cache: Any, width: int) -> None:
        """Copies the rows to an empty transformers cache, padded on the left to that width."""
        compiled = self._engine.compiled
        assert compiled.memory
        states = {
            self._slots[row]: self._engine.cache.blocks.state_of(row) for row in self._live_rows()
        }
        export(compiled.description, compiled.memory, states, len(self._rows), width, cache)

    def finish(self, is_finished: Sequence[bool]) -> None:
        """Ends the rows that are marked so, and frees their pages."""
        for group in [group for group in self._live if is_finished[self._slots[group.rows[0]]]]:
            self._live.remove(group)
            self._engine.release(group)

    def _live_rows(self) -> list[Row]:
        return [group.rows[0] for group in self._live]

    def _execute_greedy(self, plan: Plan, first_draws: Sequence[Draw]) -> StepOutput:
        """Runs a greedy step. As in stock, logits that are not finite have an argmax too."""

        def lenient(tokens: Tensor, draws: Sequence[Draw]) -> Tensor:
            if min(tokens.tolist(), default=0) >= 0:
                return tokens
            logits = self._engine.execute(plan, (), needs_logits=True).logits
            return logits[[draw.slot for draw in draws]].argmax(1)

        logits, tokens, sample = self._engine.execute(plan, first_draws, needs_logits=False)
        return StepOutput(
            logits, lenient(tokens, first_draws), lambda own: lenient(sample(own), own)
        )

    def _plans(self) -> Iterator[Plan]:
        """Steps, until each group has had its logits. The caller executes each, and adds tokens."""
        waiting = self._make_room()
        while waiting:
            plan = self._engine.plan(waiting)
            yield plan
            self._engine.commit(plan)
            done = {each.row for each in plan.picking}
            waiting = [group for group in waiting if group.rows[0] not in done]

    def _make_room(self) -> list[Group]:
        """The groups that lack their next token. If they outgrow the pool, all begin anew."""
        cache = self._engine.cache
        pages = sum([cache.layout.need(row.length) for row in self._live_rows()])
        if pages > cache.pool.count:
            if pages > cache.most_pages:
                size = pages * cache.layout.page_bytes
                raise torch.OutOfMemoryError(
                    f"{len(self._live)} rows need {size} bytes of cache, which is more than is "
                    f"free; {_ADVICE}"
                )
            with _explaining_lack_of_memory():
                cache.allocate(cache.compiled.length, cache.most_pages, cache.most_pages)
        return [group for group in self._live if len(group.rows[0].tokens) == self._position]


@contextlib.contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    """Rewords a lack of memory: the engine's advice names an argument that these callers lack."""
    try:
        yield
    except DeviceMemoryError as error:
        message = f"out of memory for the cache; {_ADVICE} ({error.__cause__})"
        raise torch.OutOfMemoryError(message) from error.__cause__
