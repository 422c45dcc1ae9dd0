"""What text needs of a model that also takes images or sound."""

import functools
import re
from collections.abc import Collection
from typing import Any, NoReturn

_OTHER_MEDIA = re.compile("vision|visual|image|video|audio|speech|multi_modal|projector|connector")
_SCALES = re.compile(r"(?<=\.weight)\..*")

# On text alone, these are exactly `lm_head` on their language model, which has this name in their
# base. Others change the positions, the mask or the logits.
LANGUAGE_MODELS = {
    f"{prefix}ForConditionalGeneration": "language_model"
    for prefix in (
        "Gemma3",
        "InternVL",
        "Llava",
        "LlavaNext",
        "LlavaNextVideo",
        "LlavaOnevision",
        "Mistral3",
        "VipLlava",
    )
} | dict.fromkeys(
    ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"), "text_model"
)


def is_multimodal(config: Any) -> bool:
    return any(map(_OTHER_MEDIA.search, getattr(config, "sub_configs", ())))


def text_uses(model: Any, name: str) -> bool:
    """Whether text passes the module or the tensor of that name."""
    return not (_OTHER_MEDIA.search(name) and is_multimodal(getattr(model, "config", None)))


def mark_absent(model: Any, missing: Collection[str]) -> None:
    """Keeps the random values of parts that the checkpoint lacks from being saved or used."""
    if not (missing := {key for key in missing if not text_uses(model, key)}):
        return
    # An NF4 weight's scales have keys that begin with its own.
    parts = {key for key in model.state_dict() if _SCALES.sub("", key) in missing}
    model._keys_to_ignore_on_save = {*(model._keys_to_ignore_on_save or ()), *parts}
    for path in {key.rpartition(".")[0] for key in missing}:
        if not text_uses(model, path):
            model.get_submodule(path).register_forward_pre_hook(functools.partial(_refuse, path))


def _refuse(path: str, *_: object) -> NoReturn:
    """Pickles name this function."""
    raise ValueError(f"the checkpoint lacks {path}, so this model takes only text")
