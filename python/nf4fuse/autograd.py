"""Runs a projection on a back end, with gradients for the input and the biases where needed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import backends, reference
from .eager import active_transform
from .projection import Backend, Rotary, Segment, new_outputs


def project(
    x: Tensor, segments: Sequence[Segment], rotary: Rotary | None, backend_name: str | None
) -> Sequence[Tensor]:
    backend = backends.choose(backend_name, x)
    learns = torch.is_grad_enabled()
    if learns and rotary and (rotary.cos.requires_grad or rotary.sin.requires_grad):
        unsupported: str | None = "a gradient for cos and sin"
    else:
        unsupported = active_transform()
    if unsupported:
        if backend is not reference:
            backend = backends.fall_back(f"the kernels do not support {unsupported}")
    elif learns:
        biases = [segment.bias for segment in segments]
        if x.requires_grad or any(bias is not None and bias.requires_grad for bias in biases):
            outs: Sequence[Tensor] = _Projection.apply(backend, segments, rotary, x, *biases)
            return outs
    return _forward(backend, x, segments, rotary)


def _forward(
    backend: Backend, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None
) -> list[Tensor]:
    outs = new_outputs(x, segments)
    if x.numel() or backend is reference:
        backend.project(x, segments, rotary, outs)
    return outs


class _Projection(torch.autograd.Function):
    """The op is linear in x, so nothing is saved but the rotary tables."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        segments: Sequence[Segment],
        rotary: Rotary | None,
        x: Tensor,
        *biases: Tensor | None,  # those of the segments, listed for autograd to see
    ) -> tuple[Tensor, ...]:
        ctx.backend, ctx.segments = backend, segments
        if rotary:
            ctx.save_for_backward(rotary.cos, rotary.sin)
            ctx.interleaved = rotary.interleaved
        return tuple(_forward(backend, x, segments, rotary))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, *needs_bias = ctx.needs_input_grad[3:]
        tables = ctx.saved_tensors  # checkpointing allows one look
        products = []
        bias_grads: list[Tensor | None] = []
        for segment, grad, wanted in zip(ctx.segments, grads, needs_bias, strict=True):
            if segment.rotates:
                cos, sin = tables
                grad = reference.rotate(grad, Rotary(cos, -sin, ctx.interleaved))
            grad = grad.transpose(1, 2).flatten(2)  # [B, T, heads * head_dim]
            rows = segment.rows()
            if needs_x:
                segment.weight._check_intact()
                weight = ctx.backend.dequantize(segment.weight, grad.dtype)
                with reference.without_autocast(grad.device):
                    products.append(grad @ (weight if len(rows) == len(weight) else weight[rows]))
            if wanted:
                sums = grad.sum((0, 1), dtype=torch.float32).to(segment.bias.dtype)
                bias_grads.append(torch.zeros_like(segment.bias).index_copy_(0, rows, sums))
            else:
                bias_grads.append(None)
        x_grad = sum(products[1:], products[0]) if needs_x else None
        return None, None, None, x_grad, *bias_grads
