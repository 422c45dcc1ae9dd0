"""Describes a whole model for the engine: its embedding, its blocks, its positions and its head."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.program import Gather, Normalize, Op, Projection, Scale, Softcap
from ..torch_compat import is_compiled
from . import attention, reasons
from .decoders import DECODERS, Alibi, Decoder, folder_of
from .describe import Block, Layer, check_unwatched, child, describe_block
from .layers import Layers, UnsupportedError
from .multimodal import LANGUAGE_MODELS, text_uses
from .prepared import prepared
from .reasons import class_name
from .shares import share_of

_PEFT_WRAPPERS = (
    "peft.peft_model.PeftModel",
    "peft.peft_model.PeftModelForCausalLM",
    "peft.tuners.lora.model.LoraModel",
)
_FACTORS = "factors of the queries"


class Description:
    """A whole model as ops.

    Raises UnsupportedError, unless they compute exactly what calling `module` would. `inner` is
    the transformers model within it, and `context` the most tokens that a row may have.
    """

    def __init__(self, module: nn.Module, inner: Any, context: int) -> None:
        self._row, self._base = language_model(inner)
        self._config, self._share = self._base.config, share_of(inner)
        embedding = inner.get_input_embeddings()
        self.like = like = embedding.weight.new_empty(0)  # has the dtype and the device
        layers = Layers(like.dtype, like.device)
        blocks = list(child(self._base, self._row.blocks))[: self._config.num_hidden_layers]
        parts = [part for name, part in module.named_modules() if text_uses(inner, name)]
        _check_wrappers(parts, inner)
        for block in blocks:
            if not hasattr(block, "decoder"):
                raise UnsupportedError(block, "is not patched")
        check_unwatched(parts)
        if not blocks or like.is_meta:
            raise UnsupportedError(inner, "has no blocks, or no weights")

        self._rotary = getattr(self._base, "rotary_emb", None)
        if self._rotary is not None and folder_of(type(self._rotary)) is None:
            raise UnsupportedError(self._rotary, reasons.unknown(self._rotary))
        self._attentions = [child(block, self._row.attention) for block in blocks]
        for own in self._attentions:
            if not hasattr(own, "family"):
                raise UnsupportedError(own, "is not patched")
        self._types: list[str | None] = [None] * len(blocks)
        if self._row.rotary_by_layer_type:
            self._types = self._config.layer_types[: len(blocks)]
        embeddings = self._position_embeddings(1)

        self.start = self._describe_start(embedding, layers)  # from "ids" to "x"
        self.layers = [
            self._describe_layer(block, index, layers, self._tables(index, embeddings), context)
            for index, block in enumerate(blocks)
        ]
        head = layers.linear(inner.get_output_embeddings())
        self.vocabulary: int = head.head_dim
        norm = layers.norm(child(self._base, self._row.norm))
        self.end: list[Op] = [Projection("x", (head,), ("logits",), norm)]
        if cap := self._row.logit_softcap and getattr(self._config, self._row.logit_softcap):
            self.end = [Projection("x", (head,), ("raw",), norm), Softcap("raw", "logits", cap)]
        if self._row.logit_divisor:
            scale = 1 / getattr(self._config, self._row.logit_divisor)
            self.end = [Projection("x", (head,), ("raw",), norm), Scale("raw", "logits", scale)]
        if self._share and self._share.group.rank:  # only rank 0 needs logits
            self.end, self.vocabulary = [Scale("x", "logits")], len(norm.weight)

    def rotary_tables(self, length: int) -> dict[str, Tensor]:
        """[length, any] by name, as the model's own code gives them to a row of that length."""
        embeddings, tables = self._position_embeddings(length), dict[str, Tensor]()
        for index in range(len(self._attentions)):
            tables |= self._tables(index, embeddings)
        if factors := self._attentions[0].family.query_factors:
            positions = torch.arange(length, device=self.like.device)[None]
            tables[_FACTORS] = factors(self._attentions[0], positions).to(self.like.dtype)
        return {name: table[0].contiguous() for name, table in tables.items()}

    def alibi(self, length: int) -> Alibi:
        whole = self._row.alibi(self._base, length, self.like)
        if self._share is None:
            return whole
        heads = self._share.heads
        return Alibi(*(x if x is None else x[heads.start : heads.stop].clone() for x in whole))

    def _position_embeddings(self, length: int) -> dict[str | None, Any]:
        """What the model hands its blocks, by their type."""
        if self._rotary is None:
            return {}
        own = copy.deepcopy(self._rotary, {id(self._config): self._config})  # a call may change it
        positions, found = torch.arange(length, device=self.like.device)[None], {}
        for kind in dict.fromkeys(self._types):
            of_kind = [kind] if kind else []
            own(self.like, positions[:, :1], *of_kind)  # dynamic scaling forgets longer rows
            found[kind] = own(self.like, positions, *of_kind)
        return found

    def _tables(self, index: int, embeddings: dict[str | None, Any]) -> dict[str, Tensor]:
        """A block's cos and sin by name, if it rotates."""
        own, kind = self._attentions[index], self._types[index]
        found = embeddings and own.family.tables(own, {"position_embeddings": embeddings[kind]})
        return dict(zip(_names(kind), found or (), strict=False))

    def _describe_start(self, embedding: Any, layers: Layers) -> list[Op]:
        kind, scale = type(embedding), 1.0
        if kind.__name__.endswith("ScaledWordEmbedding") and folder_of(kind):
            scale = float(embedding.embed_scale.to(self.like.dtype))
        elif kind is not nn.Embedding or embedding.max_norm is not None:
            raise UnsupportedError(embedding, reasons.unknown(embedding))
        if self._row.embedding_scale:
            scale *= getattr(self._base, self._row.embedding_scale)
        ops: list[Op] = [Gather(layers.weight(embedding), "x", "ids", scale)]
        if self._row.embedding_norm:
            ops.append(
                Normalize("x", "x", layers.norm(child(self._base, self._row.embedding_norm)))
            )
        return ops

    def _describe_layer(
        self, module: Any, index: int, layers: Layers, tables: dict[str, Tensor], context: int
    ) -> Layer:
        names = _names(self._types[index]) if tables else None
        block = prepared(module, self.like, _describe, names) or describe_block(
            module, layers, names
        )
        own, family = block.attention, block.attention.family
        function, eager = attention.function_of(own, family)
        if not attention.is_ours(own, family, function, eager, {}, (self.like,)):
            raise UnsupportedError(own, "has another attention function than sdpa or eager")
        is_scaled = family.bias and getattr(own, "beta", 1) != 1
        if not getattr(own, "is_causal", True) or is_scaled:
            raise UnsupportedError(own, "is not causal, or scales its ALiBi")
        if self._row.window:
            window = self._row.window(self._config, index)
        elif (window := getattr(self._config, "sliding_window", None)) and window < context:
            raise UnsupportedError(own, "has a sliding window that only its cache would follow")
        softcap = attention.softcap_of(own, family, eager)
        window = window if window and window < context else None
        factors = _FACTORS if family.query_factors else None
        return Layer(block, getattr(own, family.scale), softcap, window, factors)


def _describe(block: Any, layers: Layers, _: object, names: tuple[str, str] | None) -> Block:
    return describe_block(block, layers, names)


def _names(layer_type: str | None) -> tuple[str, str]:
    return f"cos of {layer_type or 'all'}", f"sin of {layer_type or 'all'}"


def language_model(inner: Any) -> tuple[Decoder, Any]:
    """The row of its family, and the module that has the blocks."""
    kind = type(inner)
    if kind.__name__ in LANGUAGE_MODELS and kind.__module__.startswith("transformers.models."):
        base = child(inner.base_model, LANGUAGE_MODELS[kind.__name__])
        if (folder := folder_of(type(base))) is None:
            raise UnsupportedError(
                base, f"is a {type(base).__name__}, of none of the fused families"
            )
        if DECODERS[folder].logit_divisor:  # some classes apply it, in some versions
            raise UnsupportedError(inner, "may or may not scale its language model's logits")
        return DECODERS[folder]._replace(logit_softcap=None), base
    folder = folder_of(kind)
    if folder is None or type(inner).__name__ != f"{DECODERS[folder].prefix}ForCausalLM":
        raise UnsupportedError(inner, f"is a {type(inner).__name__}, of none of the fused families")
    if folder_of(type(inner.base_model)) != folder:
        raise UnsupportedError(inner.base_model, reasons.unknown(inner.base_model))
    return DECODERS[folder], inner.base_model


def _check_wrappers(parts: list[nn.Module], inner: nn.Module) -> None:
    own = set(parts if parts[0] is inner else inner.modules())
    for part in parts:
        if is_compiled(part):
            raise UnsupportedError(part, "is compiled")
        if part not in own and class_name(part) not in _PEFT_WRAPPERS:
            raise UnsupportedError(part, reasons.unknown(part))
