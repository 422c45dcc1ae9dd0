"""Ways to compute Q, K and V with rotary, all from the same NF4 weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nf4fuse import NF4Weight, fused_qkv, linear
from nf4fuse.hf.weights.synthetic import linear4bit, random_weight

from .machine import DTYPE_NAMES, usual_dtype
from .peers import are_installed
from .results import ERROR_LIMITS, Entry, error_of
from .timing import cold_copies


class Shape(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def rows(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]


SHAPES = {
    "SmolLM2-135M": Shape(576, 9, 3, 64),
    "Llama-3-8B": Shape(4096, 32, 8, 128),
    "Llama-2-70B": Shape(8192, 64, 8, 128),
}


class Inputs(NamedTuple):
    x: Tensor  # [1, T, hidden]
    cos: Tensor  # [1, T, head_dim], every angle twice, as in transformers
    sin: Tensor

    def to(self, dtype: torch.dtype) -> "Inputs":
        return Inputs(*(tensor.to(dtype) for tensor in self))


Function = Callable[[Inputs], Sequence[Tensor] | None]


class Contender(NamedTuple):
    name: str
    dtype: torch.dtype
    weight_bytes: int
    copies: list[Function]  # each with weights of its own


class Workload:
    """Random weights of one shape, and the contenders on them."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        self.device = device
        self.dtype = usual_dtype(device)
        self.merged = random_weight(sum(shape.rows), shape.hidden, device)
        self.nf4_bytes = self.merged.packed.nbytes + self.merged.absmax.nbytes
        self.values = self.merged.dequantize()

    def entries(self, contenders: Sequence[Contender], tokens: int) -> list[Entry]:
        """Checks each on new inputs. Raises ArithmeticError if one of ours is wrong."""
        inputs = self.inputs(tokens)
        exact = torch.cat(list(self.exact(inputs)), 1)
        entries = []
        for name, dtype, weight_bytes, copies in contenders:
            own_inputs = inputs.to(dtype)
            calls = [functools.partial(function, own_inputs) for function in copies]
            error = None
            if outputs := calls[0]():
                error = error_of(name, torch.cat(list(outputs), 1), exact, ERROR_LIMITS[dtype])
            entries.append(Entry(name, calls, weight_bytes, error))
        return entries

    def inputs(self, tokens: int) -> Inputs:
        x = torch.randn(1, tokens, self.shape.hidden, device=self.device)
        angles = 7 * torch.rand(1, tokens, self.shape.head_dim // 2, device=self.device)
        angles = angles.repeat(1, 1, 2)
        return Inputs(x, angles.cos(), angles.sin())

    def exact(self, inputs: Inputs) -> Sequence[Tensor]:
        inputs = inputs.to(torch.float64)
        y = torch.cat([inputs.x @ rows.double().T for rows in self.values.split(512)], -1)
        return self._rotate(y.split(self.shape.rows, -1), inputs)

    def ours(self) -> Contender:
        def build() -> Function:
            weights = self._three_weights()
            _, heads, kv_heads, D = self.shape
            call = functools.partial(fused_qkv, num_heads=heads, num_kv_heads=kv_heads)
            return lambda i: call(i.x, weights, cos=i.cos[..., : D // 2], sin=i.sin[..., : D // 2])

        return self._contender("nf4fuse", self.dtype, self.nf4_bytes, build)

    def peers(self) -> list[Contender]:
        on_cpu = self.device.type == "cpu"
        dense = [torch.float32, torch.bfloat16] + ([] if on_cpu else [torch.float16])
        found = [self._unfused(), *map(self._dense, dense)]
        if on_cpu and are_installed("onnxruntime", "onnx"):
            from . import onnx_peer

            found += [self._onnx("NF4", onnx_peer.nf4), self._onnx("int4 x int8", onnx_peer.int4)]
        if are_installed("bitsandbytes"):
            # On a CPU, which dtype suits bitsandbytes depends on the instruction set and the size.
            dtypes = [torch.float32, torch.bfloat16] if on_cpu else [self.dtype]
            found += [self._bitsandbytes(dtype, m) for dtype in dtypes for m in (False, True)]
        return [*found, self._read()]

    def _unfused(self) -> Contender:
        def build() -> Function:
            weights = self._three_weights()
            return lambda i: self._rotate([linear(i.x, weight) for weight in weights], i)

        return self._contender("nf4fuse unfused", self.dtype, self.nf4_bytes, build)

    def _dense(self, dtype: torch.dtype) -> Contender:
        def build() -> Function:
            weight, rows = self.values.to(dtype, copy=True), self.shape.rows
            return lambda i: self._rotate(
                torch.nn.functional.linear(i.x, weight).split(rows, -1), i
            )

        size = self.values.numel() * dtype.itemsize
        return self._contender(f"dense {DTYPE_NAMES[dtype]}", dtype, size, build)

    def _bitsandbytes(self, dtype: torch.dtype, merged: bool) -> Contender:
        def build() -> Function:
            if merged:
                layer = linear4bit(self.merged, dtype)
                return lambda i: self._rotate(layer(i.x).split(self.shape.rows, -1), i)
            layers = [linear4bit(weight, dtype) for weight in self._three_weights()]
            return lambda i: self._rotate([layer(i.x) for layer in layers], i)

        name = f"bitsandbytes {DTYPE_NAMES[dtype]}{' merged' if merged else ''}"
        return self._contender(name, dtype, self.nf4_bytes, build)

    def _onnx(self, name: str, prepare: Callable[[NF4Weight], Any]) -> Contender:
        def build() -> Function:
            product = prepare(self.merged)
            return lambda i: self._rotate(product(i.x).split(self.shape.rows, -1), i)

        return self._contender(f"onnxruntime {name}", torch.float32, self.nf4_bytes, build)

    def _read(self) -> Contender:
        def build() -> Function:
            words = torch.ones(self.nf4_bytes // 4, device=self.device)

            def read(_: Inputs) -> None:
                words.sum()

            return read

        return self._contender("reading the bytes", self.dtype, self.nf4_bytes, build)

    def _contender(
        self, name: str, dtype: torch.dtype, size: int, build: Callable[[], Function]
    ) -> Contender:
        copies = [build() for _ in range(cold_copies(size, self.device))]
        inputs = self.inputs(1).to(dtype)
        for function in copies:  # bitsandbytes may repack a weight on its first call
            function(inputs)
        return Contender(name, dtype, size, copies)

    def _three_weights(self) -> list[NF4Weight]:
        rows, K = self.shape.rows, self.shape.hidden
        packed = self.merged.packed.view(-1, K // 2).split(rows)
        absmax = self.merged.absmax.view(-1, K // 64).split(rows)
        return [_copy(NF4Weight(p, a, (len(p), K))) for p, a in zip(packed, absmax, strict=True)]

    def _rotate(self, projections: Sequence[Tensor], inputs: Inputs) -> Sequence[Tensor]:
        """What a stock model does after its projections."""
        D = self.shape.head_dim
        q, k, v = (y.unflatten(-1, (-1, D)).transpose(1, 2) for y in projections)
        q, k = (
            y * inputs.cos + torch.cat([-y[..., D // 2 :], y[..., : D // 2]], -1) * inputs.sin
            for y in (q, k)
        )
        return q, k, v


def _copy(weight: NF4Weight) -> NF4Weight:
    return NF4Weight(weight.packed.clone(), weight.absmax.clone(), weight.shape)
