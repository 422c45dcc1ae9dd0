"""Causal attention of a flat batch, whose keys and values lie in pages.

A program owns ROWS queries of one sequence and one kv head, as in attention.py. The grid depends on
the buffers' sizes alone, so that a graph can replay it: sequence s has the tiles from
starts[s] * group // ROWS + s on, which is at most one more than it needs.

The host never sees these indices again, so each is clamped before it becomes an address.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .attention import Place, attend_rows
from .portable import await_inputs, bound


class Batch(NamedTuple):
    starts: Tensor
    lengths: Tensor
    table: Tensor


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit(do_not_specialize=["M", "S", "sequences", "table_stride", "pages", "splits"])
def paged_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, bias: tl.tuple, batch: tl.tuple,
    slopes_ptr: tl.tensor, sinks_ptr: tl.tensor, partials_ptr: tl.tensor, scale: tl.tensor,
    M: tl.tensor, S: tl.tensor, sequences: tl.tensor, table_stride: tl.tensor, pages: tl.tensor,
    splits: tl.tensor, HEADS: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Attention on pages. There are M tokens in all, and a sequence has at most S keys."""
    ROWS: tl.constexpr = TILES.rows
    STEP: tl.constexpr = 128
    split, tile = tl.program_id(0) % splits, tl.program_id(0) // splits
    kv_head, tile = tile % HEADS.kv_heads, tile // HEADS.kv_heads

    await_inputs()
    begun = tl.zeros((STEP,), tl.int32)
    for first in tl.range(0, bound(sequences), STEP):
        others = first + tl.arange(0, STEP)
        starts = clamp(tl.load(batch.starts + others, others < sequences, 0), 0, M)
        begun += ((others < sequences) & (starts * HEADS.group // ROWS + others <= tile)).to(
            tl.int32
        )
    sequence = tl.maximum(tl.sum(begun) - 1, 0)
    start = clamp(tl.load(batch.starts + sequence), 0, M)
    tokens = clamp(tl.load(batch.starts + sequence + 1), start, M) - start
    first_row = (tile - start * HEADS.group // ROWS - sequence) * ROWS
    if (first_row >= 0) & (first_row < tokens * HEADS.group):
        length = clamp(tl.load(batch.lengths + sequence), 0, S)
        table = batch.table + sequence.to(tl.int64) * table_stride
        place = Place(
            kv_head.to(tl.int64) * 0, kv_head.to(tl.int64), first_row, start, tokens, length, split,
            table, pages,
        )  # fmt: skip
        attend_rows(
            place, q, k, v, out, None, bias, slopes_ptr, sinks_ptr, partials_ptr, scale, None, M,
            splits, HEADS, TILES,
        )  # fmt: skip
