"""Finds a decoder block's parts, if a kernel may stand in for calling each of them."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.activations import SiLUActivation

from .. import bnb
from . import children
from .families import BlockFamily
from .plain import why_watched

_SILUS = (SiLUActivation, nn.SiLU)
_HALVES = (torch.bfloat16, torch.float16)


class Kinds(NamedTuple):
    """The exact classes of a family's parts."""

    attention: type | None
    mlp: type | None
    norm: type | None
    layer: tuple[type, ...]


class Parts(NamedTuple):
    attention: Any
    norms: tuple[Any, Any]
    layers: list[Any]  # Q, K and V; the output; gate and up; down


def find(block: Any, family: BlockFamily, kinds: Kinds, dtype: torch.dtype | None) -> Parts | None:
    """`dtype` is that of the input. None takes the one that the block was made for."""
    try:
        return _find(block._modules, family, kinds, dtype)
    except KeyError:  # a part is no module any more
        return None


def _find(found: Any, family: BlockFamily, kinds: Kinds, dtype: torch.dtype | None) -> Parts | None:
    attention, mlp = found["self_attn"], found["mlp"]
    norms = first, second = found["input_layernorm"], found["post_attention_layernorm"]
    if (type(attention), type(mlp), type(first), type(second)) != (*kinds[:3], kinds.norm):
        return None
    own, inner, names = attention._modules, mlp._modules, attention.family
    layers = [own[name] for name in (*names.qkv, names.out)]
    layers += [inner[name] for name in family.mlp]
    activation, dropouts = inner[family.activation], [found[name] for name in family.dropouts]
    if type(activation) not in _SILUS or not attention.known_code:
        return None
    dtype = dtype or first.weight.dtype
    for layer in layers:
        if type(layer) not in kinds.layer or bnb.why_not_nf4(layer._parameters.get("weight")):
            return None
        if layer.compute_dtype is not dtype and layer.compute_dtype in _HALVES:
            return None
    for norm in norms:
        if getattr(norm._parameters.get("weight"), "dtype", None) is not dtype:
            return None
    for dropout in dropouts:
        if type(dropout) is not nn.Dropout or (dropout.training and dropout.p):
            return None
    if any(children.why_norm_is_called(own[name]) for name in names.norms):
        return None
    if _is_any_watched((mlp, *norms, activation, *dropouts, *layers)):
        return None
    if why_watched(attention, ignore_idle=True):
        return None
    return Parts(attention, norms, layers)


def _is_any_watched(modules: tuple[nn.Module, ...]) -> bool:
    for module in modules:
        state = module.__dict__
        is_odd = state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state
        if is_odd and why_watched(module):
            return True
    return False
