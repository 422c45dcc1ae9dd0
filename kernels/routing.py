"""Which tokens go to which experts, worked out on the device so that a graph can replay it.

A pair is a token and one of its experts. `sort_kernel` lists the pairs expert by expert. Each
expert's run is then cut into tiles of TOKENS, and a program of product.py owns one such tile. The
grid has room for the most tiles that any routing gives, and the spare programs end at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .portable import await_inputs, bound, round_to
from .segments import locate

LOWEST = tl.constexpr(-3.4028234663852886e38)


class Groups(NamedTuple):
    order: Tensor  # [pairs], int32
    counts: Tensor  # [experts], int32


class Grouping(NamedTuple):
    """Compile-time constants."""

    experts: int
    padded: int  # to a power of two
    rows: int  # of one expert
    top_k: int  # pairs for each row of x

    @classmethod
    def of(cls, experts: int, rows: int, top_k: int) -> "Grouping":
        return cls(experts, max(2, triton.next_power_of_2(experts)), rows, top_k)


def most_tiles(pairs: int, experts: int, tokens: int) -> int:
    """As in `assign`. Each expert's last tile may be almost empty."""
    return min(pairs, pairs // tokens + experts)


@triton.jit
def assign(
    M: tl.tensor,
    groups: tl.tuple,
    LAYOUT: tl.constexpr,
    TILES: tl.constexpr,
    GROUPING: tl.constexpr,
) -> tl.tuple:
    """What `locate` gives, the first row of the program's expert, and whether it has none.

    With groups, its tokens are pairs, and M where there are too few.
    """
    if GROUPING is None:
        return locate(M, LAYOUT, TILES), 0, False
    else:
        TOKENS: tl.constexpr = TILES.tokens
        most = tl.minimum(M, M // TOKENS + GROUPING.experts)
        segment, _, slots, split = locate(most * TOKENS, LAYOUT, TILES)
        tile, offs_e = tl.program_id(0) % most, tl.arange(0, GROUPING.padded)
        await_inputs()
        counts = tl.load(groups.counts + offs_e, mask=offs_e < GROUPING.experts, other=0)
        tiles = (counts + TOKENS - 1) // TOKENS
        is_before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32))
        places = (tile - tl.sum(tl.where(is_before, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
        live = places < tl.sum(tl.where(offs_e == expert, counts, 0))
        pairs = tl.load(groups.order + tl.sum(tl.where(is_before, counts, 0)) + places, live, 0)
        place = segment, tl.where(live, pairs, M), slots, split
        return place, expert * GROUPING.rows, expert >= GROUPING.experts


@triton.jit
def sources(tokens: tl.tensor, GROUPING: tl.constexpr) -> tl.tensor:
    """The row of x that each of these tokens or pairs reads."""
    if GROUPING is not None:
        tokens = tokens // GROUPING.top_k
    return tokens.to(tl.int64)


@triton.jit
def route_kernel(
    logits_ptr: tl.tensor, scales_ptr: tl.tensor, choices_ptr: tl.tensor, weights_ptr: tl.tensor,
    GROUPING: tl.constexpr, RENORMALIZES: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a token. Its choices are experts even where its logits are NaN."""
    PADDED: tl.constexpr = GROUPING.padded
    TOP_K: tl.constexpr = GROUPING.top_k
    token, offs_e = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    exists = offs_e < GROUPING.experts
    await_inputs()
    logits = tl.load(logits_ptr + token * GROUPING.experts + offs_e, exists, 0).to(tl.float32)
    keys = tl.where(exists, tl.where(logits > LOWEST, logits, LOWEST), float("-inf"))
    shares = tl.where(exists, tl.exp(logits - tl.max(keys)), 0)
    shares /= tl.sum(shares)
    ranks = tl.full((PADDED,), TOP_K, tl.int32)
    for rank in tl.range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), offs_e, PADDED))  # the first of equals
        ranks = tl.where(offs_e == best, rank, ranks)
        keys = tl.where(offs_e == best, float("-inf"), keys)
    if RENORMALIZES:
        shares /= tl.sum(tl.where(ranks < TOP_K, shares, 0))
    if scales_ptr is not None:
        shares *= tl.load(scales_ptr + offs_e, exists, 0).to(tl.float32)
    tl.store(choices_ptr + token * TOP_K + ranks, offs_e, mask=ranks < TOP_K)
    tl.store(weights_ptr + token * TOP_K + ranks, shares, mask=ranks < TOP_K)


@triton.jit(do_not_specialize=["M"])
def sort_kernel(choices_ptr: tl.tensor, groups: tl.tuple, M: tl.tensor, STEP: tl.constexpr) -> None:
    """A program owns an expert. It counts the pairs of those before it, and then lists its own."""
    expert, offs = tl.program_id(0), tl.arange(0, STEP)
    await_inputs()
    earlier = tl.zeros((STEP,), tl.int32)
    for start in tl.range(0, bound(M), STEP, num_stages=1):
        choices = tl.load(choices_ptr + start + offs, mask=start + offs < M, other=-1)
        earlier += ((choices >= 0) & (choices < expert)).to(tl.int32)
    first, count = tl.sum(earlier), 0
    for start in tl.range(0, bound(M), STEP, num_stages=1):
        own = tl.load(choices_ptr + start + offs, mask=start + offs < M, other=-1) == expert
        places = first + count + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(groups.order + places, start + offs, mask=own)
        count += tl.sum(own.to(tl.int32))
    tl.store(groups.counts + expert, count)


@triton.jit
def combine_kernel(
    results_ptr: tl.tensor, weights_ptr: tl.tensor, residual_ptr: tl.tensor, out_ptr: tl.tensor,
    K: tl.constexpr, TOP_K: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a run of one token, and adds its experts' results in the order of choice."""
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    runs: tl.constexpr = (K + STEP - 1) // STEP
    token = (tl.program_id(0) // runs).to(tl.int64)
    offs_k = tl.program_id(0) % runs * STEP + tl.arange(0, STEP)
    await_inputs()
    total = tl.zeros((STEP,), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        result = tl.load(results_ptr + pair * K + offs_k, mask=offs_k < K, other=0)
        total += tl.load(weights_ptr + pair) * result.to(tl.float32)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + token * K + offs_k, mask=offs_k < K, other=0)
        total = round_to(total, dtype).to(tl.float32) + residual.to(tl.float32)
    tl.store(out_ptr + token * K + offs_k, round_to(total, dtype), mask=offs_k < K)
