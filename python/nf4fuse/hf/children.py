"""Reads an attention module's children, so that the kernels can compute what calling them would."""

from typing import Any

import torch
from bitsandbytes.nn import Linear4bit
from torch import Tensor, nn

from .. import bnb
from ..projection import Norm
from .plain import why_not_nf4, why_watched

_LORA = "peft.tuners.lora.bnb.Linear4bit"
# The attribute that holds eps, what is added to the weight, and whether the mean is subtracted.
_NORMS = {
    "torch.nn.modules.normalization.LayerNorm": ("eps", 0.0, True),
    "transformers.models.qwen3.modeling_qwen3.Qwen3RMSNorm": ("variance_epsilon", 0.0, False),
    "transformers.models.gemma3.modeling_gemma3.Gemma3RMSNorm": ("eps", 1.0, False),
}
_PLAIN_LINEARS = {
    "bitsandbytes.nn.modules.Linear4bit",
    "bitsandbytes.nn.modules.LinearNF4",
    "nf4fuse.hf.modules.FusedLinear4bit",
    "nf4fuse.hf.modules.FusedLinearNF4",
}


def class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def why_not_plain_lora(wrapper: Any) -> str | None:
    if class_name(wrapper) != _LORA:
        return f"has an adapter that is no plain LoRA on NF4 ({class_name(wrapper)})"
    for name in wrapper.active_adapters:
        if name in wrapper.lora_variant and not wrapper.disable_adapters and not wrapper.merged:
            variant = type(wrapper.lora_variant[name]).__name__
            return f"has an adapter that is no plain LoRA ({variant})"
    return None


def why_projection_is_called(child: Any) -> str | None:
    if not isinstance(child, Linear4bit) and bnb.is_adapter(child):
        if reason := why_not_plain_lora(child) or why_watched(child):
            return reason
        child = child.base_layer
    if reason := why_not_nf4(child) or why_watched(child):
        return reason
    return None if class_name(child) in _PLAIN_LINEARS else _unknown(child)


def why_norm_is_called(child: nn.Module) -> str | None:
    known = class_name(child) in _NORMS and child.weight is not None
    return why_watched(child) if known else _unknown(child)


def read_projection(child: Any, x: Tensor) -> tuple[Linear4bit, Tensor | None]:
    """The NF4 layer, and what its active LoRAs add to its output."""
    if isinstance(child, Linear4bit):
        return child, None
    if child.disable_adapters and child.merged:
        child.unmerge()  # as PEFT's forward does
    total = None
    for name in () if child.disable_adapters or child.merged else child.active_adapters:
        if name in child.lora_A:
            down, up = child.lora_A[name], child.lora_B[name]
            if not torch.is_autocast_enabled():
                x = child._cast_input_dtype(x, down.weight.dtype)
            term = up(down(child.lora_dropout[name](x))) * child.scaling[name]
            total = term if total is None else total + term
    return child.base_layer, total


def read_norm(child: Any) -> Norm | None:
    if child is None:
        return None
    eps, offset, centers = _NORMS[class_name(child)]
    return Norm(child.weight, child.bias if centers else None, getattr(child, eps), offset, centers)


def for_compute(x: Tensor, layer: Any) -> Tensor:
    """A compute dtype of 16 bits is followed. One of 32 needs no cast: all sums are that wide."""
    if layer.compute_dtype in (torch.bfloat16, torch.float16):
        return cast(x, layer.compute_dtype)
    return x.float() if x.dtype is torch.float64 else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


def _unknown(child: nn.Module) -> str:
    return f"is a {type(child).__name__}, which may compute something else"
