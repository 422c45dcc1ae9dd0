"""A model's rotary tables and ALiBi, as its own code computes them."""

import copy
from typing import Any

import torch
from torch import Tensor

from ...backends.description import Positions
from ...distributed.share import Share
from ..families.record import AlibiTerms
from ..families.registry import LanguageModel, attention_of, family_of
from ..reasons import UnsupportedError, child, unknown
from .ops import QUERY_FACTORS


class PositionReader:
    def __init__(self, language: LanguageModel, like: Tensor, share: Share | None) -> None:
        self._family = language.family
        self._text_model = language.text_model
        self._like = like
        self._share = share
        self._attentions = [attention_of(block, self._family) for block in language.blocks]
        self._layer_types: list[str | None] = [None] * len(self._attentions)
        if rotary := self._family.rotary:
            embedding = child(self._text_model, "rotary_emb")
            if family_of(type(embedding)) is None:
                raise UnsupportedError(embedding, unknown(embedding))
            if rotary.by_layer_type:
                self._layer_types = self._text_model.config.layer_types[: len(self._attentions)]
        self._rotates = [tables is not None for tables in self._rotary_tables(1)]

    def table_names(self, index: int) -> tuple[str, str] | None:
        """The names of a block's cos and sin, if it rotates."""
        layer_type = self._layer_types[index] or "all"
        return (f"cos of {layer_type}", f"sin of {layer_type}") if self._rotates[index] else None

    def read(self, length: int) -> Positions:
        """What the model computes for a row of that length."""
        tables: dict[str, Tensor] = {}
        for index, own in enumerate(self._rotary_tables(length)):
            tables.update(zip(self.table_names(index) or (), own or (), strict=True))
        rotary = self._family.rotary
        if rotary and rotary.query_factors:
            factors = rotary.query_factors(self._attentions[0], self._positions(length))
            tables[QUERY_FACTORS] = factors.to(self._like.dtype)
        rows = {name: table[0].contiguous() for name, table in tables.items()}
        return Positions(rows, *self._alibi(length))

    def _positions(self, length: int) -> Tensor:
        return torch.arange(length, device=self._like.device)[None]

    def _rotary_tables(self, length: int) -> list[tuple[Tensor, Tensor] | None]:
        """Each block's cos and sin, as [1, length, any]."""
        rotary = self._family.rotary
        if rotary is None:
            return [None] * len(self._attentions)
        config = self._text_model.config
        # A call may change the module's frequencies.
        embedding = copy.deepcopy(self._text_model.rotary_emb, {id(config): config})
        positions = self._positions(length)
        if rotary.axes > 1:
            positions = positions.expand(rotary.axes, 1, length)
        by_type: dict[str | None, Any] = {}
        for layer_type in dict.fromkeys(self._layer_types):
            of_type = [layer_type] if layer_type else []
            embedding(self._like, positions[..., :1], *of_type)  # dynamic scaling forgets long rows
            by_type[layer_type] = embedding(self._like, positions, *of_type)
        pairs = zip(self._attentions, self._layer_types, strict=True)
        return [rotary.tables(attention, by_type[layer_type]) for attention, layer_type in pairs]

    def _alibi(self, length: int) -> AlibiTerms:
        if self._family.alibi is None:
            return AlibiTerms()
        whole = self._family.alibi.of_model(self._text_model, length, self._like)
        if self._share is None:
            return whole
        heads = slice(self._share.heads.start, self._share.heads.stop)
        return AlibiTerms(*(None if terms is None else terms[heads].clone() for terms in whole))
