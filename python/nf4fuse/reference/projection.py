"""The projection. It makes a float copy of each weight."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..eager import without_autocast
from ..nf4 import NF4Weight
from ..projection import Norm, Prologue, Rotary, Segment


def project(
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    outs: Sequence[Tensor],
    prologue: Prologue | None = None,
) -> None:
    if prologue:
        x = prepare(x, prologue)
    for segment, out in zip(segments, outs, strict=True):
        rows = segment.rows()
        with without_autocast(x.device):
            y = x.float().contiguous() @ segment.weight.dequantize()[rows].T
        if segment.bias is not None:
            y = y + segment.bias[rows]
        out.copy_(finish(_by_head(y.to(x.dtype), segment), segment, rotary))


def prepare(x: Tensor, prologue: Prologue) -> Tensor:
    if prologue.weight is not None:
        y = x.float()
        y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + prologue.eps)
        x = (y.to(x.dtype).float() * prologue.weight).to(x.dtype)
    if prologue.gate is not None:
        x = x * torch.nn.functional.silu(prologue.gate.float()).to(x.dtype)
    return x


def finish(y: Tensor, segment: Segment, rotary: Rotary | None) -> Tensor:
    """The steps after the bias, on [B, heads, T, head_dim]. Each is in float32, then rounded."""
    if segment.addend is not None:
        whole = segment.addend.shape[2] == segment.heads * segment.head_dim
        addend = segment.addend if whole else segment.addend[..., segment.rows()]
        y = (y + _by_head(addend, segment)).to(y.dtype)
    if segment.clip:
        y = y.float().clamp(-segment.clip, segment.clip).to(y.dtype)
    if segment.norm:
        y = normalise(y.float(), segment.norm).to(y.dtype)
    return rotate(y, rotary) if rotary and segment.rotates else y


def normalise(y: Tensor, norm: Norm) -> Tensor:
    if norm.centers:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + norm.eps)
    y = y * (norm.weight.float() + norm.offset)
    return y if norm.bias is None else y + norm.bias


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


def _by_head(y: Tensor, segment: Segment) -> Tensor:
    return torch.unflatten(y, -1, (segment.heads, segment.head_dim)).transpose(1, 2)
