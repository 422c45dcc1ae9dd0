"""Gemma 4. Its sizes differ in shared keys, an embedding for each layer, and experts."""

from typing import Any

from . import llama
from .builder import Builder, ModelBuilder, Routing, Value
from .record import (
    AttentionModule,
    Family,
    LogitTransform,
    RMSNorm,
    Rotary,
    SharedKeys,
    window_by_layer_type,
)


def _layer_inputs(b: ModelBuilder, model: Any, x: Value) -> Value | None:
    if not getattr(model, "hidden_size_per_layer_input", 0):
        return None
    projected = b.linear(model.per_layer_model_projection, x)
    projected = b.scale(projected, model.per_layer_model_projection_scale)
    normed = b.norm(model.per_layer_projection_norm, projected)
    both = b.add(b.embed(model.embed_tokens_per_layer), normed)
    return b.scale(both, model.per_layer_input_scale)


def _experts(b: Builder, layer: Any, x: Value) -> Value:
    router = b.expect(layer.router, "Router")
    scaled = b.scale(b.norm(router.norm, x, router.scale), router.scalar_root_size)
    top_k = router.config.top_k_experts
    routing = Routing(b.linear(router.proj, scaled), top_k, scales=router.per_expert_scale)
    return b.experts(layer.experts, b.norm(layer.pre_feedforward_layernorm_2, x), routing)


def _block(b: Builder, layer: Any, x: Value) -> Value:
    branch = b.attend(layer.self_attn, b.norm(layer.input_layernorm, x))
    x = b.add(x, b.norm(layer.post_attention_layernorm, branch))
    branch = llama.mlp(b, layer.mlp, b.norm(layer.pre_feedforward_layernorm, x))
    if getattr(layer, "enable_moe_block", False):
        branch = b.add(
            b.norm(layer.post_feedforward_layernorm_1, branch),
            b.norm(layer.post_feedforward_layernorm_2, _experts(b, layer, x)),
        )
    x = b.add(x, b.norm(layer.post_feedforward_layernorm, branch))
    if getattr(layer, "hidden_size_per_layer_input", 0):
        gate = b.linear(layer.per_layer_input_gate, x)
        branch = b.linear(layer.per_layer_projection, b.layer_input(), gate, layer.act_fn)
        x = b.add(x, b.norm(layer.post_per_layer_input_norm, branch))
    return b.scale(x, layer.layer_scalar)


def _placeholders_as_padding(config: Any) -> dict[int, int]:
    placeholders = config.image_token_id, config.video_token_id, config.audio_token_id
    return dict.fromkeys(placeholders, config.text_config.pad_token_id)


GEMMA4 = Family(
    "gemma4",
    "Gemma4Text",
    _block,
    norm=RMSNorm(rounds_once=True, prefix="Gemma4"),
    can_be_split=False,
    attention=AttentionModule(
        parameters="hidden_states position_embeddings attention_mask shared_kv_states cache",
        norms=("q_norm", "k_norm", "v_norm"),
        shared_keys=SharedKeys(
            "shared_kv_states", "layer_type", "is_kv_shared_layer", "store_full_length_kv"
        ),
    ),
    rotary=Rotary(by_layer_type=True),
    window=window_by_layer_type,
    text_class="Gemma4ForCausalLM",
    multimodal_class="Gemma4ForConditionalGeneration",
    aliases=_placeholders_as_padding,
    layer_inputs=_layer_inputs,
    logits=lambda config: LogitTransform(softcap=config.final_logit_softcapping),
)
GEMMA4_UNIFIED = GEMMA4._replace(
    folder="gemma4_unified",
    prefix="Gemma4UnifiedText",
    norm=RMSNorm(rounds_once=True, prefix="Gemma4Unified"),
    text_class="Gemma4UnifiedForCausalLM",
    multimodal_class="Gemma4UnifiedForConditionalGeneration",
)
