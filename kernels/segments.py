"""Which rows of which segment a program owns.

A segment's output channels are numbered as slots, head by head, so that slots 2j and 2j + 1 of a
head are its rotary pair j. A program owns consecutive slots, and so both halves of each rotation.
Rows are contiguous along K, which makes any choice of rows as cheap to read as any other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ..projection import Rotary, Segment


class Layout(NamedTuple):
    """A launch's segments, as compile-time constants. Tuples have one entry a segment."""

    head_dim: int
    pairs: int  # that rotate
    interleaved: bool
    heads: tuple[int, ...]
    first_row: tuple[int, ...]
    run: tuple[int, ...]
    run_stride: tuple[int, ...]
    rotates: int  # a bit for each segment
    has_bias: int

    @classmethod
    def of(cls, segments: Sequence[Segment], rotary: Rotary | None) -> "Layout":
        _, biases, heads, head_dims, first_row, run, stride, rotates = zip(*segments, strict=True)
        pairs, interleaved = (rotary.cos.shape[-1], rotary.interleaved) if rotary else (0, True)
        flags = _bits(rotates), _bits([bias is not None for bias in biases])
        return cls(head_dims[0], pairs, interleaved, heads, first_row, run, stride, *flags)

    def row_tiles(self, rows: int) -> int:
        slots = self.head_dim + self.head_dim % 2
        return sum([-(-heads * slots // rows) for heads in self.heads])


def _bits(flags: Sequence[bool]) -> int:
    return sum([flag << i for i, flag in enumerate(flags)])


@triton.jit
def only_if(BITS: tl.constexpr, segment: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The mask, or all false if the segment's bit is clear."""
    return tl.where((1 << segment) & BITS != 0, mask, False)


@triton.jit
def pick(values: tl.tuple, segment: tl.tensor) -> tl.tensor:
    """values[segment], for an index that is known only at run time."""
    chosen = values[0]
    for i in tl.static_range(1, len(values)):
        chosen = tl.where(segment == i, values[i], chosen)
    return chosen


@triton.jit
def locate(
    M: tl.tensor, LAYOUT: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """This program's segment, its [TOKENS] tokens, and its [ROWS] slots."""
    SLOTS: tl.constexpr = LAYOUT.head_dim + LAYOUT.head_dim % 2
    # Neighbours in the grid share their weights, which the second then finds in L2.
    token_tiles = tl.cdiv(M, TOKENS)
    tokens = tl.program_id(0) % token_tiles * TOKENS + tl.arange(0, TOKENS)
    tile = tl.program_id(0) // token_tiles
    segment = 0
    for i in tl.static_range(len(LAYOUT.heads) - 1):
        tiles = (LAYOUT.heads[i] * SLOTS + ROWS - 1) // ROWS
        later = (segment == i) & (tile >= tiles)
        tile = tl.where(later, tile - tiles, tile)
        segment = tl.where(later, i + 1, segment)
    return segment, tokens, tile * ROWS + tl.arange(0, ROWS)


@triton.jit
def channels(segment: tl.tensor, slots: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Each slot's head, its place in the head, and whether it exists."""
    SLOTS: tl.constexpr = LAYOUT.head_dim + LAYOUT.head_dim % 2
    head, dim = slots // SLOTS, slots % SLOTS
    heads = 0
    for i in tl.static_range(len(LAYOUT.heads)):  # Triton 3.6 cannot pass constants to `pick`
        heads = tl.where(segment == i, LAYOUT.heads[i], heads)
    live = (head < heads) & (dim < LAYOUT.head_dim)
    if not LAYOUT.interleaved:
        dim = tl.where(dim < 2 * LAYOUT.pairs, dim // 2 + dim % 2 * LAYOUT.pairs, dim)
    return head, dim, live


@triton.jit
def weight_rows(segment: tl.tensor, slots: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Each slot's row. Slots past the end get row 0, so that the loops need no mask for them."""
    head, dim, live = channels(segment, slots, LAYOUT)
    rows = tl.zeros_like(slots)
    for i in tl.static_range(len(LAYOUT.heads)):
        start = LAYOUT.first_row[i] + head // LAYOUT.run[i] * LAYOUT.run_stride[i]
        row = start + head % LAYOUT.run[i] * LAYOUT.head_dim + dim
        rows = tl.where(live & (segment == i), row, rows)
    return rows
