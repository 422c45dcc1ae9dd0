"""The C++ back end. The binding reads the descriptions by their fields' names, and checks them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C, threads
from ..allocation import allocate, allocate_tokens
from ..nf4 import NF4Weight
from ..torch_compat import without_subclasses
from . import reference
from .attention import AttentionOptions, checked_length, new_output
from .backward import Gradients, Linear, Sequences
from .delta_net import DeltaRule
from .experts import Mixture, MixtureGradients, Routing, Stack
from .program import AllReduce, Op
from .projection import Norm, Prologue, Rotary, Segment
from .sampler import Draw, encode
from .step import DirectStep, Inputs, Step, StepSpec
from .traits import Traits

INSTRUCTION_SETS = _C.instruction_sets()  # those that this CPU runs, best first
WINOGRAD = _C.prefers_winograd()
instruction_set = _C.instruction_set  # the best, or the one that NF4FUSE_ISA names
_WIDEST_SCREEN = 2**16
_LARGEST_ROUTER = 2**22  # weights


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


def project_backward(
    x: Tensor, prologue: Prologue, linears: Sequence[Linear], out: Gradients
) -> None:
    if x.shape[2] % 32 or any([isinstance(linear.weight, Tensor) for linear in linears]):
        linears = [_widened_if_small(linear) for linear in linears]
        return reference.project_backward(x, prologue, linears, out, dequantize)
    return _C.project_backward(x, prologue, linears, out, threads.count(), WINOGRAD)


def _widened_if_small(linear: Linear) -> Linear:
    """Casts a router's weight to float32.

    On a CPU with no 16-bit products, torch would take longer for a router than for all its experts.
    """
    weight = linear.weight
    if isinstance(weight, Tensor) and weight.numel() <= _LARGEST_ROUTER:
        return linear._replace(weight=weight.detach().float())
    return linear


def mix_backward(
    x: Tensor, op: Mixture, routing: Routing, grad: Tensor, out: MixtureGradients
) -> None:
    if x.shape[1] % 32 or op.down.weight.shape[1] % 32:
        return reference.mix_backward(x, op, routing, grad, out)
    return _C.mix_backward(x, op, routing, grad, out, threads.count(), WINOGRAD)


def norm_backward(x: Tensor, norm: Norm, grad: Tensor, out: Tensor) -> None:
    _C.norm_backward(x, norm, grad, out, threads.count())


def rotary_backward(grad: Tensor, rotary: Rotary, out: Tensor) -> None:
    _C.rotary_backward(grad, rotary, out, threads.count())


def attend_backward(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, grad: Tensor,
    sequences: Sequences | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    B, H, _, D = q.shape
    _, G, S, _ = k.shape
    q_grad = new_output(q)
    # Each query head has its own share, so that threads need not wait for each other.
    like = q.new_empty(0, dtype=torch.float32)
    shares = [allocate(like, (B, H, S, D), (S * H * D, D, H * D, 1)) for _ in "kv"]
    _C.attend_backward(q, k, v, options, sequences, grad, (q_grad, *shares), threads.count())
    if H > G:
        by_token = [share.transpose(1, 2).unflatten(2, (G, H // G)) for share in shares]
        shares = [share.sum(3).transpose(1, 2) for share in by_token]
    return q_grad, shares[0], shares[1]


def recur_backward(
    grad: Tensor, rule: DeltaRule, inputs: Sequence[Tensor], sequences: Sequences
) -> list[Tensor]:
    outs = [allocate_tokens(x, x.shape[2]) for x in inputs]
    _C.recur_backward(rule, inputs, sequences.keys, grad, outs, threads.count())
    return outs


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
    """A step as one native program. It holds the pages' addresses, and renews them on resuming."""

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
    """Sums float32 values over the ranks. The native code knows no torch, and gives a bytearray."""
    op.all_reduce(torch.frombuffer(memory, dtype=torch.float32))


class Screen:
    """Samples from cap(x @ weight.T + bias) through an int8 copy: see csrc/screen.h."""

    def __init__(self, weight: Tensor, bias: Tensor | None, cap: float) -> None:
        self._vocabulary = len(weight)
        with without_subclasses():
            self._native = _C.Screen(weight, bias, cap, threads.count())

    def bound(self, x: Tensor) -> Tensor:
        bounds = allocate_tokens(x[None], self._vocabulary)
        self._native.bound(x[None], bounds, threads.count())
        return bounds[0]

    def sample(self, x: Tensor, bounds: Tensor, draws: Sequence[Draw]) -> Tensor:
        words = encode(draws)
        return torch.from_numpy(self._native.sample(x[None], bounds[None], words, threads.count()))


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    return torch.from_numpy(_C.sample(logits[None], encode(draws), threads.count()))


def run(ops: Sequence[Op], inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
    Program(ops, list(inputs), list(outputs)).run(tuple(inputs.values()), tuple(outputs.values()))


def prepare(ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]) -> Program:
    return Program(ops, inputs, outputs)


def prepare_step(ops: Sequence[Op], spec: StepSpec, sibling: Step | None = None) -> Step:
    return _Step(Program(ops, Inputs._fields, [spec.output]), spec, sample)


def _new_screen(weight: Tensor, bias: Tensor | None, cap: float) -> Screen | None:
    return Screen(weight, bias, cap) if weight.shape[1] <= _WIDEST_SCREEN else None


TRAITS = Traits("cpu", is_batch_invariant=True, checks_attention=True, new_screen=_new_screen)
