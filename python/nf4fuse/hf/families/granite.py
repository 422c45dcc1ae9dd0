"""Granite: a Llama that scales its embedding, its branches and its logits."""

from typing import Any

from . import llama
from .builder import Builder, ModelBuilder, Value
from .record import Family, LogitTransform


def _embed(b: ModelBuilder, model: Any) -> Value:
    return b.embed(model.embed_tokens, model.embedding_multiplier)


def _block(b: Builder, layer: Any, x: Value) -> Value:
    branch = b.attend(layer.self_attn, b.norm(layer.input_layernorm, x))
    x = b.add(x, b.scale(branch, layer.residual_multiplier))
    branch = llama.mlp(b, layer.mlp, b.norm(layer.post_attention_layernorm, x))
    return b.add(x, b.scale(branch, layer.residual_multiplier))


GRANITE = Family(
    "granite",
    "Granite",
    _block,
    embed=_embed,
    logits=lambda config: LogitTransform(divisor=config.logits_scaling),
)
