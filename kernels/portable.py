"""Steps that Triton's interpreter gets wrong, written so that it gives what a GPU does."""

import triton
import triton.language as tl

from . import target

INTERPRETED = tl.constexpr(target.INTERPRETED)


@triton.jit
def round_to(y: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # its own cast truncates
        bits = y.to(tl.uint32, bitcast=True)
        bits = tl.where(y == y, bits + 0x7FFF + (bits >> 16 & 1), 0x7FFF0000)
        return (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return y.to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    if INTERPRETED:  # it would multiply bfloat16 as integers
        a = a.to(tl.float32)
    return tl.dot(a, b.to(a.dtype), acc, input_precision="ieee")


@triton.jit
def bound(scalar: tl.tensor) -> tl.tensor:
    """A loop's run-time limit. With NumPy 2.4, Triton 3.6 cannot turn it into an int by itself."""
    if INTERPRETED:
        return scalar.handle.data.item()
    else:
        return scalar
