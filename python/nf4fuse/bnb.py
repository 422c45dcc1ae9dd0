"""Reads a bitsandbytes `Linear4bit` by its attributes, without importing bitsandbytes."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from .torch_compat import without_subclasses

_REPACK_ROWS = 32


def is_adapter(layer: Any) -> bool:
    """Whether it is one of PEFT's wrappers."""
    return hasattr(type(layer), "get_base_layer")


def why_unreadable(layer: Any) -> str | None:
    """None if the layer holds an NF4 weight; else the cause, and what to do."""
    if is_adapter(layer):
        return "it is an adapter's wrapper, whose weight leaves the adapter out"
    return why_not_nf4(getattr(layer, "weight", None))


def why_not_nf4(weight: Any) -> str | None:
    state = getattr(weight, "quant_state", None)
    if state is None:
        return "its weight is not quantized; a Linear4bit quantizes when moved with .to(device)"
    if state.quant_type != "nf4":
        return f"its weight is {state.quant_type.upper()}; quantize with bnb_4bit_quant_type='nf4'"
    if state.nested and state.state2.blocksize != 256:
        return f"its nested scales have blocks of {state.state2.blocksize}, not 256"
    return None


def tensors_of(weight: Any) -> list[Tensor]:
    """A Params4bit's codes and then its scales, as it holds them."""
    state = weight.quant_state
    nested = [state.state2.absmax, state.state2.code, state.offset] if state.nested else []
    return [weight, state.absmax, *nested]


def is_repacked(state: Any) -> bool:
    return bool(state.absmax.ndim == 2)


def may_decode_wrongly(layer: Any) -> bool:
    """With AVX-512, bitsandbytes takes the wrong scales where a block spans two rows."""
    return bool(layer.weight.is_cpu and layer.in_features % layer.weight.quant_state.blocksize)


def read(layer: Any) -> Any:
    """The layer's Params4bit, in the standard layout."""
    if reason := why_unreadable(layer):
        raise ValueError(f"cannot read this {type(layer).__name__} as an NF4 Linear4bit: {reason}")
    weight = layer.weight
    state = weight.quant_state
    if is_repacked(state):
        _undo_repack(weight, state)
    return weight


def bytes_of(weight: Any) -> Tensor:
    """A Params4bit's own, flat."""
    with without_subclasses():
        packed: Tensor = weight.reshape(-1)
    if packed.dtype is torch.uint8:
        return packed
    # quant_storage presents the same bytes as floats, the last of which may be padded.
    size = (math.prod(weight.quant_state.shape) + 1) // 2
    is_padded = len(packed) == -(-size // packed.itemsize)
    return packed.view(torch.uint8)[: size if is_padded else None]


def _undo_repack(weight: Any, state: Any) -> None:
    """Restores a weight that bitsandbytes has rearranged, as it does on CPUs with AVX512-BF16.

    Its own inverse restores the bytes and leaves the scales transposed, so a 2-D absmax is the
    sign of both states.
    """
    if vars(state).get("packing_format_for_cpu"):
        # [row tile][column pair] holds the 64 codes of [row][column of the pair]: the first 32
        # in the low nibbles of 32 bytes, the others in the high ones.
        rows, columns = state.shape
        tiles = weight.data.view(rows // _REPACK_ROWS, columns // 2, _REPACK_ROWS)
        codes = torch.cat([tiles & 15, tiles >> 4], -1)
        packed = (codes[..., 0::2] << 4 | codes[..., 1::2]).transpose(1, 2)
        storage = vars(state).get("original_storage_type") or torch.uint8
        weight.data = packed.reshape(state.original_qshape).view(storage)
        state.dtype = state.original_dtype
        state.packing_format_for_cpu = False
    state.absmax = state.absmax.T.reshape(-1).float()
    state.state2 = state.offset = None
    warnings.warn(
        "bitsandbytes had repacked an NF4 layer for its own CPU kernel. The layout is restored, "
        "but its scales stay rounded to bfloat16 (an error of about 2e-3). Patch before the "
        "first forward pass to avoid that.",
        stacklevel=1,
    )
