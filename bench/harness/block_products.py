"""The four products of a Llama block, each with the steps that nf4fuse fuses into it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from nf4fuse import NF4Weight
from nf4fuse.backends.program import Angles, Projection
from nf4fuse.backends.projection import Norm, qkv_segments, whole_segment
from nf4fuse.hf.weights.synthetic import random_weight
from nf4fuse.kernels.program import GatedProjection
from nf4fuse.nf4 import NestedScales

Inputs = dict[str, Tensor]
_EPS = 1e-5


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int

    def shape(self, name: str) -> tuple[list[int], int]:
        """The rows of each weight of a product, and their length."""
        hidden, wide, H, G, D = self
        return {
            "qkv": ([H * D, G * D, G * D], hidden),
            "out": ([hidden], H * D),
            "up": ([wide, wide], hidden),
            "down": ([hidden], wide),
        }[name]


LLAMA_3_8B, REHEARSAL = Sizes(4096, 14336, 32, 8, 128), Sizes(256, 256, 8, 1, 32)
# qkv: norm, Q, K, V, rotary. up: norm, gate, up, SiLU. out and down add the residual.
NAMES = ("qkv", "out", "up", "down")


class Product:
    def __init__(self, name: str, sizes: Sizes, dtype: torch.dtype, device: torch.device) -> None:
        self.name, self.sizes, self.dtype, self.device = name, sizes, dtype, device
        self.rows, self.K = sizes.shape(name)
        self.nf4_bytes = sum(self.rows) * self.K * 9 // 16
        self._norm = Norm(0.5 + torch.rand(self.K, dtype=dtype, device=device), None, _EPS)

    def weights(self, nested: bool = False) -> list[NF4Weight]:
        weights = [random_weight(N, self.K, self.device) for N in self.rows]
        return list(map(_with_nested_scales, weights)) if nested else weights

    def inputs(self, tokens: int) -> Inputs:
        def random(width: int) -> Tensor:
            return torch.randn(1, tokens, width, dtype=self.dtype, device=self.device)

        if self.name == "qkv":
            angles = 7 * random(self.sizes.head_dim // 2).repeat(1, 1, 2)
            return {"x": random(self.K), "cos": angles.cos(), "sin": angles.sin()}
        return {"x": random(self.K)} | ({} if self.name == "up" else {"h": random(self.rows[0])})

    def outputs(self, tokens: int) -> tuple[Tensor, ...]:
        widths = self.rows[:1] if self.name == "up" else self.rows
        return tuple(
            torch.empty(1, tokens, N, dtype=self.dtype, device=self.device) for N in widths
        )

    def op(self, weights: Sequence[NF4Weight]) -> Projection | GatedProjection:
        """The product as the op that the Triton back end runs within a block."""
        if self.name == "qkv":
            segments = tuple(qkv_segments(weights, [None] * 3, *self.sizes[2:], "concat", True))
            rotary = Angles("cos", "sin", interleaved=False, doubled=True)
            return Projection("x", segments, ("q", "k", "v"), self._norm, rotary=rotary)
        first, *others = (whole_segment(weight, None) for weight in weights)
        if self.name == "up":
            return GatedProjection(Projection("x", (first, *others), ("y",), self._norm), "silu")
        return Projection("x", (first,), ("y",), residual="h")

    def unfused(self, layers: Sequence[Callable[[Tensor], Tensor]], inputs: Inputs) -> list[Tensor]:
        """The same product in PyTorch, with a layer for each weight, or a single one for all."""
        x = inputs["x"]
        if "h" in inputs:
            return [layers[0](x) + inputs["h"]]
        x = functional.rms_norm(x, (self.K,), self._norm.weight.to(x.dtype), _EPS)
        ys = [layer(x) for layer in layers] if layers[1:] else layers[0](x).split(self.rows, 2)
        if self.name == "up":
            return [functional.silu(ys[0]) * ys[1]]
        cos, sin, D = inputs["cos"][:, :, None], inputs["sin"][:, :, None], self.sizes.head_dim
        q, k = (
            y * cos + torch.cat([-y[..., D // 2 :], y[..., : D // 2]], 3) * sin
            for y in (y.unflatten(2, (-1, D)) for y in ys[:2])
        )
        return [q.flatten(2), k.flatten(2), ys[2]]

    def exact(self, weights: Sequence[NF4Weight], inputs: Inputs) -> Tensor:
        layers = [dense_layer(weight.dequantize().double()) for weight in weights]
        return torch.cat(self.unfused(layers, {n: x.double() for n, x in inputs.items()}), 2)


def dense_layer(weight: Tensor) -> Callable[[Tensor], Tensor]:
    return functools.partial(functional.linear, weight=weight)


def merged(weights: Sequence[NF4Weight]) -> NF4Weight:
    packed, absmax = torch.cat([w.packed for w in weights]), torch.cat([w.absmax for w in weights])
    return NF4Weight(packed, absmax, (sum(w.shape[0] for w in weights), weights[0].shape[1]))


def _with_nested_scales(weight: NF4Weight) -> NF4Weight:
    codes, mean = torch.randint_like(weight.absmax, 256, dtype=torch.uint8), weight.absmax.mean()
    table = torch.linspace(-0.5, 0.5, 256, device=weight.device)
    scales = NestedScales(weight.absmax[::256].clone(), table, mean)
    return NF4Weight(weight.packed, codes, weight.shape, _nested=scales)
