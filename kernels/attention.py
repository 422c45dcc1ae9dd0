"""out = softmax(cap(scale * q @ k.T) + alibi + bias + mask) @ v, by online softmax.

A kv head's queries are its rows, numbered token * group + head, so that a key is read once for its
whole group. A program owns ROWS of them. In prefill it walks all their keys. In decode there are
too few rows to fill a GPU, so programs share the keys, and `merge_kernel` joins their partials.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .portable import bound, dot, round_to

HIDDEN = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # where a maximum starts, so that it is finite


class Strided(NamedTuple):
    """A 4-D tensor: [batch, head, token, dim], or for a mask or a bias [..., key]."""

    ptr: Tensor
    b: int
    h: int
    t: int
    d: int


class Heads(NamedTuple):
    """Compile-time constants."""

    kv_heads: int
    group: int
    head_dim: int
    width: int  # head_dim, rounded up to a power of two
    causal: bool
    window: int | None
    softcap: float | None
    mask_floor: float | None  # at which a float mask hides


class Rows(NamedTuple):
    """A program's queries: [ROWS, 1] each. Rows past the end repeat the last one."""

    batch: tl.tensor
    head: tl.tensor
    token: tl.tensor


@triton.jit
def row_pointers(x: tl.tuple, rows: tl.tuple) -> tl.tensor:
    return x.ptr + rows.batch * x.b + rows.head * x.h + rows.token * x.t


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the quotient cancels, and a large cap would magnify that, so a series takes over."""
    e, square = tl.exp(-2 * tl.abs(x)), x * x
    far = (1 - e) / (1 + e)
    series = ((square * (-17 / 315) + 2 / 15) * square - 1 / 3) * square
    return tl.where(tl.abs(x) < 0.25, x + x * series, tl.where(x < 0, -far, far))


@triton.jit
def hide_and_add(
    scores: tl.tensor, mask: tl.tuple, bias: tl.tuple, rows: tl.tuple, keys: tl.tensor,
    positions: tl.tensor, end: tl.tensor, HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """scores is [ROWS, KEYS], and keys [1, KEYS]."""
    exists = keys < end
    visible = tl.broadcast_to(exists, scores.shape)
    if HEADS.causal:
        visible &= keys <= positions
    if HEADS.window is not None:
        visible &= positions - keys < HEADS.window
    if bias is not None:
        added = tl.load(row_pointers(bias, rows) + keys.to(tl.int64) * bias.d, exists, 0)
        scores += added.to(tl.float32)
        visible &= ~(added.to(tl.float32) == HIDDEN)
    if mask is not None:
        shown = tl.load(row_pointers(mask, rows) + keys.to(tl.int64) * mask.d, exists, 0)
        if HEADS.mask_floor is None:
            visible &= shown != 0
        else:
            scores += shown.to(tl.float32)
            visible &= ~(shown.to(tl.float32) <= HEADS.mask_floor)
    return tl.where(visible, scores, HIDDEN)


@triton.jit
def walk(
    state: tl.tuple, queries: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, k: tl.tuple,
    v: tl.tuple, mask: tl.tuple, bias: tl.tuple, slopes: tl.tensor, rows: tl.tuple,
    positions: tl.tensor, scale: tl.tensor, first: tl.tensor, end: tl.tensor,
    EDGE: tl.constexpr, HEADS: tl.constexpr, TILES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Takes keys [first, end) into the softmax. Without EDGE, every row sees all of every tile."""
    KEYS: tl.constexpr = TILES.keys
    WIDTH: tl.constexpr = HEADS.width
    top, total, acc = state
    dims = tl.arange(0, WIDTH)[None, :]
    for start in tl.range(bound(first), bound(end), KEYS, num_stages=TILES.stages):
        keys = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        at, live = keys[:, None].to(tl.int64), dims < HEADS.head_dim
        if EDGE:
            live &= (keys < end)[:, None]
        key_rows = tl.load(k_ptr + at * k.t + dims.to(tl.int64) * k.d, live, 0)
        values = tl.load(v_ptr + at * v.t + dims.to(tl.int64) * v.d, live, 0)
        scores = dot(queries, tl.trans(key_rows)) * scale
        if HEADS.softcap is not None:
            scores = tanh(scores * (1 / HEADS.softcap)) * HEADS.softcap
        if slopes is not None:
            scores += slopes * (keys[None, :] - positions).to(tl.float32)
        if EDGE:
            # A hidden value's weight is 0, but 0 times NaN is NaN. So a NaN or an infinity moves
            # from the value to its key's score, where hiding removes it.
            zeros = values.to(tl.float32) * 0
            scores += tl.sum(zeros, 1)[None, :]
            values = tl.where(zeros == 0, values, tl.zeros_like(values))
            scores = hide_and_add(scores, mask, bias, rows, keys[None, :], positions, end, HEADS)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, keep = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * keep + tl.sum(weights, 1)
        acc = dot(round_to(weights, values.dtype), values, acc * keep[:, None])
    return top, total, acc


@triton.jit
def store_result(
    out: tl.tuple, rows: tl.tuple, live: tl.tensor, acc: tl.tensor, total: tl.tensor,
    HEADS: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = HEADS.width
    dims = tl.arange(0, WIDTH)[None, :]
    result = acc * (1 / tl.where(total == 0, 1, total))[:, None]
    pointers = row_pointers(out, rows) + dims * out.d
    tl.store(pointers, round_to(result, out.ptr.dtype.element_ty), live & (dims < HEADS.head_dim))


@triton.jit(do_not_specialize=["T", "S", "splits"])
def attention_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, mask: tl.tuple, bias: tl.tuple,
    slopes_ptr: tl.tensor, length_ptr: tl.tensor, partials_ptr: tl.tensor, scale: tl.tensor,
    T: tl.tensor, S: tl.tensor, splits: tl.tensor, HEADS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """There are S keys, or as many as length_ptr holds.

    partials is [B, heads, T, splits, WIDTH + 2]: the weighted values, the top score, and the total.
    """
    ROWS: tl.constexpr = TILES.rows
    KEYS: tl.constexpr = TILES.keys
    WIDTH: tl.constexpr = HEADS.width
    count = T * HEADS.group
    split, tile = tl.program_id(0) % splits, tl.program_id(0) // splits
    tiles = tl.cdiv(count, ROWS)
    batch, kv_head = tile // tiles // HEADS.kv_heads, tile // tiles % HEADS.kv_heads
    batch, kv_head = batch.to(tl.int64), kv_head.to(tl.int64)
    # The last rows start first, since under a causal mask they have the most keys.
    first_row = (tiles - 1 - tile % tiles) * ROWS
    numbers = first_row + tl.arange(0, ROWS)[:, None]
    row = tl.minimum(numbers, count - 1)
    rows = Rows(batch, kv_head * HEADS.group + row % HEADS.group, (row // HEADS.group).to(tl.int64))

    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    length = S
    if length_ptr is not None:  # the host never saw it, so a wrong one gives NaN
        asked = tl.load(length_ptr)
        length = tl.minimum(tl.maximum(asked, 0), S).to(tl.int32)
        acc += tl.where(asked == length, 0.0, float("nan"))
    positions = length - T + row // HEADS.group
    earliest = length - T + first_row // HEADS.group

    first, end = length * 0, length
    if HEADS.causal:
        end = tl.minimum(end, length - T + (first_row + ROWS - 1) // HEADS.group + 1)
    if HEADS.window is not None:
        first = (tl.maximum(earliest + 1, HEADS.window) - HEADS.window) // KEYS * KEYS
    span = tl.cdiv(tl.maximum(end - first, 0), splits * KEYS) * KEYS
    first += split * span
    end = tl.minimum(end, first + span)

    dims = tl.arange(0, WIDTH)[None, :]
    queries = tl.load(row_pointers(q, rows) + dims.to(tl.int64) * q.d, dims < HEADS.head_dim, 0)
    # An infinity becomes NaN, or scores of minus infinity would pass for hidden keys.
    scale += tl.sum(queries.to(tl.float32) * 0, 1)[:, None]
    slopes = None if slopes_ptr is None else tl.load(slopes_ptr + rows.head)
    k_ptr, v_ptr = k.ptr + batch * k.b + kv_head * k.h, v.ptr + batch * v.b + kv_head * v.h
    state = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32), acc
    if mask is None and bias is None and HEADS.window is None:
        seen_by_all = tl.minimum(end, earliest + 1) if HEADS.causal else end
        middle = tl.maximum(seen_by_all, first) // KEYS * KEYS
        state = walk(
            state, queries, k_ptr, v_ptr, k, v, mask, bias, slopes, rows, positions, scale,
            first, middle, False, HEADS, TILES,
        )  # fmt: skip
        first = middle
    top, total, acc = walk(
        state, queries, k_ptr, v_ptr, k, v, mask, bias, slopes, rows, positions, scale,
        first, end, True, HEADS, TILES,
    )  # fmt: skip

    live = numbers < count
    if partials_ptr is None:
        store_result(out, rows, live, acc, total, HEADS)
    else:
        query = (batch * HEADS.kv_heads * HEADS.group + rows.head) * T + rows.token
        partial = partials_ptr + (query * splits + split) * (WIDTH + 2)
        tl.store(partial + dims, acc, live)
        tl.store(partial + WIDTH, top[:, None], live)
        tl.store(partial + WIDTH + 1, total[:, None], live)


@triton.jit(do_not_specialize=["T", "splits"])
def merge_kernel(
    out: tl.tuple, partials_ptr: tl.tensor, T: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, MOST_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """A program joins the partials of one query."""
    WIDTH: tl.constexpr = HEADS.width
    H: tl.constexpr = HEADS.kv_heads * HEADS.group
    query = tl.program_id(0).to(tl.int64)
    split = tl.arange(0, MOST_SPLITS)[:, None]
    partial, exists = partials_ptr + (query * splits + split) * (WIDTH + 2), split < splits
    tops = tl.load(partial + WIDTH, exists, LOWEST)
    gains = tl.exp(tops - tl.max(tops))
    acc = tl.sum(tl.load(partial + tl.arange(0, WIDTH)[None, :], exists, 0) * gains, 0)
    total = tl.sum(tl.load(partial + WIDTH + 1, exists, 0) * gains, 0)
    rows = Rows(query // T // H, query // T % H, query % T)
    store_result(out, rows, True, acc[None, :], total, HEADS)
