"""What follows the product, on a program's float32 tile: bias, rotary, and the store."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..projection import Rotary, Segment
from . import target
from .segments import channels, only_if, pick, weight_rows

INTERPRETED = tl.constexpr(target.INTERPRETED)


class Epilogue(NamedTuple):
    """Run-time arguments. Tuples have one entry a segment."""

    outs: tuple[Tensor, ...]  # [B, heads, T, head_dim]
    stride_b: tuple[int, ...]
    stride_h: tuple[int, ...]
    stride_t: tuple[int, ...]
    stride_d: tuple[int, ...]
    biases: tuple[Tensor, ...] | None
    cos: Tensor | None = None  # [B or 1, T, pairs], contiguous along the pairs
    sin: Tensor | None = None
    table_stride_b: int | None = None
    table_stride_t: int | None = None

    @classmethod
    def of(
        cls, segments: Sequence[Segment], rotary: Rotary | None, outs: Sequence[Tensor]
    ) -> "Epilogue":
        b, h, t, d = zip(*[out.stride() for out in outs], strict=True)
        tables = _tables(rotary.cos, rotary.sin) if rotary else ()
        return cls(tuple(outs), b, h, t, d, _biases(segments), *tables)


def _biases(segments: Sequence[Segment]) -> tuple[Tensor, ...] | None:
    """Pointers of one type. A segment with no bias borrows another's, and never reads it."""
    present = [segment.bias for segment in segments if segment.bias is not None]
    if not present:
        return None
    biases = [present[0] if segment.bias is None else segment.bias for segment in segments]
    if any(bias.dtype is not biases[0].dtype for bias in biases):
        biases = [bias.to(torch.float32) for bias in biases]
    return tuple([bias.resolve_neg().contiguous() for bias in biases])


def _tables(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, int, int]:
    cos, sin = cos.resolve_neg(), sin.resolve_neg()
    if cos.shape != sin.shape or cos.stride() != sin.stride() or cos.stride(2) != 1:
        cos, sin = (table.contiguous() for table in torch.broadcast_tensors(cos, sin))
    return cos, sin, cos.stride(0) if cos.shape[0] > 1 else 0, cos.stride(1)


@triton.jit
def round_to(y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own cast truncates
        bits = y.to(tl.uint32, bitcast=True)
        bits = tl.where(y == y, bits + 0x7FFF + (bits >> 16 & 1), 0x7FFF0000)
        return (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return y.to(dtype)


@triton.jit
def rotate(
    y: tl.tensor, epilogue: tl.tuple, slots: tl.tensor, b: tl.tensor, t: tl.tensor, mask: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Turns the pairs of y, [TOKENS, ROWS], of the tokens in `mask`."""
    TOKENS: tl.constexpr = y.shape[0]
    PAIRS: tl.constexpr = y.shape[1] // 2
    even, _ = tl.split(tl.reshape(slots, (PAIRS, 2)))
    pair = even // 2 % ((LAYOUT.head_dim + 1) // 2)
    turns = mask[:, None] & (pair < LAYOUT.pairs)[None, :]
    at = (b * epilogue.table_stride_b + t * epilogue.table_stride_t)[:, None] + pair[None, :]
    cos = tl.load(epilogue.cos + at, mask=turns, other=0).to(tl.float32)
    sin = tl.load(epilogue.sin + at, mask=turns, other=0).to(tl.float32)
    first, second = tl.split(tl.reshape(y, (TOKENS, PAIRS, 2)))
    turned = tl.join(
        tl.where(turns, first * cos - second * sin, first),
        tl.where(turns, second * cos + first * sin, second),
    )
    return tl.reshape(turned, y.shape)


@triton.jit
def finish(
    y: tl.tensor, epilogue: tl.tuple, segment: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
    M: tl.tensor, T: tl.tensor, LAYOUT: tl.constexpr,
) -> None:  # fmt: skip
    """Finishes and stores y, the [TOKENS, ROWS] product."""
    dtype: tl.constexpr = epilogue.outs[0].dtype.element_ty
    b, t = (tokens // T).to(tl.int64), (tokens % T).to(tl.int64)
    head, dim, live = channels(segment, slots, LAYOUT)
    if epilogue.biases is not None:
        bias_ptrs = pick(epilogue.biases, segment) + weight_rows(segment, slots, LAYOUT)
        bias = tl.load(bias_ptrs, mask=only_if(LAYOUT.has_bias, segment, live), other=0)
        y += bias.to(tl.float32)[None, :]
    if epilogue.cos is not None:
        # Rounded as a separate linear would be, so that fusing changes no bit.
        y = round_to(y, dtype).to(tl.float32)
        y = rotate(y, epilogue, slots, b, t, only_if(LAYOUT.rotates, segment, tokens < M), LAYOUT)

    by_token = b * pick(epilogue.stride_b, segment) + t * pick(epilogue.stride_t, segment)
    by_slot = head.to(tl.int64) * pick(epilogue.stride_h, segment)
    by_slot += dim.to(tl.int64) * pick(epilogue.stride_d, segment)
    out_ptrs = pick(epilogue.outs, segment) + by_token[:, None] + by_slot[None, :]
    tl.store(out_ptrs, round_to(y, dtype), mask=(tokens < M)[:, None] & live[None, :])
