"""Hands a bitsandbytes layer to the CPU kernels unchecked, where `backends.is_direct` allows."""

from typing import Any

import torch
from torch import Tensor

from .. import bnb, cpu
from ..errors import allocate
from ..nf4 import NestedScales, NF4Weight
from ..projection import whole_segment


def borrow(layer: Any) -> NF4Weight:
    """The tensors of a layer that is known to be NF4, as they are. Only the CPU can take them."""
    packed = layer._parameters["weight"]
    state, nested = packed.quant_state, None
    if bnb.is_repacked(state) or (state.nested and state.offset.dtype is not torch.float32):
        return NF4Weight.from_bitsandbytes(layer)
    if state.nested:
        nested = NestedScales(state.state2.absmax, state.state2.code, state.offset)
    weight = object.__new__(NF4Weight)
    fields = weight.__dict__
    fields["packed"], fields["absmax"], fields["_nested"] = packed, state.absmax, nested
    fields["shape"], fields["blocksize"] = state.shape, state.blocksize
    return weight


def linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    """The weight is a borrowed one, or a float tensor."""
    (B, T, _), N = x.shape, weight.shape[0]
    out = allocate(x, (B, T, N), (T * N, N, 1))
    cpu.project(x, (whole_segment(weight, bias),), None, (out,))
    return out


def bias_of(layer: Any) -> Tensor | None:
    """nn.Module's own look-up is slow."""
    bias: Tensor | None = layer._parameters.get("bias")
    if bias is None and "bias" not in layer._parameters:
        bias = layer.bias
    return bias.float() if bias is not None and bias.dtype is torch.float64 else bias
