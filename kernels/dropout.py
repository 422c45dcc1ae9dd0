"""out = base + x where a LoRA keeps it, by the mask of backends/dropout.py.

A program owns a run of one token.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..backends import hashing
from ..backends.projection import LoRA
from .portable import await_inputs, round_to
from .prologue import load
from .queue import Queue

_STEP = 1024
STRIDE = tl.constexpr(hashing.STRIDE)
FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, hashing.MULTIPLIERS)


def launch(queue: Queue, x: Tensor, lora: LoRA, base: Tensor | None, out: Tensor) -> None:
    """All three are contiguous, of [tokens, K]. `base` may be `out`."""
    M, K = x.shape
    step = min(_STEP, triton.next_power_of_2(K))
    arguments = x, base, out, lora.seed, lora.threshold, K, step
    queue.launch(drop_kernel, M * triton.cdiv(K, step), arguments, enable_fp_fusion=False)


def dropped(queue: Queue, x: Tensor, lora: LoRA) -> Tensor:
    """What the LoRA reads of x, [tokens, K]."""
    if not lora.threshold:
        return x
    out = queue.scratch("dropped", x.shape, x.dtype)
    launch(queue, x, lora, None, out)
    return out


@triton.jit
def times(x: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Modulo 2^32."""
    return x.to(tl.uint32) * tl.full((), FACTOR, tl.uint32)


@triton.jit
def scramble(x: tl.tensor) -> tl.tensor:
    x = times(x ^ x >> 16, FIRST_MULTIPLIER)
    x = times(x ^ x >> 15, SECOND_MULTIPLIER)
    return x ^ x >> 16


@triton.jit
def drop_kernel(
    x_ptr: tl.tensor, base_ptr: tl.tensor, out_ptr: tl.tensor, seed_ptr: tl.tensor,
    THRESHOLD: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    runs: tl.constexpr = (K + STEP - 1) // STEP
    token = tl.program_id(0) // runs
    row = token.to(tl.int64) * K
    offs_k = tl.program_id(0) % runs * STEP + tl.arange(0, STEP)
    await_inputs()
    key = scramble(tl.load(seed_ptr).to(tl.uint32) + times(token, STRIDE))
    is_kept = scramble(key + times(offs_k, STRIDE)) >> 8 >= THRESHOLD
    x = load(x_ptr + row, offs_k, K) * tl.where(is_kept, 1.0, 0.0)  # a dropped NaN stays one
    if base_ptr is not None:
        x += load(base_ptr + row, offs_k, K)
        tl.debug_barrier()  # several warps read each value of a short run, and `out` may be `base`
    tl.store(out_ptr + row + offs_k, round_to(x, out_ptr.dtype.element_ty), mask=offs_k < K)
