"""The engine on a split model. Rank 0 alone schedules and samples, so no two ranks can disagree.

It broadcasts everything that touches the KV cache, and the others do the same to their shares:

    ["open", max_cache_bytes]       a new cache; each rank answers with what fits
    ["allocate", length, pages, most_pages]
    ["step", adapter, inputs]
    ["warm up", adapter, sizes]
    ["copy", table, source, target, tokens]
    ["end", outcome]
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends.sampler import Draw
from ...backends.step import Inputs, Step
from ...distributed.group import Group
from ...hf.reasons import UnsupportedError
from ..model import Model
from .cache import PagedCache
from .compiled import CompiledModel
from .compiling import borrow


class LeadingModel(CompiledModel):
    """Rank 0's share of the model, which the others mirror."""

    def __init__(self, own: CompiledModel, group: Group) -> None:
        super().__init__(own.descriptions, own.backend, own.context, own.switch, may_capture=False)
        self._group = group

    def allocate(self, length: int, pages: int, most_pages: int) -> None:
        with self._group.in_step():
            self._group.broadcast(["allocate", length, pages, most_pages])
            super().allocate(length, pages, most_pages)

    def step(self, adapter: str | None = None) -> Step:
        return _LeadingStep(super().step(adapter), self._group, adapter)

    def step_before_head(self, adapter: str | None) -> Step:
        return _LeadingStep(super().step_before_head(adapter), self._group, adapter)

    def copy_page(self, table: int, source: int, target: int, tokens: int) -> None:
        _tell(self._group, "copy", table, source, target, tokens)
        super().copy_page(table, source, target, tokens)


def open_caches(group: Group, cache: PagedCache, max_bytes: int | None) -> None:
    """Has the other ranks open their caches, and limits rank 0's to what all have room for."""
    with group.in_step():
        group.broadcast(["open", max_bytes])
        answers = group.gather(_answer(cache))
    for rank, answer in zip(group.members, answers, strict=True):
        if "error" in answer:
            raise ValueError(f"on rank {rank}, {answer['error']}")
        if answer["pads"] != answers[0]["pads"]:
            raise ValueError(f"only one of rank {rank} and the first runs the Triton kernels")
    cache.usual_pages = min(answer["usual"] for answer in answers)
    cache.most_pages = min(answer["most"] for answer in answers)


class _LeadingStep:
    def __init__(self, step: Step, group: Group, adapter: str | None) -> None:
        self._step = step
        self._group = group
        self._adapter = adapter

    def run(self, inputs: Inputs) -> Tensor:
        with self._group.in_step():
            self._announce(inputs)
            return self._step.run(inputs)

    def run_and_sample(self, inputs: Inputs, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
        with self._group.in_step():
            self._announce(inputs)
            return self._step.run_and_sample(inputs, draws)

    def warm_ups(self, tokens: int, rows: int, wanted: int) -> list[Callable[[], object]]:
        sizes = tokens, rows, wanted
        works = self._step.warm_ups(*sizes)
        announce = functools.partial(_tell, self._group, "warm up", self._adapter, sizes)
        return [announce, *works] if works else []

    def suspend(self) -> None:
        self._step.suspend()

    def _announce(self, inputs: Inputs) -> None:
        self._group.broadcast(["step", self._adapter, [array.tolist() for array in inputs]])


def _tell(group: Group, *message: object) -> None:
    with group.in_step():
        group.broadcast(message)


def _answer(cache: PagedCache) -> dict[str, Any]:
    pads = cache.compiled.backend.TRAITS.compiles  # its steps, and so what is added up
    return {"pads": pads, "usual": cache.usual_pages, "most": cache.most_pages}


def follow(model: Model, patience: timedelta) -> Any:
    """The work of a rank other than 0, until `dismiss`. Gives the outcome."""
    assert model.share
    group = model.share.group
    compiled = None
    with model.evaluating(), torch.inference_mode(), group.in_step():
        while True:
            match group.receive(patience):
                case ["open", max_bytes]:
                    try:
                        compiled = borrow(model).compiled
                        answer = _answer(PagedCache(model, compiled, max_bytes, False))
                    except UnsupportedError as error:
                        answer = {"error": error.explain(model.module)}
                    except ValueError as error:
                        answer = {"error": str(error)}
                    group.gather(answer)
                case ["allocate", length, pages, most_pages] if compiled:
                    compiled.allocate(length, pages, most_pages)
                case ["step", adapter, arrays] if compiled:
                    compiled.step(adapter).run(Inputs(*(np.array(x, np.int32) for x in arrays)))
                case ["warm up", adapter, sizes] if compiled:
                    for work in compiled.step(adapter).warm_ups(*sizes):
                        work()
                case ["copy", table, source, target, tokens] if compiled:
                    compiled.copy_page(table, source, target, tokens)
                case ["end", outcome]:
                    return outcome
                case message:
                    raise ValueError(f"rank 0 has sent {message!r:.80}; is its nf4fuse another?")


def dismiss(model: Model, outcome: Any = None) -> None:
    """Ends the other ranks' `follow`, from rank 0."""
    assert model.share
    _tell(model.share.group, "end", outcome)
