"""The C++ back end. The binding reads the descriptions by their fields' names, and checks them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, threads
from ..allocation import allocate
from ..nf4 import NF4Weight
from ..torch_compat import without_subclasses
from .attention import AttentionOptions, checked_length
from .experts import Stack
from .program import AllReduce, Op
from .projection import Rotary, Segment
from .step import DirectStep, Inputs, Step, StepSpec
from .traits import Traits

_C.introduce(Tensor)
INSTRUCTION_SETS = _C.instruction_sets()  # those that this CPU runs, best first
WINOGRAD = _C.prefers_winograd()
instruction_set = _C.instruction_set  # the best, or the one that NF4FUSE_ISA names
_WIDEST_SCREEN = 2**16


def project(
    x: Tensor, segments: Sequence[Segment], rotary: Rotary | None, outs: Sequence[Tensor]
) -> None:
    _C.project(x, segments, rotary, outs, threads.count(), WINOGRAD)


def project_experts(x: Tensor, stack: Stack, choices: Tensor, out: Tensor) -> None:
    _C.project_experts(x[None], stack, choices, out[None], threads.count(), WINOGRAD)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    out = allocate(weight.packed.new_empty(0, dtype=dtype), weight.shape, (weight.shape[1], 1))
    _C.dequantize(weight, out, threads.count())
    return out


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor) -> None:
    if type(options.length) is not int:
        options = options._replace(length=checked_length(options.length, k.shape[2]))
    _C.attend(q, k, v, options, out, threads.count())


class Program:
    """Runs its ops as one native call, which takes the GIL only for an AllReduce."""

    def __init__(self, ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.ops = ops
        native = [
            op._replace(all_reduce=functools.partial(_all_reduce, op))
            if isinstance(op, AllReduce)
            else op
            for op in ops
        ]
        with without_subclasses():
            self._native = _C.Program(tuple(native), tuple(inputs), tuple(outputs))

    def run(self, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        self._native.run(inputs, outputs, threads.count(), WINOGRAD)

    def reread_pages(self) -> None:
        self._native.reread_pages()


class _Step(DirectStep):
    """The native program holds the addresses of the pages, so it reads them again after a pause."""

    program: Program
    _is_suspended = False

    def run(self, inputs: Inputs) -> Tensor:
        if self._is_suspended:
            self.program.reread_pages()
            self._is_suspended = False
        return super().run(inputs)

    def suspend(self) -> None:
        self._is_suspended = True


def _all_reduce(op: AllReduce, memory: Any) -> None:
    """The native code knows no torch, so it hands over a bytearray."""
    op.all_reduce(torch.frombuffer(memory, dtype=torch.float32))


class Screen:
    """Finds the largest of cap(x @ weight.T + bias) from an int8 copy: see csrc/screen.h."""

    def __init__(self, weight: Tensor, bias: Tensor | None, cap: float) -> None:
        with without_subclasses():
            self._native = _C.Screen(weight, bias, cap, threads.count())

    def argmax(self, x: Tensor) -> list[int]:
        """The best token for each row of x, or -1 for a row that needs the whole product."""
        return self._native.argmax(x[None], threads.count())


def prepare(ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]) -> Program:
    return Program(ops, inputs, outputs)


def prepare_step(ops: Sequence[Op], spec: StepSpec, sibling: Step | None = None) -> Step:
    return _Step(Program(ops, Inputs._fields, [spec.output]), spec)


def _new_screen(weight: Tensor, bias: Tensor | None, cap: float) -> Screen | None:
    return Screen(weight, bias, cap) if weight.shape[1] <= _WIDEST_SCREEN else None


TRAITS = Traits("cpu", is_batch_invariant=True, checks_attention=True, new_screen=_new_screen)
