"""Qwen2 and Qwen3, with experts, and with vision."""

from . import llama
from .record import AttentionModule, Family, Rotary, window_by_layer_type, window_of_model

_NORMED = AttentionModule(norms=("q_norm", "k_norm"))

QWEN2 = Family("qwen2", "Qwen2", llama.block, window=window_by_layer_type)
QWEN3 = Family("qwen3", "Qwen3", llama.block, attention=_NORMED, window=window_by_layer_type)
QWEN3_MOE = Family("qwen3_moe", "Qwen3Moe", llama.block, attention=_NORMED, window=window_of_model)

QWEN2_VL = Family(
    "qwen2_vl",
    "Qwen2VL",
    llama.block,
    attention=AttentionModule(
        parameters="hidden_states attention_mask position_ids cache position_embeddings"
    ),
    rotary=Rotary(axes=3),
    window=window_by_layer_type,
    multimodal_class="Qwen2VLForConditionalGeneration",
    text_class=None,
)
QWEN2_5_VL = QWEN2_VL._replace(
    folder="qwen2_5_vl", prefix="Qwen2_5_VL", multimodal_class="Qwen2_5_VLForConditionalGeneration"
)
QWEN3_VL = Family(
    "qwen3_vl",
    "Qwen3VLText",
    llama.block,
    attention=_NORMED,
    rotary=Rotary(axes=3),
    multimodal_class="Qwen3VLForConditionalGeneration",
    text_class=None,
)
