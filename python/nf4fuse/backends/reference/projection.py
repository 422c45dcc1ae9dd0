"""The projection. It makes a float copy of each weight."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...nf4 import NF4Weight
from ...torch_compat import without_autocast
from ..dropout import drop
from ..projection import LoRA, Norm, Prologue, Rotary, Segment

_ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


def project(
    x: Tensor, segments: Sequence[Segment], rotary: Rotary | None, outs: Sequence[Tensor]
) -> None:
    for segment, out in zip(segments, outs, strict=True):
        with without_autocast(x.device):
            y = _product(x.float().contiguous(), segment, out.dtype)
        y = finish(by_head(y, segment), segment, rotary)
        if segment.slots is None:
            out.copy_(y)
        else:
            slots = segment.slots[segment.slots >= 0]
            tokens = out.shape[2]
            out[slots // tokens, :, slots % tokens] = y[0].transpose(0, 1)[segment.slots >= 0]


def _product(x: Tensor, segment: Segment, dtype: torch.dtype) -> Tensor:
    weight = segment.weight
    rows = segment.rows()
    y = x @ (weight.float() if isinstance(weight, Tensor) else weight.dequantize())[rows].T
    y = (y if segment.bias is None else y + segment.bias[rows]).to(dtype)
    terms = [lora_term(x, lora._replace(up=lora.up[rows])) for lora in segment.loras]
    return sum(terms, y).to(dtype)


def lora_term(x: Tensor, lora: LoRA) -> Tensor:
    """What it adds to the product, in float32."""
    return drop(x.float(), lora) @ lora.down.float().T @ lora.up.float().T * lora.gain


def apply_prologue(x: Tensor, prologue: Prologue) -> Tensor:
    if norm := prologue.norm:
        if not norm.rounds_twice:
            x = normalise(x.float(), norm).to(x.dtype)
        else:
            y = _standardise(x.float(), norm).to(x.dtype).float() * norm.weight
            x = (y if norm.bias is None else y + norm.bias).to(x.dtype)
    if prologue.activation is None:
        return x
    source = x if prologue.gate is None else prologue.gate
    activated: Tensor = _ACTIVATIONS[prologue.activation](source.float()).to(x.dtype)  # type: ignore[operator]
    return activated if prologue.gate is None else x * activated


def finish(y: Tensor, segment: Segment, rotary: Rotary | None) -> Tensor:
    """The steps after the bias, on [B, heads, T, head_dim]. Each is in float32, then rounded."""
    if segment.addend is not None:
        whole = segment.addend.shape[2] == segment.heads * segment.head_dim
        addend = segment.addend if whole else segment.addend[..., segment.rows()]
        y = (y + by_head(addend, segment)).to(y.dtype)
    if segment.clip:
        y = y.float().clamp(-segment.clip, segment.clip).to(y.dtype)
    if segment.raw is not None:
        segment.raw.copy_(y.transpose(1, 2).flatten(2))
    if segment.norm and segment.normalises_all_heads:
        y = by_head(normalise(y.transpose(1, 2).flatten(2).float(), segment.norm), segment).to(
            y.dtype
        )
    elif segment.norm:
        y = normalise(y.float(), segment.norm).to(y.dtype)
    return rotate(y, rotary) if rotary and segment.rotates else y


def normalise(y: Tensor, norm: Norm) -> Tensor:
    y = _standardise(y, norm) * (norm.weight.float() + norm.offset)
    return y if norm.bias is None else y + norm.bias


def _standardise(y: Tensor, norm: Norm) -> Tensor:
    if norm.centers:
        y = y - y.mean(-1, keepdim=True)
    return y * torch.rsqrt((y * y).mean(-1, keepdim=True) + norm.eps)


def rotate(y: Tensor, rotary: Rotary) -> Tensor:
    """Turns the leading pairs of each head of y, [B, heads, T, head_dim], in float32."""
    cos = rotary.cos[:, None].float()
    sin = rotary.sin[:, None].float()
    pairs = cos.shape[-1]
    turning = y[..., : 2 * pairs].float()
    rest = y[..., 2 * pairs :]
    axis, shape = (-1, (pairs, 2)) if rotary.interleaved else (-2, (2, pairs))
    a, b = turning.unflatten(-1, shape).unbind(axis)
    with without_autocast(y.device):
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
        return torch.cat([turned.to(y.dtype), rest], -1)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype)


def by_head(y: Tensor, segment: Segment) -> Tensor:
    return torch.unflatten(y, -1, (segment.heads, segment.head_dim)).transpose(1, 2)
