"""Finds each layer's cut in a model that has no weights yet, or says why it cannot be split."""

from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ..description.attention import count_heads
from ..description.layers import LayerReader
from ..families.builder import Builder, Value
from ..families.record import Family
from ..families.registry import language_model
from ..patching.modules import fused_class
from ..reasons import UnsupportedError, child, reading, unknown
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
        language = language_model(model)
        if not language.family.can_be_split:
            name = type(model).__name__
            raise UnsupportedError(model, f"is a {name}, whose family has no tensor parallelism")
        if not language.family.text_class:  # `try_family` needs one
            raise UnsupportedError(model, f"is a {type(model).__name__}, which also takes images")
        return [_Cutter(language.family, rank, count).follow(block) for block in language.blocks]
    except UnsupportedError as error:
        reason = error.explain(model)
        raise ValueError(f"the model cannot be split over {count} ranks: {reason}") from None


def heads_of(attention: Any, family: Family) -> tuple[int, int, int]:
    """The query heads, the kv heads and their size, of an unpatched module with its own keys."""
    parts = family.attention
    rows = [child(attention, name).out_features for name in parts.layers(attention)]
    if parts.has_gate:
        rows[0] //= 2
    if len(rows) == 2:  # K serves as V
        rows.append(rows[1])
    return count_heads(attention, parts, rows)


class _Cutter:
    """Cuts one block's layers. It has no values, and only the steps that such families take."""

    def __init__(self, family: Family, rank: int, count: int) -> None:
        self._family = family
        self._rank = rank
        self._count = count
        self._layers: dict[nn.Module, Cut] = {}
        self._attention: tuple[Any, Heads] | None = None

    def follow(self, block: nn.Module) -> BlockCuts:
        with reading(block):
            self._family.block(cast(Builder, self), block, None)
        assert self._attention
        return BlockCuts(block, *self._attention, self._layers)

    def attend(self, module: Any, x: Value) -> None:
        parts = self._family.attention
        kind: type = type(module)
        if (fused := fused_class(kind)) is None:
            raise UnsupportedError(module, unknown(module))
        if reason := fused.why_code_differs() or parts.why_not(module):
            raise UnsupportedError(module, f"runs stock code: {reason}")
        H, G, D = heads_of(module, self._family)
        norms = [getattr(module, name) for name in parts.norms if hasattr(module, name)]
        if any(norm.weight.shape != (D,) for norm in norms):
            raise UnsupportedError(module, "has a norm across all heads")
        if (shares := split_heads(H, G, D, self._count)) is None:
            raise UnsupportedError(
                module,
                f"has {H} heads of {D} and {G} kv heads, which make no {self._count} shares that "
                f"are each a multiple of {SMALLEST_BLOCK} wide",
            )
        own = shares[self._rank]
        qkv = [child(module, name) for name in parts.qkv]
        rows = qkv_rows(own, H, G, D, parts.layout if len(qkv) == 1 else None)
        for layer, runs in zip(qkv, rows, strict=True):
            self._layers[layer] = _by_rows(layer, runs)
        out = child(module, parts.out)
        self._layers[out] = Cut((range(out.out_features),), scaled(own.queries, D))
        self._attention = module, own

    def mlp(
        self,
        module: nn.Module,
        x: Value,
        *,
        up: Any,
        activation: nn.Module,
        down: Any,
        gate: Any = None,
    ) -> None:
        LayerReader(torch.float32, torch.device("meta")).activation(activation)
        width = down.in_features
        if (runs := split_evenly(width, 1, self._count)) is None:
            reason = f"is {width} wide, which makes no {self._count} multiples of {SMALLEST_BLOCK}"
            raise UnsupportedError(module, reason)
        own = runs[self._rank]
        self._layers[down] = Cut((range(down.out_features),), own)
        for layer in (up,) if gate is None else (gate, up):
            halves = range(0, layer.out_features, width)  # one weight may hold both gate and up
            self._layers[layer] = _by_rows(layer, tuple(shifted(own, first) for first in halves))

    def expect(self, module: nn.Module, suffix: str) -> None:
        """These families expect nothing but a SparseMoeBlock."""
        raise UnsupportedError(module, "is a mixture of experts")

    # Every rank does these whole.
    def norm(self, module: nn.Module, x: Value) -> None: ...

    def scale(self, x: Value, factor: float) -> None: ...

    def add(self, residual: Value, branch: Value) -> None: ...


def _by_rows(layer: Any, rows: tuple[range, ...]) -> Cut:
    if layer.in_features % SMALLEST_BLOCK:
        reason = f"has rows of {layer.in_features}, which is no multiple of {SMALLEST_BLOCK}"
        raise UnsupportedError(layer, reason)
    return Cut(rows, range(layer.in_features))
