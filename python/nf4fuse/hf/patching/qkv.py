"""An attention module's queries, keys and values on the checked route."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import bnb
from ...backends.projection import Norm, Segment, whole_segment
from ...cache import project_through
from ...checks import FLOAT_DTYPES, check_tensor
from ...nf4 import NF4Weight
from ...ops.projection import check_operand, check_projection, describe_rotary, to_kernel_dtype
from ...torch_compat import children_of
from ..description import layers
from ..description.attention import read_qkv
from .caches import ModelCache


def project_checked(
    module: Any, hidden: Tensor, tables: Sequence[Tensor] | None, cache: ModelCache | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Projects through the public ops' checks, so that autograd and torch.compile can follow."""
    x = for_product(hidden, nf4_layer(module))
    check_tensor("x", x, FLOAT_DTYPES)
    if x.ndim != 3:
        raise ValueError(f"x must have shape [batch, tokens, hidden], got {tuple(x.shape)}")
    segments = read_qkv(module, _LiveReader(hidden, x), rotates=tables is not None)
    rotary = None
    if tables is not None:
        settings = module.family.rotary
        pairs = tables[0].shape[-1] // (2 if settings.doubled else 1)
        cos, sin = (to_kernel_dtype(x, table[..., :pairs]) for table in tables)
        rotary = describe_rotary(x, segments[0].head_dim, cos, sin, 2 * pairs, settings.interleaved)
    q, (k, v, _) = project_through(cache, x, segments, rotary, None)
    return layers.cast(q, hidden.dtype), layers.cast(k, hidden.dtype), layers.cast(v, hidden.dtype)


def nf4_layer(module: Any) -> Any:
    """The layer of an attention module that decides the dtype of its projection."""
    layer = children_of(module)[module.family.attention.qkv[-1]]
    return layer.base_layer if bnb.is_adapter(layer) else layer


def for_product(x: Tensor, layer: Any) -> Tensor:
    return layers.cast(x, product_dtype(x, layer))


def product_dtype(x: Tensor, layer: Any) -> torch.dtype:
    """The dtype of an NF4 layer's product. One of 32 bits needs no cast: all sums are that wide.

    In training, float32 follows autocast as it does in bitsandbytes. Otherwise the backward pass,
    and on a GPU the forward pass too, would go without the 16-bit units.
    """
    if layer.compute_dtype in layers.HALVES:
        half: torch.dtype = layer.compute_dtype
        return half
    dtype = torch.float32 if x.dtype is torch.float64 else x.dtype
    if dtype is torch.float32 and (layer.training or torch.is_grad_enabled()):
        return layers.autocast_dtype(x.device) or dtype
    return dtype


class _LiveReader:
    """Reads layers for one call, as tensors that carry their gradients.

    `hidden` is the module's input, and x the same in the dtype of the product.
    """

    def __init__(self, hidden: Tensor, x: Tensor) -> None:
        self._hidden = hidden
        self._x = x
        # LoRAs keep their input for the backward pass, so those of Q, K and V share its casts.
        self._casts: dict[torch.dtype, Tensor] = {}

    def linear(self, module: Any) -> Segment:
        addend = None
        if bnb.is_adapter(module):
            addend = self._lora_term(module)
            module = module.base_layer
        x = self._x
        weight = NF4Weight.from_bitsandbytes(module)
        bias = to_kernel_dtype(x, module.bias)
        check_projection(x, weight, bias, "")
        check_operand("an adapter's output", addend, (*x.shape[:2], weight.shape[0]), x)
        return whole_segment(weight, bias)._replace(addend=addend)

    def norm(self, module: Any, *, width: int = 0) -> Norm:
        norm = layers.read_norm(module)
        shape = (norm.weight.numel(),)
        check_operand("a norm's weight", norm.weight, shape, self._x)
        check_operand("a norm's bias", norm.bias, shape, self._x)
        return norm

    def _lora_term(self, wrapper: Any) -> Tensor | None:
        """What its active LoRAs add to the layer's output."""
        x = self._hidden
        total = None
        for name in layers.active_loras(wrapper):
            down = wrapper.lora_A[name]
            up = wrapper.lora_B[name]
            if not torch.is_autocast_enabled():
                dtype = down.weight.dtype
                x = wrapper._cast_input_dtype(self._casts.get(dtype, x), dtype)
                self._casts[dtype] = x
            term = up(down(wrapper.lora_dropout[name](x))) * wrapper.scaling[name]
            total = term if total is None else total + term
        return total
