"""OLMo 2, OLMo 3 and OLMoE. Their norms of q and k span all heads."""

from typing import Any

from . import llama
from .builder import Builder, Value
from .record import AttentionModule, Family, Rotary, window_by_layer_type

_ATTENTION = AttentionModule(norms=("q_norm", "k_norm"))


def _block(b: Builder, layer: Any, x: Value) -> Value:
    branch = b.attend(layer.self_attn, x)
    x = b.add(x, b.norm(layer.post_attention_layernorm, branch))
    branch = llama.mlp(b, layer.mlp, x)
    return b.add(x, b.norm(layer.post_feedforward_layernorm, branch))


def _why_not_olmoe(module: Any) -> str | None:
    if module.config.clip_qkv is not None:  # it clips after its norms, and the kernels before them
        return "clip_qkv is set"
    if getattr(module.config, "sliding_window", None):  # only some attention functions follow it
        return "sliding_window is set"
    return None


OLMO2 = Family("olmo2", "Olmo2", _block, attention=_ATTENTION)
OLMO3 = Family(
    "olmo3",
    "Olmo3",
    _block,
    attention=_ATTENTION,
    rotary=Rotary(by_layer_type=True),
    window=window_by_layer_type,
)
OLMOE = Family("olmoe", "Olmoe", llama.block, attention=_ATTENTION._replace(why_not=_why_not_olmoe))
