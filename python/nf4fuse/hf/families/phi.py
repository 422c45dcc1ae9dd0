"""Phi, whose two branches read the same input, and Phi-3, which joins weights."""

from typing import Any

from .builder import Builder, Value
from .record import AttentionModule, Family, window_of_model


def _phi_block(b: Builder, layer: Any, x: Value) -> Value:
    normed = b.norm(layer.input_layernorm, x)
    x = b.add(x, b.attend(layer.self_attn, normed))
    mlp = layer.mlp
    return b.add(x, b.mlp(mlp, normed, up=mlp.fc1, activation=mlp.activation_fn, down=mlp.fc2))


def _phi3_block(b: Builder, layer: Any, x: Value) -> Value:
    normed = b.norm(layer.input_layernorm, x)
    x = b.add(x, b.attend(layer.self_attn, normed))
    normed = b.norm(layer.post_attention_layernorm, x)
    mlp = layer.mlp
    both = mlp.gate_up_proj
    branch = b.mlp(
        mlp, normed, gate=both, up=both, activation=mlp.activation_fn, down=mlp.down_proj
    )
    return b.add(x, branch)


PHI = Family(
    "phi",
    "Phi",
    _phi_block,
    attention=AttentionModule(out="dense", norms=("q_layernorm", "k_layernorm")),
    final_norm="final_layernorm",
)
PHI3 = Family(
    "phi3",
    "Phi3",
    _phi3_block,
    attention=AttentionModule(qkv=("qkv_proj",)),
    window=window_of_model,
)
