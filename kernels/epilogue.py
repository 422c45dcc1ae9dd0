"""What follows the product, on a float32 tile: bias, addend, gate, clip, norm, rotary and store.

Between steps it rounds as separate calls would, so that fusing changes no bit.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backends.program import PAGE_TOKENS
from ..backends.projection import Rotary, Segment
from .portable import clear, opaque, round_to
from .prologue import activate
from .queue import Queue
from .segments import channels, only_if, optional_tensors, pick, weight_rows

PAGE = tl.constexpr(PAGE_TOKENS)


class Epilogue(NamedTuple):
    """Run-time arguments. Tuples have one entry a segment."""

    outs: tuple[Tensor, ...]  # [B, heads, T, head_dim], or pages
    stride_b: tuple[int, ...]
    stride_h: tuple[int, ...]
    stride_t: tuple[int, ...]
    stride_d: tuple[int, ...]
    addend_stride: tuple[int, ...] | None
    biases: tuple[Tensor, ...] | None
    addends: tuple[Tensor, ...] | None  # [M, the rows of its weight]
    norm_weights: tuple[Tensor, ...] | None
    norm_biases: tuple[Tensor, ...] | None
    cache_slots: Tensor | None  # [M]
    pages: int | None  # opaque
    cos: Tensor | None = None  # [B or 1, T, pairs], contiguous along the pairs
    sin: Tensor | None = None
    table_stride_b: int | None = None
    table_stride_t: int | None = None

    @classmethod
    def of(
        cls,
        queue: Queue,
        segments: Sequence[Segment],
        rotary: Rotary | None,
        outs: Sequence[Tensor],
    ) -> "Epilogue":
        b, h, t, d = zip(*[out.stride() for out in outs], strict=True)
        tables = _tables(queue, rotary.cos, rotary.sin) if rotary else ()
        *floats, _ = optional_tensors(segments)
        biases, addends, scales, shifts = [_pointers(queue, *each) for each in enumerate(floats)]
        addend_stride = tuple([addend.shape[2] for addend in addends]) if addends else None
        slots = segments[-1].slots  # keys and values come last, and share theirs
        optional = addend_stride, biases, addends, scales, shifts
        pages = None if slots is None else opaque(len(outs[-1]))
        return cls(tuple(outs), b, h, t, d, *optional, slots, pages, *tables)


def _pointers(
    queue: Queue, kind: int, tensors: Sequence[Tensor | None]
) -> tuple[Tensor, ...] | None:
    """Pointers of one type. A segment with no tensor borrows another's, and never reads it."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not present:
        return None
    dtype = None if all(tensor.dtype is present[0].dtype for tensor in present) else torch.float32
    filled = enumerate(present[0] if tensor is None else tensor for tensor in tensors)
    return tuple([queue.contiguous(f"epilogue {kind}.{i}", tensor, dtype) for i, tensor in filled])


def _tables(queue: Queue, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, int, int]:
    alike = cos.shape == sin.shape and cos.stride() == sin.stride() and cos.stride(2) == 1
    if not alike or cos.is_neg() or sin.is_neg():
        cos, sin = map(queue.copy, ("cos", "sin"), torch.broadcast_tensors(cos, sin))
    return cos, sin, cos.stride(0) if cos.shape[0] > 1 else 0, cos.stride(1)


@triton.jit
def rotate(
    y: tl.tensor, epilogue: tl.tuple, slots: tl.tensor, b: tl.tensor, t: tl.tensor, mask: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Turns the pairs of y, [TOKENS, ROWS], of the tokens in `mask`."""
    TOKENS: tl.constexpr = y.shape[0]
    PAIRS: tl.constexpr = y.shape[1] // 2
    even, _ = tl.split(tl.reshape(slots, (PAIRS, 2)))
    pair = even // 2 % (LAYOUT.slots // 2)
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
def normalise(
    y: tl.tensor, epilogue: tl.tuple, segment: tl.tensor, dim: tl.tensor, live: tl.tensor,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Applies the q/k norm to y, which is [TOKENS, the slots of one head]."""
    tl.static_assert(y.shape[1] == LAYOUT.slots)
    normed = only_if(LAYOUT.has_norm, segment, live)
    z = tl.where(live[None, :], y, 0)
    if LAYOUT.centers:
        z = tl.where(live[None, :], z - tl.sum(z, 1)[:, None] / LAYOUT.head_dim, 0)
    z *= tl.rsqrt(tl.sum(z * z, 1) / LAYOUT.head_dim + LAYOUT.eps)[:, None]
    weight = tl.load(pick(epilogue.norm_weights, segment) + dim, mask=normed, other=0)
    z *= LAYOUT.offset + weight.to(tl.float32)[None, :]
    if epilogue.norm_biases is not None:
        has_bias = only_if(LAYOUT.has_norm_bias, segment, live)
        bias = tl.load(pick(epilogue.norm_biases, segment) + dim, mask=has_bias, other=0)
        z += bias.to(tl.float32)[None, :]
    return tl.where(normed[None, :], z, y)


@triton.jit
def apply_gate(
    gate: tl.tensor, up: tl.tensor, dtype: tl.constexpr, LAYOUT: tl.constexpr
) -> tl.tensor:
    if LAYOUT.limit is not None:  # with `where`, a NaN stays one
        LIMIT: tl.constexpr = LAYOUT.limit
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        up = round_to(up + 1, dtype).to(tl.float32)
        factor = gate / (1 + tl.exp(gate * -LAYOUT.alpha))
    else:
        ACTIVATION: tl.constexpr = LAYOUT.activation
        factor = activate(gate, ACTIVATION)
    return up * round_to(factor, dtype).to(tl.float32)


@triton.jit
def finish(
    y: tl.tensor, epilogue: tl.tuple, segment: tl.tensor, tokens: tl.tensor, slots: tl.tensor,
    M: tl.tensor, T: tl.tensor, LAYOUT: tl.constexpr, first_row: tl.tensor = 0,
) -> None:  # fmt: skip
    """Finishes and stores y, the [TOKENS, ROWS] product. An expert's bias is at `first_row`."""
    dtype: tl.constexpr = epilogue.outs[0].dtype.element_ty
    b, t = (tokens // T).to(tl.int64), (tokens % T).to(tl.int64)
    head, dim, live = channels(segment, slots, LAYOUT)
    if epilogue.biases is not None:
        bias_ptrs = pick(epilogue.biases, segment) + first_row + weight_rows(segment, slots, LAYOUT)
        bias = tl.load(bias_ptrs, mask=only_if(LAYOUT.has_bias, segment, live), other=0)
        y += bias.to(tl.float32)[None, :]
    if epilogue.addends is not None:
        at = tokens[:, None].to(tl.int64) * pick(epilogue.addend_stride, segment)
        at += weight_rows(segment, slots, LAYOUT)[None, :]
        adds = only_if(LAYOUT.has_addend, segment, (tokens < M)[:, None])
        addend = tl.load(pick(epilogue.addends, segment) + at, mask=adds, other=0)
        y = round_to(y, dtype).to(tl.float32) + addend.to(tl.float32)
    if LAYOUT.activation is not None:
        PAIRS: tl.constexpr = y.shape[1] // 2
        gate, y = tl.split(tl.reshape(round_to(y, dtype).to(tl.float32), (y.shape[0], PAIRS, 2)))
        y = apply_gate(gate, y, dtype, LAYOUT)
        segment, slots = 0, tl.split(tl.reshape(slots, (PAIRS, 2)))[0]
        head, dim, live = channels(segment, slots, LAYOUT)
    if LAYOUT.clip is not None:
        y = tl.where(y > LAYOUT.clip, LAYOUT.clip, tl.where(y < -LAYOUT.clip, -LAYOUT.clip, y))
    if epilogue.norm_weights is not None:
        y = normalise(round_to(y, dtype).to(tl.float32), epilogue, segment, dim, live, LAYOUT)
    if epilogue.cos is not None:
        y = round_to(y, dtype).to(tl.float32)
        y = rotate(y, epilogue, slots, b, t, only_if(LAYOUT.rotates, segment, tokens < M), LAYOUT)

    stored = tokens < M
    if epilogue.cache_slots is not None:  # a page stands in for the batch
        paged = only_if(LAYOUT.is_paged, segment, stored)
        slot = tl.load(epilogue.cache_slots + tokens, mask=paged, other=0).to(tl.int64)
        stored = stored & (slot >= 0) & (slot // PAGE < clear(epilogue.pages))
        b, t = tl.where(paged, slot // PAGE, b), tl.where(paged, slot % PAGE, t)
    by_token = b * pick(epilogue.stride_b, segment) + t * pick(epilogue.stride_t, segment)
    by_slot = head.to(tl.int64) * pick(epilogue.stride_h, segment)
    by_slot += dim.to(tl.int64) * pick(epilogue.stride_d, segment)
    out_ptrs = pick(epilogue.outs, segment) + by_token[:, None] + by_slot[None, :]
    tl.store(out_ptrs, round_to(y, dtype), mask=stored[:, None] & live[None, :])
