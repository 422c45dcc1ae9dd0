"""Bloom, with ALiBi and a norm after its embedding."""

from typing import Any

import torch
from torch import Tensor

from ..reasons import why_watched
from . import gpt_neox
from .builder import Builder, ModelBuilder, Value
from .record import Alibi, AlibiTerms, Arguments, Family


def _embed(b: ModelBuilder, model: Any) -> Value:
    return b.norm(model.word_embeddings_layernorm, b.embed(model.word_embeddings))


def _block(b: Builder, layer: Any, x: Value) -> Value:
    adds_normed = layer.apply_residual_connection_post_layernorm
    normed = b.norm(layer.input_layernorm, x)
    x = b.add(normed if adds_normed else x, b.attend(layer.self_attention, normed))
    normed = b.norm(layer.post_attention_layernorm, x)
    branch = gpt_neox.mlp(b, layer.mlp, normed, layer.mlp.gelu_impl)
    return b.add(normed if adds_normed else x, branch)


def _alibi_of_model(model: Any, positions: int, like: Tensor) -> AlibiTerms:
    """The model's own table, since it rounds that to its dtype."""
    mask = like.new_ones((1, positions), dtype=torch.int64)
    return AlibiTerms(bias=model.build_alibi_tensor(mask, model.num_heads, like.dtype)[:, 0])


def _alibi_of_call(module: Any, arguments: Arguments, keys: int) -> Tensor:
    alibi: Tensor = arguments["alibi"].unflatten(0, (-1, module.num_heads))
    return alibi


def _dropout(module: Any) -> float:
    return float(module.attention_dropout.p) if module.attention_dropout.training else 0.0


def _add_residual(module: Any, arguments: Arguments, out: Tensor) -> Tensor:
    residual: Tensor = arguments["residual"]
    return residual + torch.nn.functional.dropout(out, module.hidden_dropout, module.training)


def _why_not(module: Any) -> str | None:
    if module.slow_but_exact and module.pretraining_tp > 1:
        return "slow_but_exact is set"
    if module.beta != 1:
        return "it scales its ALiBi"
    if type(module.attention_dropout) is not torch.nn.Dropout:
        return f"attention_dropout is a {type(module.attention_dropout).__name__}"
    reason = why_watched(module.attention_dropout)
    return reason and f"attention_dropout {reason}"


BLOOM = Family(
    "bloom",
    "Bloom",
    _block,
    block_suffix="Block",
    returns_pair=True,
    attention=gpt_neox.ATTENTION._replace(
        parameters="hidden_states residual alibi attention_mask cache use_cache output_attentions",
        scale="inv_norm_factor",
        is_always_eager=True,
        dropout=_dropout,
        after=_add_residual,
        why_not=_why_not,
    ),
    rotary=None,
    alibi=Alibi(_alibi_of_model, _alibi_of_call),
    embed=_embed,
    blocks="h",
    final_norm="ln_f",
)
