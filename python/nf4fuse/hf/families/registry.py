"""The fused families, and how to find the one of a class or of a whole model."""

from typing import Any, NamedTuple

from torch import nn

from ...torch_compat import children_of
from ..multimodal import LANGUAGE_MODELS
from ..reasons import UnsupportedError, child, stock_class, unknown
from . import (
    bloom,
    falcon,
    gemma,
    gemma4,
    gpt_neox,
    gpt_oss,
    gptj,
    granite,
    llama,
    mistral,
    mpt,
    olmo,
    phi,
    qwen,
    qwen3_5,
)
from .record import Family, LogitTransform

FAMILIES = (
    bloom.BLOOM,
    falcon.FALCON,
    gemma.GEMMA2,
    gemma.GEMMA3,
    gemma4.GEMMA4,
    gemma4.GEMMA4_UNIFIED,
    gpt_neox.GPT_NEOX,
    gpt_oss.GPT_OSS,
    gptj.GPTJ,
    granite.GRANITE,
    llama.LLAMA,
    llama.SMOLLM3,
    mistral.MINISTRAL3,
    mistral.MISTRAL,
    mistral.MIXTRAL,
    mpt.MPT,
    olmo.OLMO2,
    olmo.OLMO3,
    olmo.OLMOE,
    phi.PHI,
    phi.PHI3,
    qwen.QWEN2,
    qwen.QWEN2_5_VL,
    qwen.QWEN2_VL,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
    qwen.QWEN3_VL,
    qwen3_5.QWEN3_5,
    qwen3_5.QWEN3_5_MOE,
    qwen3_5.QWEN3_NEXT,
)
_BY_HOME = {family.home: family for family in FAMILIES}


class LanguageModel(NamedTuple):
    """What a whole model does with text."""

    family: Family
    text_model: Any  # the module that has the blocks
    logits: LogitTransform
    aliases: dict[int, int]  # see Family

    @property
    def blocks(self) -> list[Any]:
        count = self.text_model.config.num_hidden_layers
        return list(child(self.text_model, self.family.blocks))[:count]


def family_of(kind: type) -> Family | None:
    """The family whose code has that class. A subclass has none, as it may compute otherwise."""
    return _BY_HOME.get(stock_class(kind).__module__)


def is_whole_model(kind: type) -> bool:
    """Whether a model of that class is a head on a text model that may be of a fused family."""
    if kind.__name__ in LANGUAGE_MODELS:
        return kind.__module__.startswith("transformers.models.")
    family = family_of(kind)
    return family is not None and kind.__name__ in family.causal_classes


def language_model(model: Any) -> LanguageModel:
    """Raises UnsupportedError for a model of no fused family."""
    kind = type(model)
    if not is_whole_model(kind):
        raise UnsupportedError(model, f"is a {kind.__name__}, of none of the fused families")
    if kind.__name__ in LANGUAGE_MODELS:
        return _wrapped_language_model(model, LANGUAGE_MODELS[kind.__name__])
    family = _BY_HOME[kind.__module__]
    text_model = model.base_model
    aliases = {}
    if kind.__name__ == family.multimodal_class:
        text_model = child(text_model, "language_model")
        aliases = family.aliases(model.config)
    for part in (model.base_model, text_model):
        if family_of(type(part)) is not family:
            raise UnsupportedError(part, unknown(part))
    return LanguageModel(family, text_model, family.logits(text_model.config), aliases)


def _wrapped_language_model(model: Any, name: str) -> LanguageModel:
    text_model = child(model.base_model, name)
    family = family_of(type(text_model))
    if family is None:
        found = type(text_model).__name__
        raise UnsupportedError(text_model, f"is a {found}, of none of the fused families")
    if family.logits(text_model.config).divisor != 1:  # some classes apply it, in some versions
        raise UnsupportedError(model, "may or may not scale its language model's logits")
    return LanguageModel(family, text_model, LogitTransform(), {})


def attention_of(block: nn.Module, family: Family) -> Any:
    """A block's attention module, or None if it has another in its place."""
    name = family.attention_class
    for module in children_of(block).values():
        if stock_class(type(module)).__name__ == name:
            return module
    return None
