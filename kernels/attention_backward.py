"""The gradients of attention, with its scores computed again. With g = out_grad @ v.T:

    score_grad = weights * (g - sum(weights * g))
    q_grad = score_grad @ k      k_grad = score_grad.T @ q      v_grad = weights.T @ out_grad

Rows are numbered as in attention.py. A program of `query_grads_kernel` owns some, and leaves three
statistics of each. One of `key_grads_kernel` then owns some keys, and walks the rows that see them.
So no two programs add to one gradient, and a call always gives the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .attention import (
    HIDDEN,
    LOWEST,
    Place,
    Rows,
    Strided,
    Work,
    hide_and_add,
    load_keys,
    row_pointers,
    tanh,
)
from .portable import await_inputs, bound, dot, round_to


class Operands(NamedTuple):
    """It holds no Strided: Triton 3.6 loses a stride of 1 in an argument's inner tuple."""

    statistics: Tensor  # [B, heads, T, 3]: the top score, 1 over the total, and sum(weights * g)
    query_starts: Tensor | None  # of a flat batch's sequences, like the next
    key_starts: Tensor | None
    slopes: Tensor | None
    sinks: Tensor | None
    scale: float


@triton.jit
def locate(
    given: tl.tuple, T: tl.tensor, S: tl.tensor, tiles: tl.tensor, HEADS: tl.constexpr
) -> tl.tuple:
    """A program's place, its tile's number, and its sequence's first key."""
    tile = tl.program_id(0) % tiles
    kv_head = (tl.program_id(0) // tiles % HEADS.kv_heads).to(tl.int64)
    batch = tl.program_id(0) // tiles // HEADS.kv_heads
    zero = T * 0
    first_token, first_key = zero, zero
    if given.query_starts is not None:
        first_token = tl.load(given.query_starts + batch)
        first_key = tl.load(given.key_starts + batch)
        T = tl.load(given.query_starts + batch + 1) - first_token
        S = tl.load(given.key_starts + batch + 1) - first_key
        batch = zero
    place = Place(batch.to(tl.int64), kv_head, zero, first_token, T, S, zero, zero, zero)
    return place, tile, first_key.to(tl.int64)


@triton.jit
def from_token(x: tl.tuple, first: tl.tensor) -> tl.tuple:
    return Strided(x.ptr + first * x.t, x.b, x.h, x.t, x.d)


@triton.jit
def from_key(bias: tl.tuple, first: tl.tensor) -> tl.tuple:
    return Strided(bias.ptr + first * bias.d, bias.b, bias.h, bias.t, bias.d)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """A hidden key or query meets only zeros, but 0 times NaN is NaN."""
    return tl.where(x.to(tl.float32) * 0 == 0, x, tl.zeros_like(x))


@triton.jit
def load_rows(
    q: tl.tuple, grad: tl.tuple, given: tl.tuple, place: tl.tuple, first_row: tl.tensor,
    T: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Their Work, their results' gradients, which are live, and where their statistics are."""
    WIDTH: tl.constexpr = HEADS.width
    count = place.tokens * HEADS.group
    numbers = first_row + tl.arange(0, ROWS)[:, None]
    row = tl.minimum(numbers, count - 1)
    head, token = place.kv_head * HEADS.group + row % HEADS.group, row // HEADS.group
    rows = Rows(place.batch, head, (place.first_token + token).to(tl.int64))
    dims = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    queries = tl.load(row_pointers(q, rows) + dims * q.d, dims < HEADS.head_dim, 0)
    grads = tl.load(row_pointers(grad, rows) + dims * grad.d, dims < HEADS.head_dim, 0)
    slopes = tl.load(given.slopes + head) if HEADS.alibi else given.scale
    work = Work(queries, place.length - place.tokens + token, given.scale, slopes, rows, place)
    query = (place.batch * HEADS.kv_heads * HEADS.group + head) * T + rows.token
    return work, grads, numbers < count, given.statistics + 3 * query


@triton.jit
def score(
    work: tl.tuple, keys: tl.tensor, mask: tl.tuple, bias: tl.tuple, start: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The [ROWS, KEYS] scores, and their derivatives by q @ k.T."""
    scores = dot(work.queries, tl.trans(keys)) * work.scale
    slopes = work.scale
    if HEADS.softcap is not None:
        capped = tanh(scores * (1 / HEADS.softcap))
        scores, slopes = capped * HEADS.softcap, (1 - capped * capped) * work.scale
    if HEADS.alibi:
        distances = start + tl.arange(0, keys.shape[0])[None, :] - work.positions
        scores += work.slopes * distances.to(tl.float32)
    return hide_and_add(scores, work, mask, bias, start, work.place.length, HEADS), slopes


@triton.jit
def score_gradients(
    scores: tl.tensor, slopes: tl.tensor, weights: tl.tensor, g: tl.tensor, mean: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    is_constant = weights == 0
    # Where a float mask swamps the scores, it still lets their gradient through.
    if HEADS.masked_rows_attend_uniformly and HEADS.mask_floor is None:
        is_constant = is_constant | (scores == LOWEST)
    return tl.where(is_constant, 0, weights * (g - mean) * slopes)


@triton.jit(do_not_specialize=["T", "S", "tiles"])
def query_grads_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out_grad: tl.tuple, given: tl.tuple, mask: tl.tuple,
    bias: tl.tuple, out: tl.tuple, T: tl.tensor, S: tl.tensor, tiles: tl.tensor,
    HEADS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = TILES.rows
    KEYS: tl.constexpr = TILES.keys
    WIDTH: tl.constexpr = HEADS.width
    await_inputs()
    place, tile, first_key = locate(given, T, S, tiles, HEADS)
    # The last rows start first, since under a causal mask they have the most keys.
    first_row = (tiles - 1 - tile) * ROWS
    if first_row < place.tokens * HEADS.group:
        own_k = from_token(k, first_key)
        own_v = from_token(v, first_key)
        own_bias = None if bias is None else from_key(bias, first_key)
        work, grads, live, statistics = load_rows(
            q, out_grad, given, place, first_row, T, HEADS, ROWS
        )
        length, past = place.length, place.length - place.tokens
        first, end = length * 0, length
        if HEADS.causal:
            end = tl.maximum(tl.minimum(end, past + (first_row + ROWS - 1) // HEADS.group + 1), 0)
        if HEADS.window is not None:
            first = tl.maximum(past + first_row // HEADS.group + 1, HEADS.window) - HEADS.window

        total = tl.zeros((ROWS, 1), tl.float32)
        top, weighted = total + LOWEST, total
        if given.sinks is not None:
            top = tl.maximum(tl.load(given.sinks + work.rows.head).to(tl.float32), top)
            total += 1
        for step in tl.range(bound(first // KEYS), bound(tl.cdiv(end, KEYS))):
            start = step * KEYS
            at = start + tl.arange(0, KEYS)
            keys = load_keys(own_k, work, start, at, length, "edge", HEADS)
            scores, _ = score(work, keys, mask, own_bias, start, HEADS)
            g = dot(grads, tl.trans(load_keys(own_v, work, start, at, length, "edge", HEADS)))
            new_top = tl.maximum(top, tl.max(scores, 1)[:, None])
            weights, keep = tl.exp(scores - new_top), tl.exp(top - new_top)
            top, total = new_top, total * keep + tl.sum(weights, 1)[:, None]
            weighted = weighted * keep + tl.sum(tl.where(weights == 0, 0, weights * g), 1)[:, None]
        inverse = 1 / tl.where(total == 0, 1, total)
        mean = weighted * inverse
        tl.store(statistics, top, live)
        tl.store(statistics + 1, inverse, live)
        tl.store(statistics + 2, mean, live)

        acc = tl.zeros((ROWS, WIDTH), tl.float32)
        for step in tl.range(bound(first // KEYS), bound(tl.cdiv(end, KEYS))):
            start = step * KEYS
            at = start + tl.arange(0, KEYS)
            keys = load_keys(own_k, work, start, at, length, "edge", HEADS)
            scores, slopes = score(work, keys, mask, own_bias, start, HEADS)
            g = dot(grads, tl.trans(load_keys(own_v, work, start, at, length, "edge", HEADS)))
            grad = score_gradients(scores, slopes, tl.exp(scores - top) * inverse, g, mean, HEADS)
            if mask is not None or HEADS.window is not None:
                keys = finite(keys)
            acc = dot(round_to(grad, keys.dtype), keys, acc)
        dims = tl.arange(0, WIDTH)[None, :]
        pointers = row_pointers(out, work.rows) + dims * out.d
        tl.store(pointers, round_to(acc, out.ptr.dtype.element_ty), live & (dims < HEADS.head_dim))


@triton.jit
def store_keys(
    out: tl.tuple, place: tl.tuple, at: tl.tensor, values: tl.tensor, HEADS: tl.constexpr
) -> None:
    dims = tl.arange(0, values.shape[1])[None, :]
    rows = Rows(place.batch, place.kv_head, at[:, None].to(tl.int64))
    live = (at < place.length)[:, None] & (dims < HEADS.head_dim)
    tl.store(
        row_pointers(out, rows) + dims * out.d, round_to(values, out.ptr.dtype.element_ty), live
    )


@triton.jit(do_not_specialize=["T", "S", "tiles"])
def key_grads_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out_grad: tl.tuple, given: tl.tuple, mask: tl.tuple,
    bias: tl.tuple, k_out: tl.tuple, v_out: tl.tuple, T: tl.tensor, S: tl.tensor, tiles: tl.tensor,
    HEADS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = TILES.rows
    KEYS: tl.constexpr = TILES.keys
    WIDTH: tl.constexpr = HEADS.width
    await_inputs()
    place, tile, first_key = locate(given, T, S, tiles, HEADS)
    start = tile * KEYS
    if start < place.length:
        own_bias = None if bias is None else from_key(bias, first_key)
        at = start + tl.arange(0, KEYS)
        of_head = Work(start, start, start, start, Rows(place.batch, start, start), place)
        keys = load_keys(from_token(k, first_key), of_head, start, at, place.length, "edge", HEADS)
        values = load_keys(
            from_token(v, first_key), of_head, start, at, place.length, "edge", HEADS
        )
        past = place.length - place.tokens
        first, end = past * 0, place.tokens
        if HEADS.causal:
            first = tl.maximum(start - past, 0)
        if HEADS.window is not None:
            reach = tl.minimum(place.length + place.tokens, HEADS.window)  # or the sum may overflow
            end = tl.maximum(tl.minimum(end, start + KEYS - 1 + reach - past), 0)

        k_acc = tl.zeros((KEYS, WIDTH), tl.float32)
        v_acc = tl.zeros((KEYS, WIDTH), tl.float32)
        for step in tl.range(
            bound(first * HEADS.group // ROWS), bound(tl.cdiv(end * HEADS.group, ROWS))
        ):
            work, grads, live, statistics = load_rows(
                q, out_grad, given, place, step * ROWS, T, HEADS, ROWS
            )
            scores, slopes = score(work, keys, mask, own_bias, start, HEADS)
            scores = tl.where(live, scores, HIDDEN)
            weights = tl.exp(scores - tl.load(statistics)) * tl.load(statistics + 1)
            g = dot(grads, tl.trans(values))
            grad = score_gradients(scores, slopes, weights, g, tl.load(statistics + 2), HEADS)
            queries = work.queries if mask is None else finite(work.queries)
            k_acc = dot(tl.trans(round_to(grad, queries.dtype)), queries, k_acc)
            v_acc = dot(tl.trans(round_to(weights, grads.dtype)), grads, v_acc)
        store_keys(from_token(k_out, first_key), place, at, k_acc, HEADS)
        store_keys(from_token(v_out, first_key), place, at, v_acc, HEADS)
