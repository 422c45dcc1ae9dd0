"""out = epilogue(x @ decode(W).T), for up to three segments, in one launch.

x is [M, K] and contiguous. A program owns TOKENS tokens and ROWS rows of one segment. It walks K
in chunks, each with a single scale a row: weights go unscaled from the decoder to the tensor
cores, and the chunk's float32 result then meets its scale.

With no `epilogue`, the product goes to `products`, for `finish_kernel`. Then several programs may
share K, and each stores its own sum.

With `groups`, W is a stack of experts, and M counts pairs of a token and an expert: see routing.py.

tests/test_compile.py holds the compiled loop to its budget of instructions.
"""

import triton
import triton.language as tl

from .decode import bytes_of, decode, load_absmax, load_scales, step_scales
from .epilogue import finish
from .portable import await_inputs, bound, dot, prefetch
from .prologue import load_normed, statistics
from .routing import assign, sources
from .segments import channels, pick, weight_rows

PREFETCHED_LINES = tl.constexpr(4)  # of each row


@triton.jit
def share(split: tl.tensor, FORMAT: tl.constexpr, TILES: tl.constexpr) -> tl.tuple:
    """A program's first chunk of K, and the end of its chunks. It is a whole number of steps."""
    STEPS: tl.constexpr = (FORMAT.K // FORMAT.chunk + TILES.chunks - 1) // TILES.chunks
    first, end = split * STEPS // TILES.splits, (split + 1) * STEPS // TILES.splits
    return first * TILES.chunks, end * TILES.chunks


@triton.jit
def begin(
    weights: tl.tuple, segment: tl.tensor, rows: tl.tensor, first: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Pointers to the rows. Their first bytes are on their way while the last launch ends."""
    row_ptrs = pick(weights.packed, segment) + rows.to(tl.int64) * (FORMAT.K // 2)
    at = first * (FORMAT.chunk // 2) + tl.arange(0, PREFETCHED_LINES) * 128
    prefetch(row_ptrs[:, None] + tl.minimum(at, FORMAT.K // 2 - 1)[None, :])
    blocks = (rows * (FORMAT.K // FORMAT.chunk) + first) >> FORMAT.block_shift
    prefetch(pick(weights.absmax, segment) + blocks)
    await_inputs()
    return tl.multiple_of(row_ptrs, 16)  # the launcher has checked it, but `pick` hides it


@triton.jit
def end_with(
    y: tl.tensor, epilogue: tl.tuple, products: tl.tuple, stride: tl.tensor, place: tl.tuple,
    first_row: tl.tensor, M: tl.tensor, T: tl.tensor, LAYOUT: tl.constexpr,
) -> None:  # fmt: skip
    """Finishes or stores y, the [TOKENS, ROWS] product, at the place that `assign` gave."""
    segment, tokens, slots, split = place
    if products is None:
        finish(y, epilogue, segment, tokens, slots, M, T, LAYOUT, first_row)
    else:
        _, _, live = channels(segment, slots, LAYOUT)
        at = (split * M + tokens)[:, None].to(tl.int64) * stride
        at += weight_rows(segment, slots, LAYOUT)[None, :]
        tl.store(pick(products, segment) + at, y, mask=(tokens < M)[:, None] & live[None, :])


@triton.jit(do_not_specialize=["M", "T"])
def few_kernel(
    x_ptr: tl.tensor, weights: tl.tuple, epilogue: tl.tuple, products: tl.tuple, stride: tl.tensor,
    M: tl.tensor, T: tl.tensor, FORMAT: tl.constexpr, LAYOUT: tl.constexpr, TILES: tl.constexpr,
    groups: tl.tuple, GROUPING: tl.constexpr,
    norm_weight_ptr: tl.tensor, norm_bias_ptr: tl.tensor, NORM: tl.constexpr,
) -> None:  # fmt: skip
    """A few tokens. The dot is batched over chunks, which splits K among the program's warps.

    With a NORM there is one token, which goes through that first.
    """
    K: tl.constexpr = FORMAT.K
    CHUNK: tl.constexpr = FORMAT.chunk
    CHUNKS: tl.constexpr = TILES.chunks
    EVEN: tl.constexpr = K % (CHUNK * CHUNKS) == 0  # then the masks fold away
    ROWS: tl.constexpr = TILES.rows
    TOKENS: tl.constexpr = TILES.tokens
    place, first_row, is_spare = assign(M, groups, LAYOUT, TILES, GROUPING)
    if GROUPING is not None and is_spare:
        return
    segment, tokens, slots, split = place
    rows = first_row + weight_rows(segment, slots, LAYOUT)
    first, end = share(split, FORMAT, TILES)
    offs_c = tl.arange(0, CHUNKS)
    offs_byte = tl.arange(0, CHUNKS * CHUNK // 2)
    offs_k = offs_c[:, None, None] * CHUNK + tl.arange(0, CHUNK)[None, :, None]
    w_ptrs = begin(weights, segment, rows, first, FORMAT)[:, None] + offs_byte
    x_ptrs = x_ptr + sources(tokens, GROUPING)[None, None, :] * K + offs_k
    chunks = rows[None, :] * (K // CHUNK) + offs_c[:, None]  # counted over the flat weight

    exists = first + offs_c[:, None] < K // CHUNK
    ahead = load_absmax(weights, segment, chunks + first, exists, FORMAT)
    if NORM is not None:
        mean, gain = statistics(x_ptr, NORM)
    acc = tl.zeros((CHUNKS, ROWS, TOKENS), tl.float32)
    for start in tl.range(bound(first), bound(end), CHUNKS, num_stages=TILES.stages):
        left = CHUNKS if EVEN else K // CHUNK - start
        live = (offs_c < left)[:, None]
        # Loaded as rows, then cut into chunks: a 3-D load has bank conflicts on Triton 3.6.
        in_row = offs_byte[None, :] < left * (CHUNK // 2)
        packed = tl.load(w_ptrs + start * (CHUNK // 2), mask=in_row, other=0)
        packed = tl.permute(tl.reshape(packed, (ROWS, CHUNKS, CHUNK // 2)), (1, 0, 2))
        at = chunks + start
        more = start + CHUNKS < bound(end) if EVEN else (offs_c + CHUNKS < left)[:, None]
        scales, ahead = step_scales(ahead, weights, segment, at, live, at + CHUNKS, more, FORMAT)
        if NORM is None:
            x = tl.load(x_ptrs + start * CHUNK, mask=live[:, :, None] & (tokens < M), other=0)
        else:
            offs = tl.arange(0, CHUNKS * CHUNK)
            x = load_normed(
                x_ptr, start * CHUNK + offs, offs < left * CHUNK, mean, gain, norm_weight_ptr,
                norm_bias_ptr, NORM,
            )  # fmt: skip
            x = tl.broadcast_to(tl.reshape(x, (CHUNKS, CHUNK, 1)), (CHUNKS, CHUNK, TOKENS))
        w = tl.reshape(decode(packed, weights, x.dtype, FORMAT), (CHUNKS, ROWS, CHUNK))
        acc = tl.fma(dot(w, x), scales[:, :, None], acc)

    y = tl.trans(tl.sum(acc, 0)) * (1 / FORMAT.gain)
    end_with(y, epilogue, products, stride, place, first_row, M, T, LAYOUT)


@triton.jit
def part(x: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """x[:, :, INDEX]"""
    if x.shape[2] == 1:
        return tl.reshape(x, (x.shape[0], x.shape[1]))
    else:
        halves = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2] // 2, 2)))
        return part(halves[INDEX % 2], INDEX // 2)


@triton.jit(do_not_specialize=["M", "T"])
def many_kernel(
    x_ptr: tl.tensor, weights: tl.tuple, epilogue: tl.tuple, products: tl.tuple, stride: tl.tensor,
    M: tl.tensor, T: tl.tensor, FORMAT: tl.constexpr, LAYOUT: tl.constexpr, TILES: tl.constexpr,
    groups: tl.tuple, GROUPING: tl.constexpr,
) -> None:  # fmt: skip
    """Any number of tokens. Warps split the rows, so each weight is decoded by one thread.

    K is a whole number of steps.
    """
    K: tl.constexpr = FORMAT.K
    CHUNK: tl.constexpr = FORMAT.chunk
    CHUNKS: tl.constexpr = TILES.chunks
    WORDS: tl.constexpr = CHUNK // 8
    ROWS: tl.constexpr = TILES.rows
    TOKENS: tl.constexpr = TILES.tokens
    place, first_row, is_spare = assign(M, groups, LAYOUT, TILES, GROUPING)
    if GROUPING is not None and is_spare:
        return
    segment, tokens, slots, split = place
    rows = first_row + weight_rows(segment, slots, LAYOUT)
    first, end = share(split, FORMAT, TILES)
    w_ptrs = begin(weights, segment, rows, first, FORMAT).to(tl.pointer_type(tl.int32))
    w_ptrs = w_ptrs[:, None] + tl.arange(0, CHUNKS * WORDS)[None, :]
    # Tokens past the end reread the last one, so that the loop needs no mask.
    x_ptrs = x_ptr + sources(tl.minimum(tokens, M - 1), GROUPING)[None, :] * K
    x_ptrs += tl.arange(0, CHUNK)[:, None]
    chunks = rows[None, :] * (K // CHUNK) + tl.arange(0, CHUNKS)[:, None]

    ahead = load_absmax(weights, segment, chunks + first, True, FORMAT)
    acc = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in tl.range(bound(first), bound(end), CHUNKS, num_stages=TILES.stages):
        words = tl.load(w_ptrs + start * WORDS)
        words = tl.permute(tl.reshape(words, (ROWS, CHUNKS, WORDS)), (0, 2, 1))
        at, more = chunks + start, start + CHUNKS < bound(end)
        scales, ahead = step_scales(ahead, weights, segment, at, True, at + CHUNKS, more, FORMAT)
        scales = tl.reshape(tl.trans(scales), (ROWS, 1, CHUNKS))
        for i in tl.static_range(CHUNKS):
            x = tl.load(x_ptrs + (start + i) * CHUNK)
            w = decode(bytes_of(part(words, i), FORMAT), weights, x.dtype, FORMAT)
            acc = tl.fma(dot(tl.reshape(w, (ROWS, CHUNK)), x), part(scales, i), acc)

    y = tl.trans(acc) * (1 / FORMAT.gain)
    end_with(y, epilogue, products, stride, place, first_row, M, T, LAYOUT)


@triton.jit(do_not_specialize=["M", "T"])
def ragged_kernel(
    x_ptr: tl.tensor, weights: tl.tuple, epilogue: tl.tuple, products: tl.tuple, stride: tl.tensor,
    M: tl.tensor, T: tl.tensor, FORMAT: tl.constexpr, LAYOUT: tl.constexpr, TILES: tl.constexpr,
    groups: tl.tuple, GROUPING: tl.constexpr,
) -> None:  # fmt: skip
    """The product for weights whose rows or blocks may start anywhere. In float32; not tuned."""
    K: tl.constexpr = FORMAT.K
    ROWS: tl.constexpr = TILES.rows
    TOKENS: tl.constexpr = TILES.tokens
    STEP: tl.constexpr = 16
    place, first_row, is_spare = assign(M, groups, LAYOUT, TILES, GROUPING)
    if GROUPING is not None and is_spare:
        return
    segment, tokens, slots, _ = place
    row_starts = (first_row + weight_rows(segment, slots, LAYOUT)).to(tl.int64) * K
    x_ptrs = x_ptr + sources(tl.minimum(tokens, M - 1), GROUPING)[:, None] * K

    await_inputs()
    acc = tl.zeros((TOKENS, ROWS), tl.float32)
    for start in tl.range(0, K, STEP, num_stages=TILES.stages):
        offs_k = start + tl.arange(0, STEP)
        at, live = row_starts[None, :] + offs_k[:, None], (offs_k < K)[:, None]
        packed = tl.load(pick(weights.packed, segment) + at // 2, mask=live, other=0)
        codes = tl.where(at % 2 == 0, packed >> 4, packed & 15).to(tl.int32)
        scales = load_scales(weights, segment, at // FORMAT.chunk, live, FORMAT)
        x = tl.load(x_ptrs + offs_k[None, :], mask=(offs_k < K)[None, :], other=0)
        acc += dot(x.to(tl.float32), tl.load(weights.levels + codes) * scales)

    end_with(acc, epilogue, products, stride, place, first_row, M, T, LAYOUT)


@triton.jit(do_not_specialize=["M"])
def dense_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, epilogue: tl.tuple, M: tl.tensor, gain: tl.tensor,
    K: tl.constexpr, STRIDE_E: tl.constexpr, STRIDE_N: tl.constexpr, STRIDE_K: tl.constexpr,
    LAYOUT: tl.constexpr, TILES: tl.constexpr, groups: tl.tuple, GROUPING: tl.constexpr,
) -> None:  # fmt: skip
    """gain times the product with floats of [experts, N, K]: dense experts, or a LoRA's factors.

    The vendor's product would need the experts' counts on the host.
    """
    ROWS: tl.constexpr = TILES.rows
    TOKENS: tl.constexpr = TILES.tokens
    STEP: tl.constexpr = 32
    place, first_row, is_spare = assign(M, groups, LAYOUT, TILES, GROUPING)
    if is_spare:
        return
    segment, tokens, slots, _ = place
    w_ptrs = w_ptr + (first_row // GROUPING.rows).to(tl.int64) * STRIDE_E
    w_ptrs += weight_rows(segment, slots, LAYOUT)[None, :].to(tl.int64) * STRIDE_N
    x_ptrs = x_ptr + sources(tl.minimum(tokens, M - 1), GROUPING)[:, None] * K

    acc = tl.zeros((TOKENS, ROWS), tl.float32)
    for start in tl.range(0, K, STEP, num_stages=TILES.stages):
        offs_k = start + tl.arange(0, STEP)
        x = tl.load(x_ptrs + offs_k[None, :], mask=(offs_k < K)[None, :], other=0)
        w = tl.load(w_ptrs + offs_k[:, None] * STRIDE_K, mask=(offs_k < K)[:, None], other=0)
        if x.dtype == w.dtype:
            acc += dot(x, w)
        else:
            acc += dot(x.to(tl.float32), w.to(tl.float32))

    finish(acc * gain, epilogue, segment, tokens, slots, M, M, LAYOUT, first_row)
