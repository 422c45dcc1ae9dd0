"""Qwen3.5 and Qwen3-Next. Most of their blocks have a Gated DeltaNet in place of attention."""

from typing import Any

from . import llama
from .builder import Builder, Value
from .record import AttentionModule, Family, RMSNorm, Rotary


def _delta_net(b: Builder, module: Any, x: Value) -> Value:
    if hasattr(module, "in_proj_qkvz"):
        return b.delta_net(module, x, [module.in_proj_qkvz, module.in_proj_ba])
    inputs = [module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a]
    return b.delta_net(module, x, inputs)


def _mlp(b: Builder, module: Any, x: Value) -> Value:
    branch = llama.mlp(b, module, x)
    if not hasattr(module, "experts"):
        return branch
    shared = b.gate(llama.mlp(b, module.shared_expert, x), b.linear(module.shared_expert_gate, x))
    return b.add(shared, branch)


def _block(b: Builder, layer: Any, x: Value) -> Value:
    normed = b.norm(layer.input_layernorm, x)
    if layer.block_type == "linear_attention":
        x = b.add(x, _delta_net(b, layer.linear_attn, normed))
    else:
        x = b.add(x, b.attend(layer.self_attn, normed))
    normed = b.norm(layer.post_attention_layernorm, x)
    return b.add(x, _mlp(b, layer.mlp, normed))


QWEN3_NEXT = Family(
    "qwen3_next",
    "Qwen3Next",
    _block,
    norm=RMSNorm(offset=1.0),
    is_recurrent=True,
    can_be_split=False,
    attention=AttentionModule(norms=("q_norm", "k_norm"), has_gate=True),
)
QWEN3_5 = QWEN3_NEXT._replace(
    folder="qwen3_5",
    prefix="Qwen3_5",
    rotary=Rotary(axes=3),
    multimodal_class="Qwen3_5ForConditionalGeneration",
)
QWEN3_5_MOE = QWEN3_5._replace(
    folder="qwen3_5_moe", prefix="Qwen3_5Moe", multimodal_class="Qwen3_5MoeForConditionalGeneration"
)
