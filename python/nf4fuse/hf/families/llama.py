"""Llama, whose block serves most families, and SmolLM3."""

from typing import Any

from .builder import Builder, Value
from .record import Family, Rotary, window_by_layer_type


def mlp(b: Builder, module: Any, x: Value) -> Value:
    if hasattr(module, "experts"):
        b.expect(module, "SparseMoeBlock")
        return b.experts(module.experts, x, b.route(module.gate, x))
    return b.mlp(
        module,
        x,
        gate=module.gate_proj,
        up=module.up_proj,
        activation=module.act_fn,
        down=module.down_proj,
    )


def block(b: Builder, layer: Any, x: Value) -> Value:
    normed = b.norm(layer.input_layernorm, x)
    x = b.add(x, b.attend(layer.self_attn, normed))
    normed = b.norm(layer.post_attention_layernorm, x)
    return b.add(x, mlp(b, layer.mlp, normed))


LLAMA = Family("llama", "Llama", block)
SMOLLM3 = Family(
    "smollm3",
    "SmolLM3",
    block,
    rotary=Rotary(applies=lambda module: bool(module.use_rope)),
    window=window_by_layer_type,
)
