"""From NF4 bytes to numbers, in registers.

The look-up decides the speed: an H100 has time for about six instructions a weight. So 16-bit
weights come from `prmt`, a byte shuffle with the table in its operands. Everywhere else they come
from its plain twin, a load from a table of the same 16 values.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..nf4 import CODES, NF4Weight
from .segments import pick
from .target import Target

# Rounded to 16 bits as they are, the values err to one side, and inputs of one sign (as after a
# ReLU) add that up to 8 times PyTorch's error. So the table holds the values times a gain, which
# was searched for errors that are small and cancel: over normal, heavy-tailed and uniform weights,
# in blocks of every size.
GAINS = {torch.float32: 1.0, torch.bfloat16: 1.287, torch.float16: 1.4587}

# Byte $5 of word $1, and so on to byte $8 of word $4. The selectors leave any loop.
_PICK_PTX = tl.constexpr("""{
.reg .b32 first, second;
mad.lo.u32 first, $6, 16, $5; add.u32 first, first, 0x40;
mad.lo.u32 second, $8, 16, $7; add.u32 second, second, 0x40;
prmt.b32 first, $1, $2, first;
prmt.b32 second, $3, $4, second;
prmt.b32 $0, first, second, 0x5410;
}""")


class Format(NamedTuple):
    """How a launch's weights are stored and decoded, as compile-time constants."""

    K: int
    chunk: int  # 64 or 32: the flat weight is counted in chunks, each within one block
    block_shift: int  # a block is 2^block_shift chunks
    gain: float
    ptx: str | None  # None for the plain twin


class Weights(NamedTuple):
    """Pointers. Tuples have one entry a segment; the last three are None for plain scales."""

    levels: Tensor | None  # the plain twin's table
    packed: tuple[Tensor, ...]
    absmax: tuple[Tensor, ...]
    group_absmax: tuple[Tensor, ...] | None = None
    scale_table: tuple[Tensor, ...] | None = None
    scale_offset: tuple[Tensor, ...] | None = None


def describe(
    weights: Sequence[NF4Weight], dtype: torch.dtype, target: Target
) -> tuple[Weights, Format]:
    """The arguments that decode weights of one format to `dtype`. float32 is exact."""
    first = weights[0]
    format = _format(first.shape[1], first.blocksize, dtype, target)
    levels = None if format.ptx else _levels(dtype, first.device)
    fields = [(weight.packed, weight.absmax, *(weight._nested or ())) for weight in weights]
    return Weights(levels, *zip(*fields, strict=True)), format


@functools.cache
def _format(K: int, blocksize: int, dtype: torch.dtype, target: Target) -> Format:
    chunk = 64 if K % 64 == 0 and blocksize >= 64 else 32
    inline = target.backend == "cuda" and target.has_tensor_cores(dtype)
    block_shift = (blocksize // chunk).bit_length() - 1
    return Format(K, chunk, block_shift, GAINS[dtype], _decode_ptx(dtype) if inline else None)


@functools.cache
def _levels(dtype: torch.dtype, device: torch.device) -> Tensor:
    levels = torch.tensor(CODES, dtype=torch.float64, device="cpu") * GAINS[dtype]
    return levels.to(dtype).to(device)


def _decode_ptx(dtype: torch.dtype) -> str:
    """PTX from four bytes ($4) to four pairs of 16-bit weights ($0 to $3), in 21 instructions.

    `prmt` picks four of eight bytes by four nibbles. So the low and the high bytes of the values
    are each looked up twice, among codes 0-7 and 8-15, and each nibble's top bit chooses.
    """
    planes = _levels(dtype, torch.device("cpu")).view(torch.uint8).view(16, 2).T
    words = [hex(int.from_bytes(bytes(four), "little")) for four in planes.reshape(8, 4).tolist()]
    lines = [
        ".reg .b32 zero, t<4>, index, shifted, upper, a, b, low, high",
        # A zero that ptxas cannot see through; else it reloads a constant before every prmt.
        "mov.u32 zero, %lanemask_lt",
        "shr.u32 zero, zero, 31",
        *(f"xor.b32 t{i}, zero, {words[2 * i]}" for i in range(4)),
        "and.b32 index, $4, 0x77777777",
        "shl.b32 shifted, $4, 4",
    ]
    for half, top_bits in enumerate(("0xD9C8", "0xFBEA")):
        if half:
            lines.append("shr.u32 index, index, 16")
        lines.append(f"prmt.b32 upper, shifted, $4, {top_bits}")  # 0xFF where a code is 8 or more
        for plane, i in (("low", 0), ("high", 2)):
            lines.append(f"prmt.b32 a, t{i}, {words[2 * i + 1]}, index")
            lines.append(f"prmt.b32 b, t{i + 1}, {words[2 * i + 3]}, index")
            lines.append(f"lop3.b32 {plane}, upper, b, a, 0xCA")  # upper ? b : a
        lines.append(f"prmt.b32 ${2 * half}, low, high, 0x4051")
        lines.append(f"prmt.b32 ${2 * half + 1}, low, high, 0x6273")
    return "{\n" + ";\n".join(lines) + ";\n}"


@triton.jit
def decode(
    packed: tl.tensor, weights: tl.tuple, dtype: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """[..., n] bytes to [..., n, 2] values, times FORMAT.gain and not yet scaled."""
    if FORMAT.ptx is None:
        first = tl.load(weights.levels + (packed >> 4).to(tl.int32))
        second = tl.load(weights.levels + (packed & 15).to(tl.int32))
    else:
        # Keep to one operand: with a table passed in, the weights detour through shared memory.
        pairs = tl.inline_asm_elementwise(FORMAT.ptx, "=r,=r,=r,=r,r", [packed], tl.int32, True, 4)
        first = pairs.to(tl.int16).to(dtype, bitcast=True)
        second = (pairs >> 16).to(tl.int16).to(dtype, bitcast=True)
    return tl.join(first, second)


@triton.jit
def bytes_of(words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """[rows, n] words as [rows, 4 * n] bytes.

    `wgmma` gives each thread every fourth byte. Read as bytes, they would be copied to shared
    memory four at a time, and read from it one by one.
    """
    zeros = tl.full(words.shape, 0, tl.int32)  # any other source of 0 to 3 hides the layout
    places = tl.join(tl.join(zeros, zeros + 2), tl.join(zeros + 1, zeros + 3))
    places = tl.reshape(places, (words.shape[0], words.shape[1], 4))
    if FORMAT.ptx is not None:
        found = tl.inline_asm_elementwise(
            _PICK_PTX, "=r,r,r,r,r,r,r,r,r", [words[:, :, None], places], tl.uint8, True, 4
        )
    else:
        found = (words[:, :, None] >> 8 * places).to(tl.uint8)
    return tl.reshape(found, (words.shape[0], 4 * words.shape[1]))


@triton.jit
def load_absmax(
    weights: tl.tuple, segment: tl.tensor, chunks: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """What is stored for some chunks of the flat weight: scales or, if nested, their codes."""
    blocks = chunks >> FORMAT.block_shift
    return tl.load(pick(weights.absmax, segment) + blocks, mask=mask, other=0)


@triton.jit
def to_scales(
    absmax: tl.tensor, weights: tl.tuple, segment: tl.tensor, chunks: tl.tensor, mask: tl.tensor,
    FORMAT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The float32 scales, from what `load_absmax` gave. Where the mask is false they are finite."""
    if weights.scale_table is not None:
        groups = chunks >> (FORMAT.block_shift + 8)
        factors = tl.load(pick(weights.group_absmax, segment) + groups, mask=mask, other=0)
        levels = tl.load(pick(weights.scale_table, segment) + absmax.to(tl.int32))
        # Two roundings, as in bitsandbytes: every launch turns contraction off.
        absmax = levels * factors + tl.load(pick(weights.scale_offset, segment))
    return absmax


@triton.jit
def load_scales(
    weights: tl.tuple, segment: tl.tensor, chunks: tl.tensor, mask: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    absmax = load_absmax(weights, segment, chunks, mask, FORMAT)
    return to_scales(absmax, weights, segment, chunks, mask, FORMAT)


@triton.jit
def step_scales(
    ahead: tl.tensor, weights: tl.tuple, segment: tl.tensor, chunks: tl.tensor, mask: tl.tensor,
    later: tl.tensor, later_mask: tl.tensor, FORMAT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """In a loop: the scales of `chunks`, and the `ahead` of the next step, which takes `later`.

    Triton cannot copy single bytes asynchronously. So nested codes are loaded a step ahead by
    hand, or every step would wait for memory. The first `ahead` comes from `load_absmax`.
    """
    if weights.scale_table is None:
        scales = load_absmax(weights, segment, chunks, mask, FORMAT)
    else:
        scales = to_scales(ahead, weights, segment, chunks, mask, FORMAT)
        ahead = load_absmax(weights, segment, later, later_mask, FORMAT)
    return scales, ahead
