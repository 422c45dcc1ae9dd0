"""x through a norm or an activation, or times that of a gate, plus a residual.

A program owns one token, or a run of one. Every program of a product reads all of x, and would
repeat this work. So it is a launch of its own, but for the norm of a single token (product.py) and
a gate that the last product applies (epilogue.py).
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..backends.projection import Norm, Prologue
from .portable import await_inputs, round_to
from .queue import Queue

_STEP = 1024
_NORM_STEP = 4096


class Normalizing(NamedTuple):
    """A norm's compile-time constants."""

    K: int
    step: int
    eps: float
    offset: float
    centers: bool
    rounds_twice: bool


def describe_norm(
    queue: Queue, norm: Norm | None
) -> tuple[Tensor | None, Tensor | None, Normalizing | None]:
    """A kernel's three arguments for it."""
    if norm is None:
        return None, None, None
    K = len(norm.weight)
    bias = norm.bias
    step = min(_NORM_STEP, triton.next_power_of_2(K))
    return (
        queue.contiguous("norm's weight", norm.weight),
        bias if bias is None else queue.contiguous("norm's bias", bias),
        Normalizing(K, step, norm.eps, norm.offset, norm.centers, norm.rounds_twice),
    )


def launch(
    queue: Queue, x: Tensor, prologue: Prologue, residual: Tensor | None, out: Tensor
) -> None:
    """Writes the prologue of x, plus any residual, to `out`, which is contiguous."""
    B, T, K = x.shape
    step = min(_NORM_STEP if prologue.norm else _STEP, triton.next_power_of_2(K))
    tensors = {"x": x, "gate": prologue.gate, "residual": residual}
    inputs = [
        t if t is None else queue.contiguous(f"prologue's {n}", t) for n, t in tensors.items()
    ]
    arguments = *inputs, out, *describe_norm(queue, prologue.norm), prologue.activation, K, step
    queue.launch(prepare_kernel, B * T * triton.cdiv(K, step), arguments, enable_fp_fusion=False)


@triton.jit
def load(pointer: tl.tensor, at: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + at, mask=at < K, other=0).to(tl.float32)


@triton.jit
def average(
    row_ptr: tl.tensor, mean: tl.tensor, SQUARED: tl.constexpr, NORM: tl.constexpr
) -> tl.tensor:
    """The mean of a token's values less `mean`, or of the squares of those."""
    K: tl.constexpr = NORM.K
    STEP: tl.constexpr = NORM.step
    sums = tl.zeros((STEP,), tl.float32)
    for start in tl.range(0, K, STEP):
        at = start + tl.arange(0, STEP)
        values = tl.where(at < K, load(row_ptr, at, K) - mean, 0)
        sums += values * values if SQUARED else values
    return tl.sum(sums) / K


@triton.jit
def statistics(row_ptr: tl.tensor, NORM: tl.constexpr) -> tl.tuple:
    """What a norm subtracts from a token's values, and what it then multiplies them by."""
    mean = average(row_ptr, 0.0, False, NORM) if NORM.centers else 0.0
    return mean, tl.rsqrt(average(row_ptr, mean, True, NORM) + NORM.eps)


@triton.jit
def load_normed(
    row_ptr: tl.tensor, at: tl.tensor, live: tl.tensor, mean: tl.tensor, gain: tl.tensor,
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, NORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a token's values through the norm, in x's dtype, with 0 where they are not live."""
    dtype: tl.constexpr = row_ptr.dtype.element_ty
    x = tl.load(row_ptr + at, mask=live, other=0).to(tl.float32)
    weight = tl.load(weight_ptr + at, mask=live, other=0).to(tl.float32)
    if NORM.centers:
        x = tl.where(live, x - mean, 0)
    x *= gain
    if NORM.offset != 0:
        weight += NORM.offset
    if NORM.rounds_twice:
        x = round_to(x, dtype).to(tl.float32)
    x *= weight
    if bias_ptr is not None:
        x += tl.load(bias_ptr + at, mask=live, other=0).to(tl.float32)
    return round_to(x, dtype)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    """The tail is formula 26.2.17 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.2316419 * tl.abs(x))
    series = ((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782
    tail = (series * t + 0.319381530) * t * 0.39894228 * tl.exp(x * x * -0.5)
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        y = x * normal_cdf(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        y = x / (1 + tl.exp((x + 0.044715 * x * x * x) * -1.5957691))
    elif ACTIVATION == "sigmoid":
        y = 1 / (1 + tl.exp(-x))
    else:
        y = x / (1 + tl.exp(-x))
    return y


@triton.jit
def prepare_kernel(
    x_ptr: tl.tensor, gate_ptr: tl.tensor, residual_ptr: tl.tensor, out_ptr: tl.tensor,
    weight_ptr: tl.tensor, bias_ptr: tl.tensor, NORM: tl.constexpr, ACTIVATION: tl.constexpr,
    K: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    runs: tl.constexpr = (K + STEP - 1) // STEP
    row = (tl.program_id(0) // runs).to(tl.int64) * K
    offs_k = tl.program_id(0) % runs * STEP + tl.arange(0, STEP)
    await_inputs()
    if NORM is None:
        x = load(x_ptr + row, offs_k, K)
    else:
        mean, gain = statistics(x_ptr + row, NORM)
        x = load_normed(x_ptr + row, offs_k, offs_k < K, mean, gain, weight_ptr, bias_ptr, NORM)
        x = x.to(tl.float32)
    if gate_ptr is not None:
        x *= round_to(activate(load(gate_ptr + row, offs_k, K), ACTIVATION), dtype).to(tl.float32)
    elif ACTIVATION is not None:
        x = activate(x, ACTIVATION)
    if residual_ptr is not None:
        x += load(residual_ptr + row, offs_k, K)
    tl.store(out_ptr + row + offs_k, round_to(x, dtype), mask=offs_k < K)
