"""What text needs of a model that also takes images or sound."""

import re
from typing import Any

_OTHER_MEDIA = re.compile("vision|visual|image|video|audio|speech|multi_modal|projector|connector")

# On text alone, these are exactly `lm_head` on their language model, which has this name in their
# base. Others change the positions, the mask or the logits.
LANGUAGE_MODELS = {
    f"{prefix}ForConditionalGeneration": "language_model"
    for prefix in (
        "Gemma3", "InternVL", "Llava", "LlavaNext", "LlavaNextVideo", "LlavaOnevision", "Mistral3",
        "VipLlava",
    )
} | dict.fromkeys(
    ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"), "text_model"
)  # fmt: skip


def is_multimodal(config: Any) -> bool:
    return any(map(_OTHER_MEDIA.search, getattr(config, "sub_configs", ())))


def text_uses(model: Any, name: str) -> bool:
    """Whether text passes the module or the tensor of that name."""
    return not (_OTHER_MEDIA.search(name) and is_multimodal(getattr(model, "config", None)))
