"""Describes a whole model for the engine: its embedding, its blocks, its positions and its head."""

from typing import Any

from torch import nn

from ...backends.description import Description
from ...backends.program import (
    HIDDEN,
    LAYER_INPUT,
    LAYER_INPUTS,
    LOGITS,
    Attention,
    Gather,
    Op,
    Projection,
    Scale,
    Slice,
    Softcap,
    inputs_of,
)
from ...distributed.share import share_of
from ..families.registry import LanguageModel, attention_of, language_model
from ..multimodal import text_uses
from ..reasons import UnsupportedError, child, reading
from .attention import function_of, has_kernel
from .layers import LayerReader
from .ops import OpBuilder, Place, Value, describe_block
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
    start = _describe_start(language, layers)
    blocks = _describe_blocks(language, layers, positions, context)
    head = layers.linear(model.get_output_embeddings())
    norm = layers.norm(child(language.text_model, language.family.final_norm))
    end = _with_transform(Projection(HIDDEN, (head,), (LOGITS,), norm), language)
    vocabulary = head.head_dim
    if share and share.group.rank:  # only rank 0 needs logits
        end = [Scale(HIDDEN, LOGITS)]
        vocabulary = len(norm.weight)
    return Description(like, vocabulary, start, blocks, end, positions.read, language.aliases)


def _describe_start(language: LanguageModel, layers: LayerReader) -> list[Op]:
    family = language.family
    text_model = language.text_model
    with reading(text_model):
        builder = OpBuilder(text_model, family, layers, Place())
        ops = builder.finish(family.embed(builder, text_model))
        builder = OpBuilder(text_model, family, layers, Place())
        if inputs := family.layer_inputs(builder, text_model, Value(HIDDEN)):
            ops += builder.finish(inputs, LAYER_INPUTS)
    rows = [len(op.x) for op in ops if isinstance(op, Gather)]
    if min(rows) < rows[0]:
        raise UnsupportedError(text_model, "has a second embedding that lacks some tokens")
    if not all(target in range(rows[0]) for target in language.aliases.values()):
        raise UnsupportedError(text_model, "has no pad_token_id within its vocabulary")
    return ops


def _describe_blocks(
    language: LanguageModel, layers: LayerReader, positions: PositionReader, context: int
) -> list[list[Op]]:
    blocks = []
    for index, (block, state) in enumerate(
        zip(language.blocks, _state_names(language), strict=True)
    ):
        place = Place(positions.table_names(index), state, _window(language, index, context))
        ops = describe_block(block, layers, place)
        if LAYER_INPUT in inputs_of(ops):
            width = _layer_input_width(ops)
            ops.insert(0, Slice(LAYER_INPUTS, LAYER_INPUT, index * width, width))
        blocks.append(ops)
    stored = {op.cache for ops in blocks for op in ops if isinstance(op, Projection)}
    for block, ops in zip(language.blocks, blocks, strict=True):
        if any(isinstance(op, Attention) and op.cache not in stored for op in ops):
            raise UnsupportedError(block, "reads keys and values that no block has stored")
    return blocks


def _state_names(language: LanguageModel) -> list[str]:
    """The name of each block's state. A block that reads an earlier one's keys has its name."""
    names = []
    sharing = language.family.attention.shared_keys
    stored: dict[object, str] = {}  # by group
    for index, block in enumerate(language.blocks):
        name = f"state of block {index}"
        if sharing:
            module = attention_of(block, language.family)
            with reading(module):
                group = getattr(module, sharing.group)
                if getattr(module, sharing.reads):
                    name = stored.get(group, name)
                if getattr(module, sharing.stores):
                    stored[group] = name
        names.append(name)
    return names


def _layer_input_width(ops: list[Op]) -> int:
    (reader,) = [op for op in ops if isinstance(op, Projection) and op.x == LAYER_INPUT]
    return reader.segments[0].weight.shape[1]


def _check_patched(block: Any, language: LanguageModel) -> None:
    if getattr(block, "family", None) is not language.family:
        raise UnsupportedError(block, "is not patched")
    attention = attention_of(block, language.family)
    if attention is None and language.family.is_recurrent:
        return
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
