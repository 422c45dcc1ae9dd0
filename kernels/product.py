"""out = epilogue(x @ decode(W).T), for up to three segments, in one launch.

x is [M, K] and contiguous. A program owns TOKENS tokens and ROWS rows of one segment. It walks K
in chunks, each with a single scale a row: weights go unscaled from the decoder to the tensor
cores, and the chunk's float32 result then meets its scale.

tests/test_compile.py holds the compiled loop to its budget of instructions.
"""

import triton
import triton.language as tl

from .decode import decode, load_absmax, load_scales, step_scales
from .epilogue import finish
from .portable import dot
from .segments import locate, pick, weight_rows


@triton.jit(do_not_specialize=["M", "T"])
def few_kernel(
    x_ptr: tl.tensor, weights: tl.tuple, epilogue: tl.tuple, M: tl.tensor, T: tl.tensor,
    FORMAT: tl.constexpr, LAYOUT: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """1 to 32 tokens. The dot is batched over chunks, which splits K among the program's warps."""
    K: tl.constexpr = FORMAT.K
    CHUNK: tl.constexpr = FORMAT.chunk
    CHUNKS: tl.constexpr = TILES.chunks
    EVEN: tl.constexpr = K % (CHUNK * CHUNKS) == 0  # then the masks fold away
    ROWS: tl.constexpr = TILES.rows
    TOKENS: tl.constexpr = TILES.tokens
    segment, tokens, slots = locate(M, LAYOUT, TOKENS, ROWS)
    rows = weight_rows(segment, slots, LAYOUT)
    offs_c = tl.arange(0, CHUNKS)
    offs_byte = tl.arange(0, CHUNKS * CHUNK // 2)
    offs_k = offs_c[:, None, None] * CHUNK + tl.arange(0, CHUNK)[None, :, None]
    w_ptrs = pick(weights.packed, segment) + rows[:, None].to(tl.int64) * (K // 2) + offs_byte
    x_ptrs = x_ptr + tokens[None, None, :].to(tl.int64) * K + offs_k
    chunks = rows[None, :] * (K // CHUNK) + offs_c[:, None]  # counted over the flat weight

    ahead = load_absmax(weights, segment, chunks, offs_c[:, None] < K // CHUNK, FORMAT)
    acc = tl.zeros((CHUNKS, ROWS, TOKENS), tl.float32)
    for start in tl.range(0, K // CHUNK, CHUNKS, num_stages=TILES.stages):
        left = CHUNKS if EVEN else K // CHUNK - start
        live = (offs_c < left)[:, None]
        # Loaded as rows, then cut into chunks: a 3-D load has bank conflicts on Triton 3.6.
        in_row = offs_byte[None, :] < left * (CHUNK // 2)
        packed = tl.load(w_ptrs + start * (CHUNK // 2), mask=in_row, other=0)
        packed = tl.permute(tl.reshape(packed, (ROWS, CHUNKS, CHUNK // 2)), (1, 0, 2))
        at = chunks + start
        more = start + CHUNKS < K // CHUNK if EVEN else (offs_c + CHUNKS < left)[:, None]
        scales, ahead = step_scales(ahead, weights, segment, at, live, at + CHUNKS, more, FORMAT)
        x = tl.load(x_ptrs + start * CHUNK, mask=live[:, :, None] & (tokens < M), other=0)
        w = tl.reshape(decode(packed, weights, x.dtype, FORMAT), (CHUNKS, ROWS, CHUNK))
        acc = tl.fma(dot(w, x), scales[:, :, None], acc)

    y = tl.trans(tl.sum(acc, 0)) * (1 / FORMAT.gain)
    finish(y, epilogue, segment, tokens, slots, M, T, LAYOUT)


@triton.jit(do_not_specialize=["M", "T"])
def many_kernel(
    x_ptr: tl.tensor, weights: tl.tuple, epilogue: tl.tuple, M: tl.tensor, T: tl.tensor,
    FORMAT: tl.constexpr, LAYOUT: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Any number of tokens. Warps split the rows, so each weight is decoded by one thread."""
    K: tl.constexpr = FORMAT.K
    CHUNK: tl.constexpr = FORMAT.chunk
    ROWS: tl.constexpr = TILES.rows
    TOKENS: tl.constexpr = TILES.tokens
    segment, tokens, slots = locate(M, LAYOUT, TOKENS, ROWS)
    rows = weight_rows(segment, slots, LAYOUT)
    w_ptrs = pick(weights.packed, segment) + rows[:, None].to(tl.int64) * (K // 2)
    w_ptrs += tl.arange(0, CHUNK // 2)[None, :]
    # Tokens past the end reread the last one, so that the loop needs no mask.
    x_ptrs = x_ptr + tl.minimum(tokens, M - 1)[None, :].to(tl.int64) * K
    x_ptrs += tl.arange(0, CHUNK)[:, None]
    chunks = rows * (K // CHUNK)

    ahead = load_absmax(weights, segment, chunks, True, FORMAT)
    acc = tl.zeros((ROWS, TOKENS), tl.float32)
    for chunk in tl.range(0, K // CHUNK, num_stages=TILES.stages):
        packed = tl.load(w_ptrs + chunk * (CHUNK // 2))
        at, more = chunks + chunk, chunk + 1 < K // CHUNK
        scales, ahead = step_scales(ahead, weights, segment, at, True, at + 1, more, FORMAT)
        x = tl.load(x_ptrs + chunk * CHUNK)
        w = tl.reshape(decode(packed, weights, x.dtype, FORMAT), (ROWS, CHUNK))
        acc = tl.fma(dot(w, x), scales[:, None], acc)

    finish(tl.trans(acc) * (1 / FORMAT.gain), epilogue, segment, tokens, slots, M, T, LAYOUT)


@triton.jit(do_not_specialize=["M", "T"])
def ragged_kernel(
    x_ptr: tl.tensor, weights: tl.tuple, epilogue: tl.tuple, M: tl.tensor, T: tl.tensor,
    FORMAT: tl.constexpr, LAYOUT: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """K is no multiple of 32, so a row or a block may start anywhere. All in float32; not tuned."""
    K: tl.constexpr = FORMAT.K
    ROWS: tl.constexpr = TILES.rows
    TOKENS: tl.constexpr = TILES.tokens
    STEP: tl.constexpr = 16
    segment, tokens, slots = locate(M, LAYOUT, TOKENS, ROWS)
    row_starts = weight_rows(segment, slots, LAYOUT).to(tl.int64) * K
    x_ptrs = x_ptr + tl.minimum(tokens, M - 1)[None, :].to(tl.int64) * K

    acc = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in tl.range(0, K, STEP, num_stages=TILES.stages):
        offs_k = start + tl.arange(0, STEP)
        at, live = row_starts[:, None] + offs_k[None, :], (offs_k < K)[None, :]
        packed = tl.load(pick(weights.packed, segment) + at // 2, mask=live, other=0)
        codes = tl.where(at % 2 == 0, packed >> 4, packed & 15).to(tl.int32)
        scales = load_scales(weights, segment, at // FORMAT.chunk, live, FORMAT)
        x = tl.load(x_ptrs + offs_k[:, None], mask=(offs_k < K)[:, None], other=0)
        acc += dot(tl.load(weights.levels + codes) * scales, x)

    finish(tl.trans(acc), epilogue, segment, tokens, slots, M, T, LAYOUT)
