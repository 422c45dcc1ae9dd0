"""out = softmax(cap(scale * q @ k.T) + alibi + bias + mask) @ v, by online softmax.

A kv head's queries are its rows, numbered token * group + head, so that a key is read once for its
whole group. A program owns ROWS of them. In prefill it walks all their keys. In decode there are
too few rows to fill a GPU, so programs share the keys, and `merge_kernel` joins their partials.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .portable import await_inputs, bound, clear, dot, round_to

HIDDEN = tl.constexpr(float("-inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)  # where a maximum starts, so that it is finite


class Strided(NamedTuple):
    """A 4-D tensor: [batch, head, token, dim], or for a mask or a bias [..., key].

    The first three strides of those two grow with the keys, and are opaque.
    """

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
    alibi: bool
    window: int | None
    softcap: float | None
    mask_floor: float | None  # at which a float mask hides
    masked_rows_attend_uniformly: bool
    page: int | None  # the tokens of one, if keys and values lie in pages


class Place(NamedTuple):
    """Where a program's queries and their keys are: a scalar each."""

    batch: tl.tensor
    kv_head: tl.tensor
    first_row: tl.tensor  # among the sequence's
    first_token: tl.tensor  # of the sequence, in q
    tokens: tl.tensor
    length: tl.tensor
    split: tl.tensor
    table: tl.tensor  # with pages only: a pointer to the sequence's, and how many there are in all
    pages: tl.tensor


class Rows(NamedTuple):
    """A program's queries: [ROWS, 1] each. Rows past the end repeat the last one."""

    batch: tl.tensor
    head: tl.tensor
    token: tl.tensor


class Work(NamedTuple):
    """What stays the same while a program walks its keys."""

    queries: tl.tensor  # [ROWS, WIDTH]
    positions: tl.tensor  # [ROWS, 1], like the next two
    scale: tl.tensor
    slopes: tl.tensor
    rows: Rows
    place: Place


@triton.jit
def row_pointers(x: tl.tuple, rows: tl.tuple) -> tl.tensor:
    return x.ptr + rows.batch * x.b + rows.head * x.h + rows.token * x.t


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The hyperbolic tangent.

    Near 0 the quotient cancels, and a large cap would magnify that, so a series takes over.
    """
    e, square = tl.exp(-2 * tl.abs(x)), x * x
    far = (1 - e) / (1 + e)
    series = ((square * (-17 / 315) + 2 / 15) * square - 1 / 3) * square
    return tl.where(tl.abs(x) < 0.25, x + x * series, tl.where(x < 0, -far, far))


@triton.jit
def load_offsets(
    x: tl.tuple, rows: tl.tuple, start: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    offs = tl.arange(0, KEYS)[None, :]
    x = Strided(x.ptr, clear(x.b), clear(x.h), clear(x.t), x.d)
    # Added in this order, a thread needs one address a row, and not one a key.
    pointers = row_pointers(x, rows) + start.to(tl.int64) * x.d + offs.to(tl.int64) * x.d
    return tl.load(pointers, offs < end - start, 0).to(tl.float32)


@triton.jit
def hide_and_add(
    scores: tl.tensor, work: tl.tuple, mask: tl.tuple, bias: tl.tuple, start: tl.tensor,
    end: tl.tensor, HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Applies the masks and the bias to the [ROWS, KEYS] scores of the keys from `start` on."""
    KEYS: tl.constexpr = scores.shape[1]
    keys = start + tl.arange(0, KEYS)[None, :]
    visible = keys < (tl.minimum(work.positions + 1, end) if HEADS.causal else end)
    if HEADS.window is not None:
        visible = visible & (work.positions - keys < HEADS.window)
    if bias is not None:
        added = load_offsets(bias, work.rows, start, end, KEYS)
        scores = tl.where(added == HIDDEN, HIDDEN, scores + added)
    if mask is not None:
        shown = load_offsets(mask, work.rows, start, end, KEYS)
        # LOWEST weighs nothing beside any real score, and with none it weighs all keys alike.
        MASKED: tl.constexpr = LOWEST if HEADS.masked_rows_attend_uniformly else HIDDEN
        if HEADS.mask_floor is None:
            scores = tl.where(shown == 0, MASKED, scores)
        else:
            scores = tl.where(shown <= HEADS.mask_floor, MASKED, scores + shown)
    return tl.where(visible, scores, HIDDEN)


@triton.jit
def load_keys(
    x: tl.tuple, work: tl.tuple, start: tl.tensor, keys: tl.tensor, end: tl.tensor,
    MODE: tl.constexpr, HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a [KEYS, WIDTH] tile of the keys or the values, from `start` on."""
    WIDTH: tl.constexpr = HEADS.width
    dims = tl.arange(0, WIDTH)[None, :]
    live = dims < HEADS.head_dim
    if MODE != "inner":
        live = live & (keys < end)[:, None]
    head_ptr = x.ptr + work.place.kv_head * x.h
    if HEADS.page is None:
        offsets = keys[:, None].to(tl.int64) * x.t + dims.to(tl.int64) * x.d
        pointers = head_ptr + work.rows.batch * x.b + offsets
    else:  # a step's keys lie in one page. Added last, the offsets are the same in every step.
        page = tl.load(work.place.table + start // HEADS.page)
        page = tl.minimum(tl.maximum(page, 0), work.place.pages - 1).to(tl.int64)
        first_ptr = head_ptr + page * x.b + start % HEADS.page * x.t
        pointers = first_ptr + (tl.arange(0, keys.shape[0])[:, None] * x.t + dims * x.d)
        if HEADS.head_dim % 8 == 0:  # or the compiler loads the values one by one, and spills
            pointers = tl.max_contiguous(tl.multiple_of(pointers, (1, 16)), (1, 8))
    return tl.load(pointers, live, 0)


@triton.jit
def walk(
    state: tl.tuple, work: tl.tuple, k: tl.tuple, v: tl.tuple, mask: tl.tuple, bias: tl.tuple,
    first: tl.tensor, end: tl.tensor, MODE: tl.constexpr, HEADS: tl.constexpr, TILES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Takes keys [first, end) into the softmax.

    MODE is "inner" where every row sees all of every tile, or else "edge" or "careful".
    """
    KEYS: tl.constexpr = 16 if MODE == "careful" else TILES.keys
    STAGES: tl.constexpr = 1 if MODE == "careful" else TILES.stages
    top, total, acc = state
    for step in tl.range(bound(first // KEYS), bound(tl.cdiv(end, KEYS)), num_stages=STAGES):
        start = step * KEYS
        keys = start + tl.arange(0, KEYS)
        tile = load_keys(k, work, start, keys, end, MODE, HEADS)
        scores = dot(work.queries, tl.trans(tile)) * work.scale
        if HEADS.softcap is not None:
            scores = tanh(scores * (1 / HEADS.softcap)) * HEADS.softcap
        if HEADS.alibi:
            scores += work.slopes * (keys[None, :] - work.positions).to(tl.float32)
        values = load_keys(v, work, start, keys, end, MODE, HEADS)
        if MODE == "careful":  # a NaN or an infinity moves from the value to its key's score
            zeros = values.to(tl.float32) * 0
            scores += tl.sum(zeros, 1)[None, :]
            values = tl.where(zeros == 0, values, tl.zeros_like(values))
        if MODE != "inner":
            scores = hide_and_add(scores, work, mask, bias, start, end, HEADS)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, keep = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * keep + tl.sum(weights, 1)
        acc = dot(round_to(weights, values.dtype), values, acc * keep[:, None])
    return top, total, acc


@triton.jit
def softmax(
    work: tl.tuple, k: tl.tuple, v: tl.tuple, mask: tl.tuple, bias: tl.tuple, first: tl.tensor,
    seen_by_all: tl.tensor, end: tl.tensor, HEADS: tl.constexpr, TILES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each row's top score, its total weight and its weighted values, over keys [first, end)."""
    ROWS: tl.constexpr = TILES.rows
    zeros = tl.zeros((ROWS,), tl.float32)
    empty = zeros + LOWEST, zeros, tl.zeros(work.queries.shape, tl.float32)
    state, middle = empty, first
    if mask is None and bias is None and HEADS.window is None:
        middle = tl.maximum(seen_by_all, first) // TILES.keys * TILES.keys
        state = walk(state, work, k, v, mask, bias, first, middle, "inner", HEADS, TILES)
    top, total, acc = walk(state, work, k, v, mask, bias, middle, end, "edge", HEADS, TILES)
    # A hidden value has a weight of 0, but 0 times NaN is NaN. That is rare, so start again.
    if tl.max(tl.where(acc * 0 == 0, 0, 1)) > 0:
        top, total, acc = walk(empty, work, k, v, mask, bias, first, end, "careful", HEADS, TILES)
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


@triton.jit
def attend_rows(
    place: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, mask: tl.tuple,
    bias: tl.tuple, slopes_ptr: tl.tensor, sinks_ptr: tl.tensor, partials_ptr: tl.tensor,
    scale: tl.tensor, length_ptr: tl.tensor, T: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """A program's whole work, once it knows its place. q has T tokens.

    partials is [B, heads, T, splits, WIDTH + 2]: the weighted values, the top score, and the total.
    """
    ROWS: tl.constexpr = TILES.rows
    KEYS: tl.constexpr = TILES.keys
    WIDTH: tl.constexpr = HEADS.width
    batch, first_row, length, split = place.batch, place.first_row, place.length, place.split
    count, past = place.tokens * HEADS.group, length - place.tokens
    numbers = first_row + tl.arange(0, ROWS)[:, None]
    row = tl.minimum(numbers, count - 1)
    head, token = place.kv_head * HEADS.group + row % HEADS.group, row // HEADS.group
    rows = Rows(batch, head, (place.first_token + token).to(tl.int64))
    positions, earliest = past + token, past + first_row // HEADS.group

    first, end = length * 0, length
    if HEADS.causal:
        end = tl.minimum(end, past + (first_row + ROWS - 1) // HEADS.group + 1)
    if HEADS.window is not None:
        first = (tl.maximum(earliest + 1, HEADS.window) - HEADS.window) // KEYS * KEYS
    span = tl.cdiv(tl.maximum(end - first, 0), splits * KEYS) * KEYS
    first += split * span
    end = tl.minimum(end, first + span)

    dims = tl.arange(0, WIDTH)[None, :]
    queries = tl.load(row_pointers(q, rows) + dims.to(tl.int64) * q.d, dims < HEADS.head_dim, 0)
    # An infinity becomes NaN, or scores of minus infinity would pass for hidden keys.
    scale += tl.sum(queries.to(tl.float32) * 0, 1)[:, None]
    slopes = tl.load(slopes_ptr + rows.head) if HEADS.alibi else scale
    work = Work(queries, positions, scale, slopes, rows, place)
    seen_by_all = tl.minimum(end, earliest + 1) if HEADS.causal else end
    top, total, acc = softmax(work, k, v, mask, bias, first, seen_by_all, end, HEADS, TILES)
    if sinks_ptr is not None:  # the first split has them
        sinks = tl.reshape(tl.load(sinks_ptr + rows.head).to(tl.float32), (ROWS,))
        sinks = tl.where(split == 0, sinks, HIDDEN)
        new_top = tl.maximum(top, sinks)
        keep = tl.exp(top - new_top)
        top, total, acc = new_top, total * keep + tl.exp(sinks - new_top), acc * keep[:, None]
    if length_ptr is not None:  # the host never saw it, so a wrong one gives NaN
        acc = tl.where(tl.load(length_ptr) == length, acc, float("nan"))

    live = numbers < count
    if partials_ptr is None:
        store_result(out, rows, live, acc, total, HEADS)
    else:
        query = (batch * HEADS.kv_heads * HEADS.group + rows.head) * T + rows.token
        partial = partials_ptr + (query * splits + split) * (WIDTH + 2)
        tl.store(partial + dims, acc, live)
        tl.store(partial + WIDTH, top[:, None], live)
        tl.store(partial + WIDTH + 1, total[:, None], live)


@triton.jit(do_not_specialize=["T", "S", "splits"])
def attention_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, mask: tl.tuple, bias: tl.tuple,
    slopes_ptr: tl.tensor, sinks_ptr: tl.tensor, length_ptr: tl.tensor, partials_ptr: tl.tensor,
    scale: tl.tensor, T: tl.tensor, S: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Attention on contiguous keys. There are S keys, or as many as length_ptr holds."""
    ROWS: tl.constexpr = TILES.rows
    split, tile = tl.program_id(0) % splits, tl.program_id(0) // splits
    tiles = tl.cdiv(T * HEADS.group, ROWS)
    batch, kv_head = tile // tiles // HEADS.kv_heads, tile // tiles % HEADS.kv_heads
    # The last rows start first, since under a causal mask they have the most keys.
    first_row = (tiles - 1 - tile % tiles) * ROWS
    length, zero = S, T * 0
    await_inputs()
    if length_ptr is not None:
        length = tl.minimum(tl.maximum(tl.load(length_ptr), 0), S).to(tl.int32)
    place = Place(
        batch.to(tl.int64), kv_head.to(tl.int64), first_row, zero, T, length, split, zero, zero
    )
    attend_rows(
        place, q, k, v, out, mask, bias, slopes_ptr, sinks_ptr, partials_ptr, scale, length_ptr,
        T, splits, HEADS, TILES,
    )  # fmt: skip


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
    await_inputs()
    tops = tl.load(partial + WIDTH, exists, LOWEST)
    gains = tl.exp(tops - tl.max(tops))
    acc = tl.sum(tl.load(partial + tl.arange(0, WIDTH)[None, :], exists, 0) * gains, 0)
    total = tl.sum(tl.load(partial + WIDTH + 1, exists, 0) * gains, 0)
    rows = Rows(query // T // H, query // T % H, query % T)
    store_result(out, rows, True, acc[None, :], total, HEADS)
