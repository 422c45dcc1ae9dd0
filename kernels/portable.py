"""Steps that only some GPUs have, or that Triton's interpreter gets wrong."""

import triton
import triton.language as tl

from . import target

INTERPRETED = tl.constexpr(target.INTERPRETED)


@triton.constexpr_function
def overlaps_launches() -> bool:
    return not target.INTERPRETED and tl.target_info.cuda_capability_geq(9)


@triton.jit
def await_inputs() -> None:
    """Waits for the last launch. Every program calls this before it reads or writes any memory.

    From sm_90 on, a launch starts while the last one still runs, and waits for it here. Then it
    lets the next one start in turn.
    """
    if overlaps_launches():
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Starts to bring those bytes into L2. It reads no value, so it may precede `await_inputs`."""
    if overlaps_launches():
        PTX: tl.constexpr = "prefetch.global.L2 [$1]; // $0"
        tl.inline_asm_elementwise(PTX, "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.constexpr_function
def selects_addresses(condition: tl.tensor, value: tl.tensor | int) -> bool:
    is_pointer = isinstance(value, tl.tensor) and value.dtype.is_ptr()
    return is_pointer and condition.type.is_block() and tl.target_info.is_hip()


@triton.jit
def select(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.where`. For AMD, Triton 3.6 cannot compile one that picks a pointer for each lane."""
    if not INTERPRETED and selects_addresses(condition, a):
        return tl.where(condition, a.to(tl.int64), b.to(tl.int64)).to(a.dtype)
    else:
        return tl.where(condition, a, b)


def opaque(number: int) -> int:
    """Hides a growing number in a tuple, where Triton ignores `do_not_specialize`.

    It compiles anew for multiples of 16, and an odd number never is one.
    """
    return 2 * number + 3


@triton.jit
def clear(number: tl.tensor) -> tl.tensor:
    """Undoes `opaque`."""
    return (number >> 1) - 1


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
