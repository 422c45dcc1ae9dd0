"""A token for each draw of backends/sampler.py, with no sort and no sum in float64.

A program owns one draw, and passes over its row of the logits several times. Top-k finds its
threshold bit by bit. Top-p needs none: if the token that wins lies outside the nucleus, so does all
below it, and the tokens above it draw again with the same noise.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backends import sampler
from ..backends.sampler import Draw
from . import target
from .dropout import STRIDE, scramble, times
from .portable import await_inputs, bound
from .queue import Queue

_STEP = 2048
_VALUES_A_WARP = 256
DRAW_WORDS = tl.constexpr(sampler.DRAW_WORDS)
EDIT_LISTS = tl.constexpr(sampler.EDIT_LISTS)
LARGEST = tl.constexpr(sampler.LARGEST)
NOT_FINITE = tl.constexpr(sampler.NOT_FINITE)
NONE_ALLOWED = tl.constexpr(sampler.NONE_ALLOWED)
NEVER = tl.constexpr(float("-inf"))


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    queue = Queue(logits.device)
    words = torch.from_numpy(sampler.encode(draws)).to(logits.device, non_blocking=True)
    with target.guard(logits.device):
        return launch(queue, queue.contiguous("logits", logits), words, len(draws))


def launch(queue: Queue, logits: Tensor, words: Tensor, most_draws: int) -> Tensor:
    """The tokens, for as many draws as the words turn out to hold. `logits` is contiguous."""
    V = logits.shape[-1]
    values = queue.scratch("edited logits", (most_draws, V), torch.float32)
    tokens = queue.scratch("tokens", (most_draws,), torch.int64)
    step = min(_STEP, max(_VALUES_A_WARP, triton.next_power_of_2(V)))
    if most_draws:
        arguments = logits, words, values, tokens, V, step
        warps = step // _VALUES_A_WARP
        queue.launch(sample_kernel, most_draws, arguments, num_warps=warps, enable_fp_fusion=False)
    return tokens


@triton.jit
def sample_kernel(
    logits_ptr: tl.tensor, words_ptr: tl.tensor, values_ptr: tl.tensor, tokens_ptr: tl.tensor,
    V: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(0)
    draw_ptr = words_ptr + 1 + number * DRAW_WORDS  # the fields are those of csrc/sampler.h
    values_ptr += number.to(tl.int64) * V
    await_inputs()
    if number < tl.load(words_ptr):
        logits_ptr += tl.load(draw_ptr).to(tl.int64) * V
        peak = widen(logits_ptr, words_ptr, tl.load(draw_ptr + 12), values_ptr, V, STEP)
        for number_of_list in tl.range(EDIT_LISTS):
            first = tl.load(draw_ptr + 8 + number_of_list)
            edit(words_ptr, first, tl.load(draw_ptr + 9 + number_of_list), values_ptr, V, STEP)
        tl.debug_barrier()
        top, token = argmax(values_ptr, None, V, STEP)
        is_finite = tl.abs(peak) <= LARGEST
        if is_finite & (top > NEVER) & (load_float(draw_ptr + 4) > 0):
            token = draw(draw_ptr, values_ptr, top, V, STEP)
        token = tl.where(is_finite, tl.where(top > NEVER, token, NONE_ALLOWED), NOT_FINITE)
        tl.store(tokens_ptr + number, token)


@triton.jit
def load_float(word_ptr: tl.tensor) -> tl.tensor:
    return tl.load(word_ptr).to(tl.float32, bitcast=True)


@triton.jit
def widen(
    logits_ptr: tl.tensor, words_ptr: tl.tensor, mask: tl.tensor, values_ptr: tl.tensor,
    V: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Copies the logits that the mask allows. Gives the largest of all, with infinity for NaN."""
    peaks = tl.full((STEP,), NEVER, tl.float32)
    for start in tl.range(0, V, STEP):
        offs = start + tl.arange(0, STEP)
        x = tl.load(logits_ptr + offs, offs < V, NEVER).to(tl.float32)
        peaks = tl.maximum(peaks, tl.where(x == x, x, -NEVER))
        bits = tl.load(words_ptr + mask + offs // 32, offs < tl.where(mask >= 0, V, 0), -1)
        tl.store(values_ptr + offs, tl.where((bits >> offs % 32 & 1) != 0, x, NEVER), offs < V)
    return tl.max(peaks)


@triton.jit
def edit(
    words_ptr: tl.tensor, first: tl.tensor, end: tl.tensor, values_ptr: tl.tensor,
    V: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Applies one list, whose edits are three words each."""
    for start in tl.range(bound(first), bound(end), 3 * STEP, num_stages=1):
        tl.debug_barrier()
        places = start + 3 * tl.arange(0, STEP)
        tokens = tl.load(words_ptr + places, places < end, -1)
        exists = (tokens >= 0) & (tokens < V)
        factors = tl.load(words_ptr + places + 1, exists, 0).to(tl.float32, bitcast=True)
        offsets = tl.load(words_ptr + places + 2, exists, 0).to(tl.float32, bitcast=True)
        x = tl.load(values_ptr + tokens, exists, 0)
        y = tl.where(x < 0, x * factors, tl.div_rn(x, tl.where(exists, factors, 1))) - offsets
        y = tl.minimum(tl.where(tl.abs(offsets) <= LARGEST, y, -offsets), LARGEST)
        tl.store(values_ptr + tokens, y, exists)


@triton.jit
def argmax(values_ptr: tl.tensor, noise: tl.tuple, V: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """The largest value, or the largest noisy score among the kept tokens; and its first token."""
    largest = tl.full((STEP,), NEVER, tl.float32)
    tokens = tl.zeros((STEP,), tl.int32)
    for start in tl.range(0, V, STEP):
        offs = start + tl.arange(0, STEP)
        x = tl.load(values_ptr + offs, offs < V, NEVER)
        if noise is not None:
            draw_ptr, top, floor, rejected = noise
            scores = (x - top) * load_float(draw_ptr + 4)
            is_kept = (x >= floor) & (x > rejected) & (scores >= load_float(draw_ptr + 7))
            x = tl.where(is_kept, scores + gumbel_noise(draw_ptr + 1, offs), NEVER)
        tokens = tl.where(x > largest, offs, tokens)
        largest = tl.where(x > largest, x, largest)
    peak = tl.max(largest)
    return peak, tl.min(tl.where(largest == peak, tokens, V))


@triton.jit
def gumbel_noise(key_ptr: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    low = tl.load(key_ptr).to(tl.uint32, bitcast=True)
    high = tl.load(key_ptr + 1).to(tl.uint32, bitcast=True)
    bits = scramble(scramble(low + times(tokens, STRIDE)) ^ high)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # 1 - u would round away the small u, which give the large noise that the tail needs.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def draw(
    draw_ptr: tl.tensor, values_ptr: tl.tensor, top: tl.tensor, V: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    top_k = tl.load(draw_ptr + 3)
    floor = tl.full((), NEVER, tl.float32)
    if (top_k > 0) & (top_k < V):
        floor = top_k_floor(values_ptr, top_k, V, STEP)
    tail_p = load_float(draw_ptr + 6)
    rejected = tl.full((), NEVER, tl.float32)
    token = tl.zeros((), tl.int32)
    is_open = tl.full((), True, tl.int1)
    while is_open:
        _, token = argmax(values_ptr, (draw_ptr, top, floor, rejected), V, STEP)
        rejected = tl.load(values_ptr + token)
        is_open = (tail_p > 0) & (rejected < top)
        if is_open:
            above, rest = weigh(draw_ptr, values_ptr, top, floor, rejected, V, STEP)
            is_open = above * tail_p >= rest * load_float(draw_ptr + 5)
    return token


@triton.jit
def top_k_floor(
    values_ptr: tl.tensor, top_k: tl.tensor, V: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """A number that only the k largest values, and those that tie with them, reach.

    It is built from its highest bit down, as an integer that has the order of floats.
    """
    floor = tl.full((), NEVER, tl.float32)
    rank = tl.zeros((), tl.uint32)
    bit = tl.full((), 2**31, tl.uint32)
    while bit != 0:
        tried = rank | bit
        inverted = tried ^ tl.full((), 2**32 - 1, tl.uint32)  # Triton 3.6 cannot interpret `~`
        pivot = tl.where(tried >> 31 != 0, tried << 1 >> 1, inverted).to(tl.float32, bitcast=True)
        counts = tl.zeros((STEP,), tl.int32)
        for start in tl.range(0, V, STEP):
            offs = start + tl.arange(0, STEP)
            counts += (tl.load(values_ptr + offs, offs < V, NEVER) >= pivot).to(tl.int32)
        count = tl.sum(counts)
        rank = tl.where(count >= top_k, tried, rank)
        floor = tl.where(count >= top_k, pivot, floor)
        bit = tl.where(count == top_k, 0, bit >> 1)
    return floor


@triton.jit
def weigh(
    draw_ptr: tl.tensor, values_ptr: tl.tensor, top: tl.tensor, floor: tl.tensor, pivot: tl.tensor,
    V: tl.constexpr, STEP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The masses of the values from `floor` on, above `pivot` and not."""
    above = tl.zeros((STEP,), tl.float32)
    rest = tl.zeros((STEP,), tl.float32)
    for start in tl.range(0, V, STEP):
        offs = start + tl.arange(0, STEP)
        x = tl.load(values_ptr + offs, offs < V, NEVER)
        mass = tl.where(x >= floor, tl.exp((x - top) * load_float(draw_ptr + 4)), 0)
        above += tl.where(x > pivot, mass, 0)
        rest += tl.where(x > pivot, 0, mass)
    return tl.sum(above), tl.sum(rest)
