"""Finds each layer's cut in a model that has no weights yet, or says why it cannot be split."""

from typing import Any, NamedTuple

import torch
from torch import nn

from .decoders import Decoder
from .describe import child, count_heads
from .describe_model import language_model
from .experts import stack_names
from .layers import Layers, UnsupportedError, refuse_if
from .modules import fused_class
from .reasons import unknown
from .shares import SMALLEST_BLOCK, Cut, Heads, qkv_rows, scaled, shifted, split_evenly, split_heads


class BlockCuts(NamedTuple):
    block: nn.Module
    attention: Any
    heads: Heads
    layers: dict[nn.Module, Cut]


def cuts_of(model: Any, rank: int, count: int) -> list[BlockCuts]:
    """What that rank keeps of each block.

    A model that cannot be split raises ValueError, and the same one on every rank.
    """
    try:
        row, base = language_model(model)
        return [_block_cuts(block, row, rank, count) for block in child(base, row.blocks)]
    except UnsupportedError as error:
        reason = error.explain(model)
        raise ValueError(f"the model cannot be split over {count} ranks: {reason}") from None


def heads_of(attention: Any) -> tuple[int, int, int]:
    """The query heads, the kv heads and their size, of a module that is not patched."""
    family = _fused_class(attention).family
    rows = [child(attention, name).out_features for name in family.qkv]
    return count_heads(attention, family, rows)


def _fused_class(attention: nn.Module) -> Any:
    kind: type = type(attention)
    if (fused := fused_class(kind)) is None:
        raise UnsupportedError(attention, unknown(attention))
    return fused


def _block_cuts(block: Any, row: Decoder, rank: int, count: int) -> BlockCuts:
    attention = child(block, row.attention)
    family = (fused := _fused_class(attention)).family
    if reason := fused.why_code_differs() or (family.why_not and family.why_not(attention)):
        raise UnsupportedError(attention, f"runs stock code: {reason}")
    layers = _mlp_cuts(child(block, row.mlp), row, rank, count)
    refuse_if(attention, family.normalises_all_heads and "has a norm across all heads")

    qkv, out = [child(attention, name) for name in family.qkv], child(attention, family.out)
    H, G, D = heads_of(attention)
    if (shares := split_heads(H, G, D, count)) is None:
        raise UnsupportedError(
            attention,
            f"has {H} heads of {D} and {G} kv heads, which make no {count} shares that are each a "
            f"multiple of {SMALLEST_BLOCK} wide",
        )
    rows = qkv_rows(own := shares[rank], H, G, D, None if qkv[1:] else family.layout)
    layers |= {layer: _by_rows(layer, runs) for layer, runs in zip(qkv, rows, strict=True)}
    layers[out] = Cut((range(out.out_features),), scaled(own.queries, D))
    return BlockCuts(block, attention, own, layers)


def _mlp_cuts(mlp: Any, row: Decoder, rank: int, count: int) -> dict[nn.Module, Cut]:
    refuse_if(mlp, "is a mixture of experts" if any(map(stack_names, mlp.modules())) else None)
    Layers(torch.float32, torch.device("meta")).activation(child(mlp, row.activation))
    down = child(mlp, row.down)
    if (runs := split_evenly(width := down.in_features, 1, count)) is None:
        raise UnsupportedError(
            mlp, f"is {width} wide, which makes no {count} multiples of {SMALLEST_BLOCK}"
        )
    layers = {down: Cut((range(down.out_features),), runs[rank])}
    for up in (child(mlp, name) for name in row.up):  # one weight may hold both gate and up
        halves = range(0, up.out_features, width)
        layers[up] = _by_rows(up, tuple(shifted(runs[rank], first) for first in halves))
    return layers


def _by_rows(layer: Any, rows: tuple[range, ...]) -> Cut:
    if layer.in_features % SMALLEST_BLOCK:
        reason = f"has rows of {layer.in_features}, which is no multiple of {SMALLEST_BLOCK}"
        raise UnsupportedError(layer, reason)
    return Cut(rows, range(layer.in_features))
