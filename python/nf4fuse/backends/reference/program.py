"""Prepared ops in PyTorch. It is their definition."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..attention import AttentionOptions
from ..program import PAGE_TOKENS, Attention, FlatBatch, Mixture, Op
from ..projection import Norm, Prologue, Rotary, Segment
from ..step import DirectStep, Inputs, Step, StepSpec
from ..walk import Walk
from . import attention, delta_net, experts, projection, sampler


class Program:
    def __init__(self, ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.ops = ops
        self._inputs = inputs
        self._outputs = outputs

    def run(self, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        given = dict(zip(self._inputs, inputs, strict=True))
        wanted = dict(zip(self._outputs, outputs, strict=True))
        run(self.ops, given, wanted)


@torch.no_grad()
def run(ops: Sequence[Op], inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
    device = next(iter(outputs.values())).device
    Walk(_Kernels(device), inputs, outputs).run(ops)


def prepare(ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]) -> Program:
    return Program(ops, inputs, outputs)


def prepare_step(ops: Sequence[Op], spec: StepSpec, sibling: Step | None = None) -> Step:
    return DirectStep(Program(ops, Inputs._fields, [spec.output]), spec, sampler.sample)


class _Kernels:
    recur = staticmethod(delta_net.recur)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        function(*arguments)

    def project(
        self,
        x: Tensor,
        segments: Sequence[Segment],
        rotary: Rotary | None,
        outs: Sequence[Tensor],
        prologue: Prologue,
    ) -> None:
        projection.project(projection.apply_prologue(x, prologue), segments, rotary, outs)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None, out: Tensor) -> None:
        y = projection.apply_prologue(x, Prologue(norm))
        out.copy_(y if residual is None else y + residual)

    def mix(
        self, x: Tensor, logits: Tensor, op: Mixture, residual: Tensor | None, out: Tensor
    ) -> None:
        y = experts.mix(x, logits, op)
        out.copy_(y if residual is None else y + residual)

    def attend(self, q: Tensor, op: Attention, batch: FlatBatch, out: Tensor) -> None:
        runs = itertools.pairwise(batch.starts.tolist())
        for (start, end), length, table in zip(
            runs, batch.lengths.tolist(), batch.table, strict=True
        ):
            if start == end:
                continue
            first = max(0, length - (end - start) + 1 - op.window) if op.window else 0
            positions = torch.arange(first, length, device=q.device)
            pages = table[positions // PAGE_TOKENS]
            places = positions % PAGE_TOKENS
            k = op.pages.keys[pages, :, places].transpose(0, 1)[None]
            v = op.pages.values[pages, :, places].transpose(0, 1)[None]
            bias = None if op.bias is None else op.bias[None, :, None, first:length]
            options = AttentionOptions(
                op.scale, length - first, True, None, bias, op.slopes, op.window, op.softcap
            )
            options = options._replace(sinks=op.sinks)
            attention.attend(q[:, :, start:end], k, v, options, out[:, :, start:end])
