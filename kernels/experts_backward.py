"""The two grouped products that only the backward pass of experts has. Neither is tuned.

As in routing.py, M counts pairs of a token and an expert, which `groups` lists expert by expert.
"""

import triton
import triton.language as tl

from .decode import load_scales
from .epilogue import finish
from .portable import await_inputs, bound, dot, round_to
from .routing import assign, sources

RANKS = tl.constexpr(16)  # that a program of `factor_kernel` owns


@triton.jit(do_not_specialize=["M"])
def transposed_kernel(
    grad_ptr: tl.tensor, weights: tl.tuple, epilogue: tl.tuple, M: tl.tensor, FORMAT: tl.constexpr,
    LAYOUT: tl.constexpr, TILES: tl.constexpr, groups: tl.tuple, GROUPING: tl.constexpr,
) -> None:  # fmt: skip
    """grad @ decode(W), with each pair's own expert. A program owns a tile of pairs and of columns.

    The sum runs over rows, which each have their own scale. So the weights are scaled before the
    dot, and rounded to the gradient's dtype, as a dequantized copy would be.
    """
    K: tl.constexpr = FORMAT.K
    N: tl.constexpr = GROUPING.rows
    TOKENS: tl.constexpr = TILES.tokens
    COLUMNS: tl.constexpr = TILES.rows
    STEP: tl.constexpr = 16
    place, first_row, is_spare = assign(M, groups, LAYOUT, TILES, GROUPING)
    if is_spare:
        return
    segment, tokens, offs_k, _ = place
    grad_ptrs = grad_ptr + sources(tl.minimum(tokens, M - 1), GROUPING)[:, None] * N

    acc = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for start in tl.range(0, N, STEP, num_stages=TILES.stages):
        offs_n = start + tl.arange(0, STEP)
        at = (first_row + offs_n).to(tl.int64)[:, None] * K + offs_k[None, :]
        live = (offs_n < N)[:, None] & (offs_k < K)[None, :]
        packed = tl.load(weights.packed[0] + at // 2, mask=live, other=0)
        codes = tl.where(at % 2 == 0, packed >> 4, packed & 15).to(tl.int32)
        scales = load_scales(weights, segment, at // FORMAT.chunk, live, FORMAT)
        grad = tl.load(grad_ptrs + offs_n[None, :], mask=(offs_n < N)[None, :], other=0)
        acc += dot(grad, round_to(tl.load(weights.levels + codes) * scales, grad.dtype))

    finish(acc, epilogue, segment, tokens, offs_k, M, M, LAYOUT)


@triton.jit
def factor_kernel(
    narrow_ptr: tl.tensor, wide_ptr: tl.tensor, out_ptr: tl.tensor, RANK: tl.constexpr,
    STRIDE_E: tl.constexpr, STRIDE_R: tl.constexpr, STRIDE_N: tl.constexpr, TILES: tl.constexpr,
    groups: tl.tuple, GROUPING: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of a LoRA's factor: out[e] = narrow.T @ wide, over the pairs of expert e.

    `narrow` is [pairs, RANK] in out's dtype, and `wide` has rows of N. A program owns a tile of
    one expert's [RANK, N], and adds its pairs in their order. With none, it stores zeros.
    """
    N: tl.constexpr = GROUPING.rows
    STEP: tl.constexpr = TILES.tokens
    COLUMNS: tl.constexpr = TILES.rows
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    # Neighbours in the grid are neighbouring experts, whose values of `up` share cache lines.
    expert = tl.program_id(0) % GROUPING.experts
    tile = tl.program_id(0) // GROUPING.experts
    offs_n = tile % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    offs_r = tile // ACROSS * RANKS + tl.arange(0, RANKS)
    offs_e = tl.arange(0, GROUPING.padded)
    await_inputs()
    first = tl.sum(tl.load(groups.counts + offs_e, mask=offs_e < expert, other=0))
    count = tl.load(groups.counts + expert)

    acc = tl.zeros((RANKS, COLUMNS), tl.float32)
    for start in tl.range(0, bound(count), STEP, num_stages=TILES.stages):
        places = start + tl.arange(0, STEP)
        live = places < count
        pairs = tl.load(groups.order + first + places, mask=live, other=0)
        narrow_ptrs = narrow_ptr + pairs.to(tl.int64)[None, :] * RANK + offs_r[:, None]
        narrow = tl.load(narrow_ptrs, mask=live[None, :] & (offs_r < RANK)[:, None], other=0)
        wide_ptrs = wide_ptr + sources(pairs, GROUPING)[:, None] * N + offs_n[None, :]
        wide = tl.load(wide_ptrs, mask=live[:, None] & (offs_n < N)[None, :], other=0)
        acc += dot(narrow, round_to(wide.to(tl.float32), narrow.dtype))

    out_ptrs = out_ptr + expert.to(tl.int64) * STRIDE_E
    out_ptrs += offs_r.to(tl.int64)[:, None] * STRIDE_R + offs_n.to(tl.int64)[None, :] * STRIDE_N
    exists = (offs_r < RANK)[:, None] & (offs_n < N)[None, :]
    tl.store(out_ptrs, round_to(acc, out_ptr.dtype.element_ty), mask=exists)
