"""Gemma 2 and 3, which have a norm on either side of each branch."""

from typing import Any

from . import llama
from .builder import Builder, Value
from .record import AttentionModule, Family, LogitTransform, RMSNorm, Rotary, window_by_layer_type


def _block(b: Builder, layer: Any, x: Value) -> Value:
    branch = b.attend(layer.self_attn, b.norm(layer.input_layernorm, x))
    x = b.add(x, b.norm(layer.post_attention_layernorm, branch))
    branch = llama.mlp(b, layer.mlp, b.norm(layer.pre_feedforward_layernorm, x))
    return b.add(x, b.norm(layer.post_feedforward_layernorm, branch))


GEMMA2 = Family(
    "gemma2",
    "Gemma2",
    _block,
    norm=RMSNorm(offset=1.0),
    attention=AttentionModule(softcap="attn_logit_softcapping"),
    window=window_by_layer_type,
    logits=lambda config: LogitTransform(softcap=config.final_logit_softcapping),
)
GEMMA3 = GEMMA2._replace(
    folder="gemma3",
    prefix="Gemma3",
    attention=AttentionModule(norms=("q_norm", "k_norm")),  # it has a softcap, and never applies it
    rotary=Rotary(by_layer_type=True),
)
