"""The memory that a model needs in NF4, whole or split over devices, from its config alone."""

from typing import Any, NamedTuple

import torch
from torch import nn

from ..engine.paged.pool import Layout
from ..hf.cuts import cuts_of, heads_of
from ..hf.describe import child
from ..hf.describe_model import language_model
from ..hf.experts import stack_names
from ..hf.fitting import nf4_bytes
from ..hf.shares import Cut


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
    row, base = language_model(model)
    blocks = child(base, row.blocks)
    windows = [row.window(model.config, i) if row.window else None for i in range(len(blocks))]
    _, kv_heads, D = heads_of(child(blocks[0], row.attention))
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
