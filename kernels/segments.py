"""Which rows of which segment a program owns.

A segment's output channels are numbered as slots, head by head, so that slots 2j and 2j + 1 of a
head are its rotary pair j. A program owns consecutive slots, and so both halves of each rotation.
Rows are contiguous along K, which makes any choice of rows as cheap to read as any other.

Where the first segment gates the second, a program owns the same slots of both, in turns. Its
`segment` is then a vector, with an entry for each row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..backends.projection import Rotary, Segment
from .portable import select

CLAMPED = "clamped"


class Layout(NamedTuple):
    """A launch's segments, as compile-time constants. Tuples have one entry a segment."""

    head_dim: int
    slots: int  # a head
    pairs: int  # that rotate
    interleaved: bool
    heads: tuple[int, ...]
    first_row: tuple[int, ...]
    run: tuple[int, ...]
    run_stride: tuple[int, ...]
    rotates: int  # a bit for each segment
    has_bias: int
    has_addend: int
    has_norm: int
    has_norm_bias: int
    is_paged: int
    clip: float | None
    activation: str | None  # of a gate
    eps: float | None = None  # of the norm
    offset: float | None = None
    centers: bool | None = None
    row_step: int = 1  # between a head's neighbouring channels
    alpha: float | None = None  # of a ClampedGate, whose `activation` is CLAMPED
    limit: float | None = None

    @classmethod
    def of(
        cls, segments: Sequence[Segment], rotary: Rotary | None, gate: str | None = None
    ) -> "Layout":
        """`gate` is the activation with which the first segment gates the second."""
        pairs, interleaved = (rotary.cos.shape[-1], rotary.interleaved) if rotary else (0, True)
        D = segments[0].head_dim
        norm = next((s.norm for s in segments if s.norm), None)
        slots = max(2, 1 << (D - 1).bit_length()) if norm else D + D % 2
        rows = zip(*[(s.heads, s.first_row, s.run, s.run_stride) for s in segments], strict=True)
        present = [_bits([t is not None for t in each]) for each in optional_tensors(segments)]
        first = segments[0]
        steps = _bits([s.rotates for s in segments]), *present, first.clip, gate
        of_norm = (norm.eps, norm.offset, norm.centers) if norm else ()
        return cls(D, slots, pairs, interleaved, *rows, *steps, *of_norm)  # type: ignore[arg-type]

    def row_tiles(self, rows: int) -> int:
        if self.activation:
            return -(-2 * self.slots // rows)
        return sum([-(-heads * self.slots // rows) for heads in self.heads])


def optional_tensors(segments: Sequence[Segment]) -> list[tuple[Tensor | None, ...]]:
    """The segments' biases, addends, norm weights, norm biases and slots in a paged cache."""
    norms = [(s.norm.weight, s.norm.bias) if s.norm else (None, None) for s in segments]
    rows = [(s.bias, s.addend, *norm, s.slots) for s, norm in zip(segments, norms, strict=True)]
    return list(zip(*rows, strict=True))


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
        chosen = select(segment == i, values[i], chosen)
    return chosen


@triton.jit
def locate(M: tl.tensor, LAYOUT: tl.constexpr, TILES: tl.constexpr) -> tl.tuple:
    """This program's segment, its [TOKENS] tokens, its [ROWS] slots, and its share of K."""
    TOKENS: tl.constexpr = TILES.tokens
    ROWS: tl.constexpr = TILES.rows
    split, tile = tl.program_id(0) % TILES.splits, tl.program_id(0) // TILES.splits
    # Neighbours in the grid share their weights, which the second then finds in L2.
    token_tiles = tl.cdiv(M, TOKENS)
    tokens, tile = tile % token_tiles * TOKENS + tl.arange(0, TOKENS), tile // token_tiles
    if LAYOUT.activation is not None:
        segment, slots = tl.arange(0, ROWS) % 2, (tile * ROWS + tl.arange(0, ROWS)) // 2
    else:
        segment = 0
        for i in tl.static_range(len(LAYOUT.heads) - 1):
            tiles = (LAYOUT.heads[i] * LAYOUT.slots + ROWS - 1) // ROWS
            later = (segment == i) & (tile >= tiles)
            tile = tl.where(later, tile - tiles, tile)
            segment = tl.where(later, i + 1, segment)
        slots = tile * ROWS + tl.arange(0, ROWS)
    return segment, tokens, slots, split


@triton.jit
def channels(segment: tl.tensor, slots: tl.tensor, LAYOUT: tl.constexpr) -> tl.tuple:
    """Each slot's head, its place in the head, and whether it exists."""
    head, dim = slots // LAYOUT.slots, slots % LAYOUT.slots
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
        row = start + head % LAYOUT.run[i] * LAYOUT.head_dim + dim * LAYOUT.row_step
        rows = tl.where(live & (segment == i), row, rows)
    return rows
