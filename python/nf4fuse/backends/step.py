"""A model's whole step as a back end runs it: from a flat batch to one value of its tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..allocation import allocate
from .program import Program
from .sampler import Draw


class Inputs(NamedTuple):
    """All that changes between steps, as contiguous int32. See program.py and delta_net.py."""

    ids: np.ndarray  # [T]
    angles: np.ndarray  # [T]: each token's row of the rotary tables
    wanted: np.ndarray  # the tokens whose output is computed
    starts: np.ndarray
    lengths: np.ndarray
    tables: np.ndarray
    slots: np.ndarray
    states: np.ndarray
    # As `starts` and `lengths`, were the wanted tokens all that the sequences have in this step.
    wanted_starts: np.ndarray
    wanted_lengths: np.ndarray


class StepSpec(NamedTuple):
    """What is the same for every run of a step."""

    output: str  # the name of its value
    width: int  # of that value
    like: Tensor  # has its dtype and device
    tables: int  # the count of page tables
    table_width: int  # the most pages of a sequence
    may_capture: bool = True  # a CUDA graph
    state_tables: int = 0


class Step(Protocol):
    """A model's step, ready to run. One caller at a time may use it."""

    def run(self, inputs: Inputs) -> Tensor:
        """The output, [wanted, width]. It holds until the next run, or until `suspend`."""

    def run_and_sample(self, inputs: Inputs, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
        """The output, which is logits, and the draws' tokens. They hold as long."""

    def warm_ups(self, tokens: int, rows: int, wanted: int) -> list[Callable[[], object]]:
        """Work after which no step within those sizes compiles or captures. It writes no page."""

    def suspend(self) -> None:
        """Frees its scratch memory. The cache's pages may get new memory before the next run."""


class DirectStep:
    """Runs the program on inputs of any size: on a CPU, in one native call."""

    def __init__(
        self, program: Program, spec: StepSpec, sample: Callable[[Tensor, Sequence[Draw]], Tensor]
    ) -> None:
        self.program = program
        self._sample = sample
        self._spec = spec

    def run(self, inputs: Inputs) -> Tensor:
        count = len(inputs.wanted)
        width = self._spec.width
        out = allocate(self._spec.like, (1, count, width), (count * width, width, 1))
        tensors = tuple(map(torch.from_numpy, inputs))
        if not out.is_cpu:
            tensors = tuple(tensor.to(out.device) for tensor in tensors)
        self.program.run(tensors, (out,))
        return out[0]

    def run_and_sample(self, inputs: Inputs, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
        logits = self.run(inputs)
        return logits, self._sample(logits, draws)

    def warm_ups(self, tokens: int, rows: int, wanted: int) -> list[Callable[[], object]]:
        return []

    def suspend(self) -> None:
        pass
