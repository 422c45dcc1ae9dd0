"""One token's gradient through a norm, an activation, a gate or rotary, in float32."""

import triton
import triton.language as tl

from .portable import await_inputs, round_to
from .prologue import load, normal_cdf, statistics


@triton.jit
def store(pointer: tl.tensor, at: tl.tensor, values: tl.tensor, K: tl.constexpr) -> None:
    tl.store(pointer + at, round_to(values, pointer.dtype.element_ty), mask=at < K)


@triton.jit
def load_for_norm(
    x_ptr: tl.tensor, grad_ptr: tl.tensor, weight_ptr: tl.tensor, at: tl.tensor, mean: tl.tensor,
    gain: tl.tensor, NORM: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The values before the norm's weight, and their gradient. That is 0 past the end."""
    K: tl.constexpr = NORM.K
    standard = (load(x_ptr, at, K) - mean) * gain
    return standard, load(grad_ptr, at, K) * (load(weight_ptr, at, K) + NORM.offset)


@triton.jit
def norm_backward_kernel(
    x_ptr: tl.tensor, grad_ptr: tl.tensor, out_ptr: tl.tensor, weight_ptr: tl.tensor,
    NORM: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a token. All tensors are contiguous."""
    K: tl.constexpr = NORM.K
    STEP: tl.constexpr = NORM.step
    row = tl.program_id(0).to(tl.int64) * K
    await_inputs()
    mean, gain = statistics(x_ptr + row, NORM)
    alongs = tl.zeros((STEP,), tl.float32)
    sums = tl.zeros((STEP,), tl.float32)
    for start in tl.range(0, K, STEP):
        at = start + tl.arange(0, STEP)
        standard, grad = load_for_norm(
            x_ptr + row, grad_ptr + row, weight_ptr, at, mean, gain, NORM
        )
        alongs += grad * standard
        sums += grad
    along = tl.sum(alongs) / K
    shift = tl.sum(sums) / K if NORM.centers else 0.0
    for start in tl.range(0, K, STEP):
        at = start + tl.arange(0, STEP)
        standard, grad = load_for_norm(
            x_ptr + row, grad_ptr + row, weight_ptr, at, mean, gain, NORM
        )
        store(out_ptr + row, at, (grad - shift - standard * along) * gain, K)


@triton.jit
def value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Each activation is share(x), or x times that."""
    if ACTIVATION == "gelu":
        share = normal_cdf(x)
        slope = 0.39894228 * tl.exp(x * x * -0.5)
    else:
        IS_TANH: tl.constexpr = ACTIVATION == "gelu_tanh"
        u = (x + 0.044715 * x * x * x) * 1.5957691 if IS_TANH else x
        e = tl.exp(-tl.abs(u))
        upper = 1 / (1 + e)
        share = tl.where(u < 0, e * upper, upper)
        slope = e * upper * upper
        if IS_TANH:
            slope *= (1 + 0.134145 * x * x) * 1.5957691
    if ACTIVATION == "sigmoid":
        return share, slope
    else:
        return x * share, share + x * slope


@triton.jit
def activation_backward_kernel(
    x_ptr: tl.tensor, gate_ptr: tl.tensor, grad_ptr: tl.tensor, x_grad_ptr: tl.tensor,
    gate_grad_ptr: tl.tensor, ACTIVATION: tl.constexpr, K: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a run of one token. All tensors are contiguous."""
    runs: tl.constexpr = (K + STEP - 1) // STEP
    row = (tl.program_id(0) // runs).to(tl.int64) * K
    at = tl.program_id(0) % runs * STEP + tl.arange(0, STEP)
    await_inputs()
    x = load(x_ptr + row, at, K)
    grad = load(grad_ptr + row, at, K)
    if gate_ptr is None:
        _, slope = value_and_slope(x, ACTIVATION)
        store(x_grad_ptr + row, at, grad * slope, K)
    else:
        value, slope = value_and_slope(load(gate_ptr + row, at, K), ACTIVATION)
        store(x_grad_ptr + row, at, grad * value, K)
        store(gate_grad_ptr + row, at, grad * x * slope, K)


@triton.jit(do_not_specialize=["table_rows"])
def rotary_backward_kernel(
    grad_ptr: tl.tensor, out_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    table_rows: tl.tensor, K: tl.constexpr, HEAD_DIM: tl.constexpr, PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program owns a run of one token's K values. The tables are [table_rows, PAIRS]."""
    runs: tl.constexpr = (K + STEP - 1) // STEP
    token = tl.program_id(0) // runs
    row = token.to(tl.int64) * K
    at = tl.program_id(0) % runs * STEP + tl.arange(0, STEP)
    dim = at % HEAD_DIM
    turns = (at < K) & (dim < 2 * PAIRS)
    is_first = dim % 2 == 0 if INTERLEAVED else dim < PAIRS
    DISTANCE: tl.constexpr = 1 if INTERLEAVED else PAIRS
    angle = (token % table_rows).to(tl.int64) * PAIRS + (dim // 2 if INTERLEAVED else dim % PAIRS)
    await_inputs()
    cos = tl.where(turns, tl.load(cos_ptr + angle, turns, 0).to(tl.float32), 1.0)
    sin = tl.load(sin_ptr + angle, turns, 0).to(tl.float32)
    other = tl.load(grad_ptr + row + at + tl.where(is_first, DISTANCE, -DISTANCE), turns, 0)
    turned = load(grad_ptr + row, at, K) * cos + other.to(tl.float32) * tl.where(
        is_first, sin, -sin
    )
    store(out_ptr + row, at, turned, K)
