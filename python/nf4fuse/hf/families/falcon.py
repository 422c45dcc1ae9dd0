"""Falcon, with rotary or with ALiBi."""

import math
from typing import Any

import torch
from torch import Tensor

from . import gpt_neox
from .builder import Builder, Value
from .record import Alibi, AlibiTerms, Family, Rotary


def _block(b: Builder, layer: Any, x: Value) -> Value:
    config = layer.config
    has_two_norms = config.new_decoder_architecture and config.num_ln_in_parallel_attn == 2
    normed = b.norm(layer.ln_attn if has_two_norms else layer.input_layernorm, x)
    attended = b.add(x, b.attend(layer.self_attention, normed))
    if has_two_norms:
        normed = b.norm(layer.ln_mlp, x)
    elif not (config.new_decoder_architecture or config.parallel_attn):
        normed = b.norm(layer.post_attention_layernorm, attended)
    return b.add(attended, gpt_neox.mlp(b, layer.mlp, normed, layer.mlp.act))


def _alibi(model: Any, positions: int, like: Tensor) -> AlibiTerms:
    """The model's own table: it rounds that to bfloat16 in any dtype, and was trained so."""
    from transformers.models.falcon.modeling_falcon import build_alibi_tensor

    if not model.use_alibi:
        return AlibiTerms()
    mask = like.new_ones((1, positions), dtype=torch.int64)
    table = build_alibi_tensor(mask, model.num_heads, like.dtype)[:, 0]
    return AlibiTerms(bias=table / math.sqrt(model.config.hidden_size // model.num_heads))


FALCON = Family(
    "falcon",
    "Falcon",
    _block,
    returns_pair=True,
    attention=gpt_neox.ATTENTION._replace(
        parameters="hidden_states attention_mask position_ids cache use_cache output_attentions "
        "position_embeddings"
    ),
    # With ALiBi, a call still gets rotary tables, and its mask has the bias.
    rotary=Rotary(applies=lambda module: not module.config.alibi),
    alibi=Alibi(_alibi),
    blocks="h",
    final_norm="ln_f",
)
