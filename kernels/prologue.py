"""x through an RMS norm, or times SiLU of a gate. A program owns one token, or a run of one.

It is a launch of its own. Every program of the product reads all of x, so there it would be
computed again for each tile of rows, in a loop that has no instructions to spare.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..projection import Prologue
from . import target
from .portable import round_to

_STEP = 2048


def prepare(x: Tensor, prologue: Prologue) -> Tensor:
    """A contiguous tensor, as the product wants it."""
    (B, T, K), (weight, eps, gate) = x.shape, prologue
    step = min(_STEP, triton.next_power_of_2(K))
    inputs = [t if t is None else t.resolve_neg().contiguous() for t in (x, weight, gate)]
    out = x.new_empty((B, T, K))
    with target.guard(x.device):
        grid = (B * T * triton.cdiv(K, step),)
        prepare_kernel[grid](*inputs, out, eps, K, step, enable_fp_fusion=False)
    return out


@triton.jit
def prepare_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, gate_ptr: tl.tensor, out_ptr: tl.tensor,
    EPS: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    runs: tl.constexpr = (K + STEP - 1) // STEP
    row = (tl.program_id(0) // runs).to(tl.int64) * K
    offs_k = tl.program_id(0) % runs * STEP + tl.arange(0, STEP)
    x = tl.load(x_ptr + row + offs_k, mask=offs_k < K, other=0).to(tl.float32)
    if weight_ptr is not None:
        squares = tl.zeros((STEP,), tl.float32)
        for start in tl.range(0, K, STEP):
            at = start + tl.arange(0, STEP)
            values = tl.load(x_ptr + row + at, mask=at < K, other=0).to(tl.float32)
            squares += values * values
        x = round_to(x * tl.rsqrt(tl.sum(squares) / K + EPS), dtype).to(tl.float32)
        weight = tl.load(weight_ptr + offs_k, mask=offs_k < K, other=0).to(tl.float32)
        x = round_to(x * weight, dtype).to(tl.float32)
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + row + offs_k, mask=offs_k < K, other=0).to(tl.float32)
        x *= round_to(gate / (1 + tl.exp(-gate)), dtype).to(tl.float32)
    tl.store(out_ptr + row + offs_k, round_to(x, dtype), mask=offs_k < K)
