"""The projection in plain PyTorch: its definition, and the fallback on any device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .nf4 import NF4Weight
from .projection import Rotary, Segment


def project(
    x: Tensor, segments: Sequence[Segment], rotary: Rotary | None, outs: Sequence[Tensor]
) -> None:
    for segment, out in zip(segments, outs, strict=True):
        rows = segment.rows()
        with without_autocast(x.device):
            y = x.float().contiguous() @ segment.weight.dequantize()[rows].T
        if segment.bias is not None:
            y = y + segment.bias[rows]
        y = y.to(x.dtype).unflatten(-1, (segment.heads, segment.head_dim)).transpose(1, 2)
        out.copy_(rotate(y, rotary) if rotary and segment.rotates else y)


def rotate(y: Tensor, rotary: Rotary) -> Tensor:
    """Turns the leading pairs of each head of y, [B, heads, T, head_dim], in float32."""
    cos, sin = rotary.cos[:, None].float(), rotary.sin[:, None].float()
    pairs = cos.shape[-1]
    turning, rest = y[..., : 2 * pairs].float(), y[..., 2 * pairs :]
    axis, shape = (-1, (pairs, 2)) if rotary.interleaved else (-2, (2, pairs))
    a, b = turning.unflatten(-1, shape).unbind(axis)
    with without_autocast(y.device):
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
        return torch.cat([turned.to(y.dtype), rest], -1)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The kernels compute in x's dtype whatever autocast says, so their torch twins must too."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
