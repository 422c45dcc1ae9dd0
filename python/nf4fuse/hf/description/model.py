"""Describes a whole model for the engine: its embedding, its blocks, its positions and its head."""

from typing import Any

from torch import nn

from ...backends.description import Description
from ...backends.program import HIDDEN, LOGITS, Op, Projection, Scale, Softcap
from ...distributed.share import share_of
from ..families.registry import LanguageModel, attention_of, language_model
from ..multimodal import text_uses
from ..reasons import UnsupportedError, child, reading
from .attention import function_of, has_kernel
from .layers import LayerReader
from .ops import OpBuilder, Place, describe_block
from .positions import PositionReader
from .watchers import check_unwatched


def text_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that text passes, with the model itself first."""
    return [module for name, module in model.named_modules() if text_uses(model, name)]


def describe_model(model: Any, layers: LayerReader, context: int) -> Description:
    """A patched transformers model as ops, for rows of up to `context` tokens.

    Raises UnsupportedError, unless they compute exactly what calling it would. The description
    holds the model's parts, and not the model itself.
    """
    language = language_model(model)
    like = model.get_input_embeddings().weight.new_empty(0)
    if not language.blocks or like.is_meta:
        raise UnsupportedError(model, "has no blocks, or no weights")
    for block in language.blocks:
        _check_patched(block, language)
    check_unwatched(text_modules(model), layers.trains)

    share = share_of(model)
    positions = PositionReader(language, like, share)
    start = OpBuilder(language.family, layers, Place())
    with reading(language.text_model):
        embedded = language.family.embed(start, language.text_model)
    blocks = []
    for index, block in enumerate(language.blocks):
        window = _window(language, index, context)
        place = Place(positions.table_names(index), f"keys and values {index}", window)
        blocks.append(describe_block(block, layers, place))
    head = layers.linear(model.get_output_embeddings())
    norm = layers.norm(child(language.text_model, language.family.final_norm))
    end = _with_transform(Projection(HIDDEN, (head,), (LOGITS,), norm), language)
    vocabulary = head.head_dim
    if share and share.group.rank:  # only rank 0 needs logits
        end = [Scale(HIDDEN, LOGITS)]
        vocabulary = len(norm.weight)
    return Description(like, vocabulary, start.finish(embedded), blocks, end, positions.read)


def _check_patched(block: Any, language: LanguageModel) -> None:
    if getattr(block, "family", None) is not language.family:
        raise UnsupportedError(block, "is not patched")
    attention = attention_of(block, language.family)
    if attention is None:
        raise UnsupportedError(block, f"has no {language.family.attention_class}")
    if not hasattr(attention, "family"):
        raise UnsupportedError(attention, "is not patched")
    if reason := attention.why_code_differs():  # older code may have no attention function
        raise UnsupportedError(attention, f"runs stock code: {reason}")
    if not has_kernel(attention, function_of(attention)):
        raise UnsupportedError(attention, "has another attention function than sdpa or eager")
    if not getattr(attention, "is_causal", True):
        raise UnsupportedError(attention, "is not causal")


def _window(language: LanguageModel, index: int, context: int) -> int | None:
    """A block's sliding window, if a row can be longer."""
    config = language.text_model.config
    of_family = language.family.window
    window = of_family(config, index) if of_family else getattr(config, "sliding_window", None)
    if not window or window >= context:
        return None
    if not of_family:
        attention = attention_of(language.blocks[index], language.family)
        raise UnsupportedError(attention, "has a sliding window that only its cache would follow")
    return window


def _with_transform(head: Projection, language: LanguageModel) -> list[Op]:
    divisor, softcap = language.logits
    if divisor == 1 and not softcap:
        return [head]
    ops: list[Op] = [head._replace(outs=("raw logits",))]
    if divisor != 1:
        ops.append(Scale("raw logits", "raw logits" if softcap else LOGITS, 1 / divisor))
    if softcap:
        ops.append(Softcap("raw logits", LOGITS, softcap))
    return ops
