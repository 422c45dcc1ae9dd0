"""Takes a program through its ops in Python: the reference on each run, Triton to record it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..checks import check_tensor
from .delta_net import DeltaNet
from .program import (
    AllReduce,
    Attention,
    FlatBatch,
    Gather,
    Mixture,
    Normalize,
    Op,
    Pages,
    Projection,
    Scale,
    Slice,
    Softcap,
)
from .projection import Norm, Prologue, Rotary, Segment


class Kernels(Protocol):
    """What a back end does for a walk. All work on the device goes through it."""

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory that is the caller's until that name is asked for again."""

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """A function of torch's, which writes to one of its arguments."""

    def project(
        self,
        x: Tensor,
        segments: Sequence[Segment],
        rotary: Rotary | None,
        outs: Sequence[Tensor],
        prologue: Prologue,
    ) -> None: ...

    def attend(self, q: Tensor, op: Attention, batch: FlatBatch, out: Tensor) -> None: ...

    def recur(
        self,
        inputs: Sequence[Tensor],
        op: DeltaNet,
        starts: Tensor,
        states: Tensor | None,
        out: Tensor,
    ) -> None: ...

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None, out: Tensor) -> None: ...

    def mix(
        self, x: Tensor, logits: Tensor, op: Mixture, residual: Tensor | None, out: Tensor
    ) -> None: ...


class Walk:
    """One run. It checks each value's shape, as csrc/program.cpp does."""

    def __init__(
        self, kernels: Kernels, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        self._kernels = kernels
        self._values = dict(inputs)
        self._outputs = outputs
        self._writes = Counter[str]()

    def run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.run_op(op)

    def run_op(self, op: Op) -> None:
        if isinstance(op, Projection):
            self._kernels.project(*self.projection_arguments(op))
        elif isinstance(op, Attention):
            self._attend(op)
        elif isinstance(op, DeltaNet):
            self._recur(op)
        elif isinstance(op, Slice):
            self._slice(op)
        elif isinstance(op, Gather):
            self._gather(op)
        elif isinstance(op, Mixture):
            self._mix(op)
        elif isinstance(op, AllReduce):
            self._all_reduce(op)
        else:
            self._map(op)

    def projection_arguments(
        self, op: Projection
    ) -> tuple[Tensor, list[Segment], Rotary | None, list[Tensor], Prologue]:
        """The arguments of `Kernels.project`. Its outputs count as written."""
        x = self._values[op.x]
        segments = list(op.segments)
        B, T, K = x.shape
        for segment in segments:
            _check_shape(x, (B, T, segment.weight.shape[1]))
        prologue = Prologue(op.norm, op.activation, self._optional(op.gate, (B, T, K)))
        residual = self._optional(op.residual, (B, T, segments[0].weight.shape[0]))
        segments[0] = segments[0]._replace(addend=residual)
        rotary = None
        if op.rotary:
            rotary = op.rotary.read(self._values)
            pairs = min(rotary.cos.shape[-1], segments[0].head_dim // 2)
            for table in (rotary.cos, rotary.sin):
                _check_shape(table, (1 if len(table) == 1 else B, T, pairs))
        like = x.new_empty(B, 0, dtype=torch.float32) if op.is_partial else x
        outs = [
            self._heads(name, like, T, segment.heads, segment.head_dim)
            for name, segment in zip(op.outs, segments, strict=False)
        ]
        if isinstance(op.cache, Pages):
            slots = self._indices("slots", (-1, B * T))[op.cache.table]
            segments[-2:] = [segment._replace(slots=slots) for segment in segments[-2:]]
            outs += [op.cache.keys, op.cache.values]
        return x, segments, rotary, outs, prologue

    def _attend(self, op: Attention) -> None:
        x = self._values[op.q]
        D = op.pages.keys.shape[3]
        count = len(self._values[op.lengths])
        _check_shape(x, (1, -1, op.heads * D))
        batch = FlatBatch(
            self._indices(op.starts, (count + 1,)),
            self._indices(op.lengths, (count,)),
            self._indices("tables", (-1, count, -1))[op.pages.table],
        )
        out = self._heads(op.out, x, x.shape[1], op.heads, D)
        self._kernels.attend(_by_head(x, op.heads), op, batch, out)

    def _recur(self, op: DeltaNet) -> None:
        inputs = [self._values[name] for name in op.inputs]
        v = inputs[2]
        for x, width in zip(inputs, op.rule.widths, strict=True):
            _check_shape(x, (1, v.shape[1], width))
        starts = self._indices("starts", (-1,))
        states = None
        if op.pages:
            states = self._indices("states", (-1, 4, len(starts) - 1))[op.pages.table]
        out = self._heads(op.out, v, v.shape[1], 1, v.shape[2])[:, 0]
        self._kernels.recur(inputs, op, starts, states, out)

    def _slice(self, op: Slice) -> None:
        x = self._values[op.x].narrow(2, op.first, op.width)
        self._kernels.call(Tensor.copy_, self._heads(op.out, x, x.shape[1], 1, op.width)[:, 0], x)

    def _gather(self, op: Gather) -> None:
        x = self._values[op.x] if isinstance(op.x, str) else op.x[None]
        rows = self._indices(op.rows, (-1,))
        out = self._heads(op.out, x, len(rows), 1, x.shape[2])[:, 0]
        self._kernels.call(_gather, x, rows, op.scale, out)

    def _mix(self, op: Mixture) -> None:
        x = _check_shape(self._values[op.x], (-1, -1, op.gate_up.weight.shape[1]))
        B, T, K = x.shape
        E = op.gate_up.experts
        logits = _check_shape(self._values[op.logits], (B, T, E))
        residual = self._optional(op.residual, x.shape)
        self._kernels.mix(x, logits, op, residual, self._heads(op.out, x, T, 1, K)[:, 0])

    def _all_reduce(self, op: AllReduce) -> None:
        check_tensor(op.x, x := self._values[op.x], (torch.float32,))
        residual = self._optional(op.residual, x.shape)
        out = self._heads(op.out, self._values[op.like], x.shape[1], 1, x.shape[2])[:, 0]
        self._kernels.call(op.all_reduce, x)
        self._kernels.call(_add, x, residual, out)

    def _map(self, op: Normalize | Scale | Softcap) -> None:
        x = self._values[op.x]
        residual = None if isinstance(op, Softcap) else self._optional(op.residual, x.shape)
        out = self._heads(op.out, x, x.shape[1], 1, x.shape[2])[:, 0]
        if isinstance(op, Softcap):
            return self._kernels.call(_softcap, x, op.cap, out)
        if isinstance(op, Scale):
            factors = op.factors
            if not isinstance(factors, Tensor):
                factors = self._optional(factors, (*x.shape[:2], 1))
            if op.takes_sigmoid and factors is not None:
                shares = self._kernels.scratch("sigmoid", factors.shape, factors.dtype)
                self._kernels.call(_sigmoid, factors, shares)
                factors = shares
            return self._kernels.call(_scale, x, op.scale, factors, residual, out)
        width = len(op.norm.weight)
        if width < x.shape[2] and x.shape[2] % width == 0:  # each run is a token to the kernels
            x = x.view(1, -1, width)
            out = out.view(x.shape)
            residual = None if residual is None else residual.view(x.shape)
        _check_shape(op.norm.weight, x.shape[2:])
        return self._kernels.normalize(x, op.norm, residual, out)

    def _optional(self, name: str | None, shape: Sequence[int]) -> Tensor | None:
        return None if name is None else _check_shape(self._values[name], shape)

    def _indices(self, name: str, shape: Sequence[int]) -> Tensor:
        check_tensor(name, indices := self._values[name], (torch.int32,))
        if not indices.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {indices.stride()}")
        return _check_shape(indices, shape)

    def _heads(self, name: str, x: Tensor, T: int, heads: int, D: int) -> Tensor:
        """Where a name's next value goes, as [B, heads, T, D]."""
        shape = (len(x), T, heads * D)
        out = self._outputs.get(name)
        if out is None:
            self._writes[name] += 1  # two buffers take turns, as the op may read the last value
            out = self._kernels.scratch(f"{name}.{self._writes[name] % 2}", shape, x.dtype)
        self._values[name] = out
        if out.ndim == 4:
            return _check_shape(last_tokens(out, T), (len(x), heads, T, D))
        return _by_head(_check_shape(out, shape), heads)


def last_tokens(out: Tensor, T: int) -> Tensor:
    """The places of the last T tokens, if the output is a longer cache."""
    is_longer = out.ndim == 4 and out.shape[2] > T
    return out.narrow(2, out.shape[2] - T, T) if is_longer else out


def _check_shape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Gives the tensor back if it has that shape, in which -1 stands for any size."""
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != len(shape) or any([size not in (n, -1) for n, size in sizes]):
        found = f"{tuple(tensor.shape)} where {tuple(shape)} is needed"
        raise ValueError(f"the layers have shapes that do not fit together: {found}")
    return tensor


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.view(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def _gather(x: Tensor, rows: Tensor, scale: float, out: Tensor) -> None:
    torch.index_select(x[0], 0, rows, out=out[0])
    if scale != 1:
        out.mul_(scale)


def _add(x: Tensor, residual: Tensor | None, out: Tensor) -> None:
    torch.add(x, 0 if residual is None else residual, out=out)


def _scale(
    x: Tensor, scale: float, factors: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    torch.mul(x, scale if factors is None else factors if scale == 1 else factors * scale, out=out)
    if residual is not None:
        out.add_(residual)


def _sigmoid(x: Tensor, out: Tensor) -> None:
    torch.sigmoid(x, out=out)


def _softcap(x: Tensor, cap: float, out: Tensor) -> None:
    torch.div(x, cap, out=out).tanh_().mul_(cap)
