"""The memory that a model needs in NF4, whole or split over devices, from its config alone."""

from typing import Any, NamedTuple

import torch
from torch import nn

from ..backends.delta_net import DeltaRule
from ..backends.description import State
from ..backends.program import PagedState
from ..engine.paged.pages import Layout
from ..hf.experts import stack_names
from ..hf.families.registry import LanguageModel, attention_of, language_model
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
    blocks = nn.ModuleList(language.blocks)
    found = []
    for rank in range(devices):
        cuts = cuts_of(model, rank, devices) if devices > 1 else []
        states = _states(language, len(cuts[0].heads.kv) if cuts else None)
        layout = Layout(states, torch.empty(0, dtype=model.dtype))
        by_layer = {layer: cut for block in cuts for layer, cut in block.layers.items()}
        weights = _weight_bytes(model, blocks, by_layer)
        found.append(Memory(weights, layout.need(tokens) * layout.page_bytes))
    return max(found, key=sum)


def _states(language: LanguageModel, own_heads: int | None) -> list[State]:
    """What the blocks keep between steps. `own_heads` are the kv heads of a rank's share.

    The engine takes these from the model's ops, which a model without weights does not have.
    """
    family = language.family
    config = language.text_model.config
    states: list[State] = []
    for index, block in enumerate(language.blocks):
        attention = attention_of(block, family)
        if attention is None:
            states.append(_delta_rule(block.linear_attn).state(str(index)))
        elif not family.attention.reads_shared_keys(attention):
            _, heads, D = heads_of(attention, family)
            window = family.window(config, index) if family.window else None
            states.append(PagedState(str(index), own_heads or heads, D, window))
    return states


def _delta_rule(module: Any) -> DeltaRule:
    weights = module.conv1d.weight, module.A_log, module.dt_bias
    return DeltaRule(*weights, module.num_k_heads, module.head_k_dim, module.head_v_dim)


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
