"""GPT-NeoX. Falcon and Bloom share its names, which are Megatron's."""

from typing import Any

from torch import nn

from .builder import Builder, Value
from .record import AttentionModule, Family

ATTENTION = AttentionModule(qkv=("query_key_value",), layout="grouped", out="dense")


def mlp(b: Builder, module: Any, x: Value, activation: nn.Module) -> Value:
    up = module.dense_h_to_4h
    return b.mlp(module, x, up=up, activation=activation, down=module.dense_4h_to_h)


def _block(b: Builder, layer: Any, x: Value) -> Value:
    attended = b.add(x, b.attend(layer.attention, b.norm(layer.input_layernorm, x)))
    normed = b.norm(layer.post_attention_layernorm, x if layer.use_parallel_residual else attended)
    return b.add(attended, mlp(b, layer.mlp, normed, layer.mlp.act))


GPT_NEOX = Family(
    "gpt_neox",
    "GPTNeoX",
    _block,
    block_suffix="Layer",
    attention=ATTENTION._replace(
        parameters="hidden_states attention_mask cache position_embeddings", head_dim="head_size"
    ),
    final_norm="final_layer_norm",
)
