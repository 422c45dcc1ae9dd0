"""Gated DeltaNet with its convolution, token by token: see backends/delta_net.py.

A program owns COLUMNS columns of one head's matrix for one sequence, and keeps them in registers.
A sequence's history is its source's log, up to the last replayed token, and then the run's inputs.

The host never sees the indices again, so each is clamped before it becomes an address.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..backends.delta_net import LOGGED_TOKENS, DeltaNet
from .paged import clamp
from .portable import await_inputs, bound, round_to
from .queue import Queue

LOGGED = tl.constexpr(LOGGED_TOKENS)
_MATRIX_VALUES = 4096  # of one program


class Shape(NamedTuple):
    """Compile-time constants. The last three are powers of two."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    history: int
    width: int  # of all five inputs
    taps: int
    rows: int
    columns: int


class History(NamedTuple):
    """Where a sequence's inputs are: a scalar each."""

    log: tl.tensor  # a pointer to the source's
    has_source: tl.tensor
    first_own: tl.tensor  # the place of the run's first token
    start: tl.tensor  # that token, in the flat batch


class Columns(NamedTuple):
    """Some columns of one input."""

    ptr: tl.tensor
    width: tl.tensor  # of the input
    first_joined: tl.tensor  # its first column, with all inputs side by side
    offs: tl.tensor  # [1, any], like the next
    live: tl.tensor


def launch(
    queue: Queue, inputs: Sequence[Tensor], op: DeltaNet, starts: Tensor, states: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    """`out` is contiguous. Nothing here depends on what `starts` and `states` hold."""
    rule = op.rule
    rows = triton.next_power_of_2(rule.key_dim)
    columns = min(triton.next_power_of_2(rule.value_dim), max(_MATRIX_VALUES // rows, 1))
    sizes = rule.key_heads, rule.heads, rule.key_dim, rule.value_dim, rule.history
    shape = Shape(*sizes, sum(rule.widths), triton.next_power_of_2(rule.history + 1), rows, columns)
    tensors = [*inputs, rule.filters, rule.log_rates, rule.step_bias]
    tensors = [queue.contiguous(f"DeltaNet's {i}", x) for i, x in enumerate(tensors)]
    kept: tuple[object, ...] = None, None, None, 0, 0, 0
    if op.pages:
        matrices, log, _ = op.pages
        kept = states, matrices, log, matrices.stride(0), log.stride(0), len(log)
    sequences = len(starts) - 1
    programs = sequences * rule.heads * triton.cdiv(rule.value_dim, columns)
    arguments = *tensors, out, starts, *kept, sequences, out.shape[1], shape
    queue.launch(delta_net_kernel, programs, arguments, num_warps=4, enable_fp_fusion=True)


@triton.jit
def load_history(
    x: tl.tuple, history: tl.tuple, places: tl.tensor, wanted: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """The rows at `places`, [any, 1], in float32. Those that are not wanted are zeros."""
    tokens = places - history.first_own
    own_ptrs = x.ptr + (history.start + tokens).to(tl.int64) * x.width + x.offs
    values = tl.load(own_ptrs, wanted & x.live & (tokens >= 0), 0).to(tl.float32)
    log_ptrs = history.log + places * SHAPE.width + x.first_joined + x.offs
    is_logged = tl.where(history.has_source, wanted & x.live & (tokens < 0), False)
    return values + tl.load(log_ptrs, is_logged, 0).to(tl.float32)


@triton.jit
def load_filters(filters_ptr: tl.tensor, x: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    TAPS: tl.constexpr = SHAPE.taps
    taps = tl.arange(0, TAPS)[:, None]
    pointers = filters_ptr + (x.first_joined + x.offs) * (SHAPE.history + 1) + taps
    return tl.load(pointers, x.live & (taps <= SHAPE.history), 0).to(tl.float32)


@triton.jit
def convolve(
    x: tl.tuple, filters: tl.tensor, history: tl.tuple, token: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """SiLU of one token's convolution, as a vector."""
    dtype: tl.constexpr = x.ptr.dtype.element_ty
    taps = tl.arange(0, filters.shape[0])[:, None]
    y = tl.sum(load_history(x, history, token + taps, taps <= SHAPE.history, SHAPE) * filters, 0)
    y = round_to(y, dtype).to(tl.float32)
    return round_to(y / (1 + tl.exp(-y)), dtype).to(tl.float32)


@triton.jit
def load_gate(x: tl.tuple, history: tl.tuple, token: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """One token's b or a."""
    place = tl.zeros((1, 1), tl.int32) + token + SHAPE.history
    return tl.sum(load_history(x, history, place, place >= 0, SHAPE))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + e^x). With z = e / (2 + e), which is at most 1/3, log(1 + e) is 2 atanh(z)."""
    e = tl.exp(-tl.abs(x))
    z = e / (2 + e)
    series = z * z * (2 / 15)
    for n in tl.static_range(13, 1, -2):
        series = (series + 2 / n) * z * z
    return tl.maximum(x, 0) + (series + 2) * z


@triton.jit
def store_log(
    x: tl.tuple, history: tl.tuple, log_ptr: tl.tensor, first: tl.tensor, count: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """Copies `count` places of the history, from `first` on."""
    for row in tl.range(0, bound(count), num_stages=1):
        place = tl.zeros((1, 1), tl.int32) + first + row
        values = load_history(x, history, place, place >= 0, SHAPE)
        pointers = log_ptr + row * SHAPE.width + x.first_joined + x.offs
        tl.store(pointers, values.to(log_ptr.dtype.element_ty), x.live)


@triton.jit(do_not_specialize=["pages", "sequences", "M"])
def delta_net_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, b_ptr: tl.tensor, a_ptr: tl.tensor,
    filters_ptr: tl.tensor, log_rates_ptr: tl.tensor, step_bias_ptr: tl.tensor, out_ptr: tl.tensor,
    starts_ptr: tl.tensor, states_ptr: tl.tensor, matrices_ptr: tl.tensor, log_ptr: tl.tensor,
    matrices_stride: tl.tensor, log_stride: tl.tensor, pages: tl.tensor, sequences: tl.tensor,
    M: tl.tensor, SHAPE: tl.constexpr,
) -> None:  # fmt: skip
    """There are M tokens in all. With no `states`, sequences start anew and leave nothing."""
    ROWS: tl.constexpr = SHAPE.rows
    COLUMNS: tl.constexpr = SHAPE.columns
    STRIPS: tl.constexpr = (SHAPE.value_dim + COLUMNS - 1) // COLUMNS
    GROUP: tl.constexpr = SHAPE.heads // SHAPE.key_heads
    KEYS: tl.constexpr = SHAPE.key_heads * SHAPE.key_dim
    VALUES: tl.constexpr = SHAPE.heads * SHAPE.value_dim
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    strip = tl.program_id(0) % STRIPS
    head = tl.program_id(0) // STRIPS % SHAPE.heads
    sequence = tl.program_id(0) // STRIPS // SHAPE.heads
    offs_i = tl.arange(0, ROWS)
    offs_j = strip * COLUMNS + tl.arange(0, COLUMNS)
    live_i = offs_i < SHAPE.key_dim
    live_j = offs_j < SHAPE.value_dim
    key_offs = (head // GROUP * SHAPE.key_dim + offs_i)[None, :]
    value_offs = head * SHAPE.value_dim + offs_j
    gate_offs = tl.zeros((1, 1), tl.int32) + head
    q = Columns(q_ptr, KEYS, 0, key_offs, live_i[None, :])
    k = Columns(k_ptr, KEYS, KEYS, key_offs, live_i[None, :])
    v = Columns(v_ptr, VALUES, 2 * KEYS, value_offs[None, :], live_j[None, :])
    b = Columns(b_ptr, SHAPE.heads, 2 * KEYS + VALUES, gate_offs, gate_offs >= 0)
    a = Columns(a_ptr, SHAPE.heads, 2 * KEYS + VALUES + SHAPE.heads, gate_offs, gate_offs >= 0)
    in_matrix = (head * SHAPE.key_dim + offs_i[:, None]) * SHAPE.value_dim + offs_j[None, :]
    live = live_i[:, None] & live_j[None, :]

    await_inputs()
    start = clamp(tl.load(starts_ptr + sequence), 0, M)
    count = clamp(tl.load(starts_ptr + sequence + 1), start, M) - start
    if count == 0:
        return
    if states_ptr is None:
        replayed = count * 0
        history = History(q_ptr, count < 0, replayed + SHAPE.history, start)
        matrix = tl.zeros((ROWS, COLUMNS), tl.float32)
    else:
        source = clamp(tl.load(states_ptr + sequence), -1, pages - 1).to(tl.int64)
        target = clamp(tl.load(states_ptr + sequences + sequence), -1, pages - 1).to(tl.int64)
        replayed = clamp(tl.load(states_ptr + 2 * sequences + sequence), 0, LOGGED)
        logged = tl.load(states_ptr + 3 * sequences + sequence)
        logged = clamp(logged, 0, tl.minimum(count - 1, LOGGED))
        saved = replayed + count - logged
        source_log = log_ptr + source * log_stride
        history = History(source_log, source >= 0, replayed + SHAPE.history, start)
        source_ptrs = matrices_ptr + source * matrices_stride + in_matrix
        matrix = tl.load(source_ptrs, tl.where(source >= 0, live, False), 0)
        if target >= 0:
            target_log = log_ptr + target * log_stride
            store_log(v, history, target_log, saved, SHAPE.history + logged, SHAPE)
            if strip == 0:
                store_log(b, history, target_log, saved, SHAPE.history + logged, SHAPE)
                store_log(a, history, target_log, saved, SHAPE.history + logged, SHAPE)
                if head % GROUP == 0:
                    store_log(q, history, target_log, saved, SHAPE.history + logged, SHAPE)
                    store_log(k, history, target_log, saved, SHAPE.history + logged, SHAPE)

    q_filters = load_filters(filters_ptr, q, SHAPE)
    k_filters = load_filters(filters_ptr, k, SHAPE)
    v_filters = load_filters(filters_ptr, v, SHAPE)
    rate = tl.exp(tl.load(log_rates_ptr + head).to(tl.float32))
    step_bias = tl.load(step_bias_ptr + head).to(tl.float32)
    for token in tl.range(0, bound(replayed + count), num_stages=1):
        query = convolve(q, q_filters, history, token, SHAPE)
        key = convolve(k, k_filters, history, token, SHAPE)
        value = convolve(v, v_filters, history, token, SHAPE)
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * SHAPE.key_dim)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        strength = 1 / (1 + tl.exp(-load_gate(b, history, token, SHAPE)))
        strength = round_to(strength, dtype).to(tl.float32)
        matrix *= tl.exp(-rate * softplus(load_gate(a, history, token, SHAPE) + step_bias))
        update = strength * (value - tl.sum(key[:, None] * matrix, 0))
        matrix += key[:, None] * update[None, :]
        out = round_to(tl.sum(query[:, None] * matrix, 0), dtype)
        out_ptrs = out_ptr + (start + token - replayed).to(tl.int64) * VALUES + value_offs
        tl.store(out_ptrs, out, tl.where(token >= replayed, live_j, False))
        if states_ptr is not None:
            is_saved = tl.where((token + 1 == saved) & (target >= 0), live, False)
            tl.store(matrices_ptr + target * matrices_stride + in_matrix, matrix, is_saved)
