"""The engine on a split model. Rank 0 alone schedules and samples, so no two ranks can disagree.

It tells the others of everything that touches the KV cache, and they do the same to their shares:

    ["open", max_cache_bytes]       a new cache; each rank answers with what fits
    ["allocate", length, pages]
    ["step", adapter, inputs]
    ["warm up", adapter, sizes]
    ["copy", source, target, tokens]
    ["end", outcome]
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends import cpu, reference
from ...distributed.group import Group
from ...hf.layers import UnsupportedError
from ..model import Model
from .cache import Cache
from .step import Inputs, Step


class LeadingCache(Cache):
    """Rank 0's cache, which the others mirror. It has as many pages as all have room for."""

    def __init__(self, model: Model, most_bytes: int | None, shares_prefixes: bool) -> None:
        super().__init__(model, most_bytes, shares_prefixes)
        assert model.share
        self._group = group = model.share.group
        with group.in_step():
            group.tell(["open", most_bytes])
            answers = group.gather(_answer(self))
        for rank, answer in zip(group.members, answers, strict=True):
            if "error" in answer:
                raise ValueError(f"on rank {rank}, {answer['error']}")
            if answer["pads"] != answers[0]["pads"]:
                raise ValueError(f"only one of rank {rank} and the first runs the Triton kernels")
        self.usual_pages = min(answer["usual"] for answer in answers)
        self.most_pages = min(answer["most"] for answer in answers)

    def allocate(self, length: int, pages: int) -> None:
        with self._group.in_step():
            self._group.tell(["allocate", length, pages])
            super().allocate(length, pages)
        assert self.pool
        self.pool.on_copy = functools.partial(_tell, self._group, "copy")

    def _wrapper(self, adapter: str | None) -> Callable[[Step], Step]:
        return functools.partial(_LeadingStep, group=self._group, adapter=adapter)


class _LeadingStep:
    def __init__(self, step: Step, group: Group, adapter: str | None) -> None:
        self._step, self._group, self._adapter = step, group, adapter

    def run(self, inputs: Inputs) -> Tensor:
        with self._group.in_step():
            self._group.tell(["step", self._adapter, [array.tolist() for array in inputs]])
            return self._step.run(inputs)

    def warm_ups(self, tokens: int, rows: int, wanted: int) -> list[Callable[[], object]]:
        works = self._step.warm_ups(*(sizes := (tokens, rows, wanted)))
        announce = functools.partial(_tell, self._group, "warm up", self._adapter, sizes)
        return [announce, *works] if works else []


def _tell(group: Group, *message: object) -> None:
    with group.in_step():
        group.tell(message)


def _answer(cache: Cache) -> dict[str, Any]:
    pads = cache.backend not in (cpu, reference)  # its steps, and so what is added up
    return {"pads": pads, "usual": cache.usual_pages, "most": cache.most_pages}


def follow(model: Model, patience: timedelta) -> Any:
    """The work of a rank other than 0, until `dismiss`. Gives the outcome."""
    assert model.share
    group, cache = model.share.group, None
    with model.evaluating(), torch.inference_mode(), group.in_step():
        while True:
            match group.hear(patience):
                case ["open", most_bytes]:
                    try:
                        answer = _answer(cache := Cache(model, most_bytes, False))
                    except UnsupportedError as error:
                        answer = {"error": error.explain(model.module)}
                    except ValueError as error:
                        answer = {"error": str(error)}
                    group.gather(answer)
                case ["allocate", length, pages] if cache:
                    cache.allocate(length, pages)
                case ["step", adapter, arrays] if cache:
                    cache.steps[adapter].run(Inputs(*(np.array(x, np.int32) for x in arrays)))
                case ["warm up", adapter, sizes] if cache:
                    for work in cache.steps[adapter].warm_ups(*sizes):
                        work()
                case ["copy", source, target, tokens] if cache and cache.pool:
                    cache.pool.copy(source, target, tokens)
                case ["end", outcome]:
                    return outcome
                case message:
                    raise ValueError(f"rank 0 has sent {message!r:.80}; is its nf4fuse another?")


def dismiss(model: Model, outcome: Any = None) -> None:
    """Ends the other ranks' `follow`, from rank 0."""
    assert model.share
    _tell(model.share.group, "end", outcome)
