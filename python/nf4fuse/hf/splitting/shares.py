"""The arithmetic of tensor parallelism: which heads, rows and columns each rank gets.

As in Megatron, Q, K, V, gate and up are split by rows, and the two layers that follow them by
columns. A share of an NF4 weight has the checkpoint's own codes and scales.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...nf4 import BLOCK_SIZES, NF4Weight

SMALLEST_BLOCK = BLOCK_SIZES[0]
_USUAL_BLOCK = 64
_COST_OF_SMALL_BLOCKS = 1.11  # they have twice the scales


class Heads(NamedTuple):
    queries: range
    kv: range


class Cut(NamedTuple):
    """The part of an [N, K] weight that one rank keeps."""

    rows: tuple[range, ...]
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.rows)), len(self.columns)

    def of_rows(self, x: Tensor) -> Tensor:
        """A copy of the rows of x that this rank keeps."""
        return torch.cat([x[run.start : run.stop] for run in self.rows])

    def of_floats(self, weight: Tensor) -> Tensor:
        return self.of_rows(weight[:, self.columns.start : self.columns.stop])

    def blocksize(self, K: int, blocksize: int) -> int:
        """The largest with which no block of the share crosses a block of the whole."""
        return math.gcd(blocksize, K, self.columns.start, self.columns.stop)

    def of_nf4(self, weight: NF4Weight) -> NF4Weight:
        """The share, with the same values. Nested scales belong to the whole, and are expanded."""
        N, K = weight.shape
        first, end = (self.columns.start, self.columns.stop)
        size = self.blocksize(K, weight.blocksize)
        device = weight.device
        packed = self.of_rows(weight.packed.view(N, K // 2)[:, first // 2 : end // 2])
        row_starts = self.of_rows(torch.arange(N, device=device))[:, None] * K
        blocks = (row_starts + torch.arange(first, end, size, device=device)) // weight.blocksize
        return NF4Weight(packed, weight._scales(0, len(weight.absmax))[blocks], self.shape, size)


def split_heads(H: int, G: int, D: int, count: int) -> list[Heads] | None:
    """Each rank's heads, or None if they cannot be split. Too few kv heads are repeated."""
    group = H // G
    if runs := split_evenly(G, group * D, count):
        return [Heads(scaled(run, group), run) for run in runs]
    found = []
    for kv in range(G):
        runs = split_evenly(group, D, count * (kv + 1) // G - count * kv // G)
        if not runs:
            return None
        found += [Heads(shifted(run, kv * group), range(kv, kv + 1)) for run in runs]
    return found


def split_evenly(items: int, columns: int, count: int) -> list[range] | None:
    """`count` runs of items that have so many columns each. A run is a whole number of blocks.

    The first are the shortest, since rank 0 also runs the output head.
    """
    choices = []
    for block, cost in ((_USUAL_BLOCK, 1), (SMALLEST_BLOCK, _COST_OF_SMALL_BLOCKS)):
        unit = block // math.gcd(block, columns)
        if items % unit == 0 and 0 < count <= items // unit:
            edges = [items // unit * rank // count * unit for rank in range(count + 1)]
            runs = list(itertools.starmap(range, itertools.pairwise(edges)))
            choices.append((max(map(len, runs)) * cost, runs))
    return min(choices, key=lambda choice: choice[0])[1] if choices else None


def qkv_rows(own: Heads, H: int, G: int, D: int, layout: str | None) -> list[tuple[range, ...]]:
    """A share's rows of each of three weights; or of one, whose `layout` it keeps."""
    if layout is None:
        heads = [[own.queries], [own.kv], [own.kv]]
    elif layout == "concat":
        heads = [[own.queries, shifted(own.kv, H), shifted(own.kv, H + G)]]
    else:
        group = H // G
        heads = [[]]
        for kv in own.kv:
            first = kv * group
            end = (kv + 1) * group
            queries = range(max(first, own.queries.start), min(end, own.queries.stop))
            heads[0] += [shifted(queries, 2 * kv), shifted(range(end, end + 2), 2 * kv)]
    return [tuple(scaled(run, D) for run in runs) for runs in heads]


def shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)


def scaled(run: range, factor: int) -> range:
    return range(run.start * factor, run.stop * factor)
