"""The memory that a model needs in NF4, whole or split over devices, from its config alone."""

from typing import Any, NamedTuple

import torch
from torch import nn

from ..engine.paged.pages import Layout
from ..hf.experts import stack_names
from ..hf.families.registry import attention_of, language_model
from ..hf.splitting.cuts import cuts_of, heads_of
from ..hf.splitting.shares import Cut
from ..hf.weights.fitting import nf4_bytes


class Memory(NamedTuple):
    """The bytes that the fullest device needs."""

    weights: int
    cache: int  # of one row


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def needed(model: Any, tokens: int, devices: int) -> Memory:
    """The memory for the model and one row of `tokens`. Raises ValueError if it cannot be split."""
    language = language_model(model)
    family = language.family
    blocks = nn.ModuleList(language.blocks)
    config = language.text_model.config
    windows = [family.window(config, i) if family.window else None for i in range(len(blocks))]
    _, kv_heads, D = heads_of(attention_of(blocks[0], family), family)
    found = []
    for rank in range(devices):
        cuts = cuts_of(model, rank, devices) if devices > 1 else []
        heads = len(cuts[0].heads.kv) if cuts else kv_heads
        layout = Layout(windows, heads, D, torch.empty(0, dtype=model.dtype))
        by_layer = {layer: cut for block in cuts for layer, cut in block.layers.items()}
        weights = _weight_bytes(model, blocks, by_layer)
        found.append(Memory(weights, layout.need(tokens) * layout.page_bytes))
    return max(found, key=sum)


def _weight_bytes(model: Any, blocks: nn.Module, cuts: dict[nn.Module, Cut]) -> int:
    sizes = {parameter: parameter.nbytes for parameter in model.parameters()}
    module: Any
    for module in blocks.modules():
        if cut := cuts.get(module):
            rows, columns = cut.shape
            blocksize = cut.blocksize(module.in_features, 64)
            sizes[module.weight] = nf4_bytes(rows * columns, blocksize)
            if module.bias is not None:
                sizes[module.bias] = rows * module.bias.itemsize
        else:
            for name in ["weight"] if isinstance(module, nn.Linear) else stack_names(module):
                sizes[getattr(module, name)] = nf4_bytes(getattr(module, name).numel(), 64)
    return sum(sizes.values())
