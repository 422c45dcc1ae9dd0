"""x through a norm or an activation, or times that of a gate, plus a residual.

A program owns one token, or a run of one. It is a launch of its own: every program of the product
reads all of x, so there it would be computed again for each tile of rows, in a loop that has no
instructions to spare.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..backends.projection import Prologue
from .portable import round_to
from .queue import Queue

_STEP = 2048


class Steps(NamedTuple):
    """Compile-time constants."""

    K: int
    step: int
    activation: str | None
    eps: float | None = None  # this and the next two are the norm's
    offset: float | None = None
    centers: bool | None = None


def launch(
    queue: Queue, x: Tensor, prologue: Prologue, residual: Tensor | None, out: Tensor
) -> None:
    """`out` is contiguous."""
    (B, T, K), norm = x.shape, prologue.norm
    steps = Steps(K, min(_STEP, triton.next_power_of_2(K)), prologue.activation)
    tensors = {"x": x, "weight": None, "bias": None, "gate": prologue.gate, "residual": residual}
    if norm:
        steps = steps._replace(eps=norm.eps, offset=norm.offset, centers=norm.centers)
        tensors |= {"weight": norm.weight, "bias": norm.bias}
    inputs = [
        t if t is None else queue.contiguous(f"prologue's {n}", t) for n, t in tensors.items()
    ]
    programs = B * T * triton.cdiv(K, steps.step)
    queue.launch(prepare_kernel, programs, (*inputs, out, steps), enable_fp_fusion=False)


@triton.jit
def load(pointer: tl.tensor, at: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + at, mask=at < K, other=0).to(tl.float32)


@triton.jit
def average(
    row_ptr: tl.tensor, mean: tl.tensor, SQUARED: tl.constexpr, STEPS: tl.constexpr
) -> tl.tensor:
    """Of a token's values less `mean`, or of the squares of those."""
    K: tl.constexpr = STEPS.K
    STEP: tl.constexpr = STEPS.step
    sums = tl.zeros((STEP,), tl.float32)
    for start in tl.range(0, K, STEP):
        at = start + tl.arange(0, STEP)
        values = tl.where(at < K, load(row_ptr, at, K) - mean, 0)
        sums += values * values if SQUARED else values
    return tl.sum(sums) / K


@triton.jit
def activate(x: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    if STEPS.activation == "gelu":  # the tail is formula 26.2.17 of Abramowitz and Stegun
        t = 1 / (1 + 0.2316419 * tl.abs(x))
        series = ((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782
        tail = (series * t + 0.319381530) * t * 0.39894228 * tl.exp(x * x * -0.5)
        y = x * tl.where(x < 0, tail, 1 - tail)
    elif STEPS.activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y = x / (1 + tl.exp((x + 0.044715 * x * x * x) * -1.5957691))
    else:
        y = x / (1 + tl.exp(-x))
    return y


@triton.jit
def prepare_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, gate_ptr: tl.tensor,
    residual_ptr: tl.tensor, out_ptr: tl.tensor, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    K: tl.constexpr = STEPS.K
    STEP: tl.constexpr = STEPS.step
    runs: tl.constexpr = (K + STEP - 1) // STEP
    row = (tl.program_id(0) // runs).to(tl.int64) * K
    offs_k = tl.program_id(0) % runs * STEP + tl.arange(0, STEP)
    x = load(x_ptr + row, offs_k, K)
    if weight_ptr is not None:
        mean = average(x_ptr + row, 0.0, False, STEPS) if STEPS.centers else 0.0
        x = (x - mean) * tl.rsqrt(average(x_ptr + row, mean, True, STEPS) + STEPS.eps)
        if not STEPS.centers and STEPS.offset == 0:  # only Llama's kind rounds twice
            x = round_to(x, dtype).to(tl.float32)
        x *= STEPS.offset + load(weight_ptr, offs_k, K)
        if bias_ptr is not None:
            x += load(bias_ptr, offs_k, K)
        x = round_to(x, dtype).to(tl.float32)
    if gate_ptr is not None:
        x *= round_to(activate(load(gate_ptr + row, offs_k, K), STEPS), dtype).to(tl.float32)
    elif STEPS.activation is not None:
        x = activate(x, STEPS)
    if residual_ptr is not None:
        x += load(residual_ptr + row, offs_k, K)
    tl.store(out_ptr + row + offs_k, round_to(x, dtype), mask=offs_k < K)
