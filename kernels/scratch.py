"""The two kernels around the vendor's matrix product, which takes over for many tokens.

`finish_kernel` also follows our own product, where programs have shared K or where a norm needs a
whole head in one program.
"""

import triton
import triton.language as tl

from .decode import decode, load_scales
from .epilogue import finish
from .portable import await_inputs, round_to
from .segments import locate, pick, weight_rows


@triton.jit
def dequantize_kernel(
    out_ptr: tl.tensor, weights: tl.tuple, count: tl.tensor,
    FORMAT: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """The exact values of a flat weight. A program owns VALUES of them."""
    CHUNK: tl.constexpr = FORMAT.chunk
    chunks = tl.program_id(0) * (VALUES // CHUNK) + tl.arange(0, VALUES // CHUNK)[:, None]
    starts = chunks.to(tl.int64) * CHUNK
    at = starts + tl.arange(0, CHUNK)[None, :]
    at_byte = starts // 2 + tl.arange(0, CHUNK // 2)[None, :]
    # A mask that is constant along a chunk allows wide loads and stores.
    WHOLE: tl.constexpr = FORMAT.K % CHUNK == 0
    await_inputs()
    packed = tl.load(weights.packed[0] + at_byte, (starts if WHOLE else 2 * at_byte) < count, 0)
    scales = load_scales(weights, 0, chunks, starts < count, FORMAT)
    values = tl.reshape(decode(packed, weights, tl.float32, FORMAT), at.shape) * scales
    values = round_to(values, out_ptr.dtype.element_ty)
    tl.store(out_ptr + at, values, mask=(starts if WHOLE else at) < count)


@triton.jit(do_not_specialize=["M", "T"])
def finish_kernel(
    products: tl.tuple, epilogue: tl.tuple, M: tl.tensor, T: tl.tensor, stride: tl.tensor,
    SPLITS: tl.constexpr, LAYOUT: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """The epilogue alone, on the sum of some products, which are added in their order.

    products[segment] is [SPLITS * M, the rows of its weight], `stride` apart.
    """
    segment, tokens, slots, _ = locate(M, LAYOUT, TILES)
    pointers = pick(products, segment) + weight_rows(segment, slots, LAYOUT)
    pointers = pointers[None, :] + tokens[:, None].to(tl.int64) * stride
    await_inputs()
    y = tl.load(pointers, mask=(tokens < M)[:, None], other=0).to(tl.float32)
    for _ in tl.static_range(1, SPLITS):
        pointers += M.to(tl.int64) * stride
        y += tl.load(pointers, mask=(tokens < M)[:, None], other=0)
    finish(y, epilogue, segment, tokens, slots, M, T, LAYOUT)
