"""gpt-oss, whose attention has sinks."""

from typing import Any

from .builder import Builder, Value
from .record import AttentionModule, Family, RMSNorm, Rotary, window_by_layer_type


def _block(b: Builder, layer: Any, x: Value) -> Value:
    normed = b.norm(layer.input_layernorm, x)
    x = b.add(x, b.attend(layer.self_attn, normed))
    normed = b.norm(layer.post_attention_layernorm, x)
    mlp = b.expect(layer.mlp, "MLP")
    return b.add(x, b.experts(mlp.experts, normed, b.route(mlp.router, normed)))


GPT_OSS = Family(
    "gpt_oss",
    "GptOss",
    _block,
    norm=RMSNorm(rounds_once=True),
    can_be_split=False,
    attention=AttentionModule(sinks="sinks"),
    rotary=Rotary(doubled=False),
    window=window_by_layer_type,
)
