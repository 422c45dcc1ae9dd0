"""An NF4 weight and its bias as a module, with the state dict of bitsandbytes' Linear4bit."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from . import bnb
from .nf4 import CODES, NestedScales, NF4Weight
from .torch_compat import ModuleWithEntries

_STATE = "weight.quant_state.bitsandbytes__nf4"
_PARTS = ("weight", "weight.absmax", "weight.quant_map", _STATE)
_PLAIN_FORWARDS = (
    "torch.nn.modules.linear",
    "bitsandbytes.nn.modules",
    "nf4fuse.hf.patching.modules",
)
_NESTED_PARTS = ("weight.nested_absmax", "weight.nested_quant_map")


def _as_bits(tensor: Tensor) -> Tensor:
    """Stores floats as integers.

    `Module.to(dtype)` would round a float32 buffer, and leaves one of integers alone.
    """
    return tensor.view(torch.int32) if tensor.dtype is torch.float32 else tensor


def _from_bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.float32) if tensor.dtype is torch.int32 else tensor


class NF4Linear(ModuleWithEntries):
    ENTRIES = (*_PARTS, *_NESTED_PARTS)

    bias: Tensor | None
    packed: Tensor
    absmax: Tensor
    group_absmax: Tensor | None  # this and the next two: NestedScales
    scale_table: Tensor
    scale_offset: Tensor

    def __init__(self, name: str, source: Any) -> None:
        """Shares the bytes of an NF4Weight or a Linear4bit, and quantizes an nn.Linear."""
        super().__init__()
        if isinstance(source, nn.Linear) and type(source).forward.__module__ not in _PLAIN_FORWARDS:
            raise TypeError(
                f"{name} is a {type(source).__name__}, whose own forward would be left out; "
                "copy its weight and bias to an nn.Linear if that is all it computes"
            )
        if isinstance(source, NF4Weight):
            self._hold(source)
        elif bnb.is_adapter(source) or hasattr(getattr(source, "weight", None), "quant_state"):
            self._hold(NF4Weight.from_bitsandbytes(source))
        elif isinstance(source, nn.Linear):
            self._hold(NF4Weight.quantize(source.weight))
        else:
            kinds = "an nn.Linear, a Linear4bit or an NF4Weight"
            raise TypeError(f"{name} must be {kinds}, got {type(source).__name__}")
        bias = getattr(source, "bias", None)
        own = None if bias is None else nn.Parameter(bias.detach().clone(), bias.requires_grad)
        self.register_parameter("bias", own)

    def _hold(self, weight: NF4Weight) -> None:
        self.shape = weight.shape
        self.blocksize = weight.blocksize
        tensors = weight.packed, weight.absmax, *(weight._nested or (None, None, None))
        names = "packed", "absmax", "group_absmax", "scale_table", "scale_offset"
        for name, tensor in zip(names, tensors, strict=True):
            self.register_buffer(
                name, None if tensor is None else _as_bits(tensor), persistent=False
            )

    def nf4(self) -> NF4Weight:
        nested = None
        if self.group_absmax is not None:
            scales = self.group_absmax, self.scale_table, self.scale_offset
            nested = NestedScales(*map(_from_bits, scales))
        absmax = _from_bits(self.absmax)
        return NF4Weight(self.packed, absmax, self.shape, self.blocksize, _nested=nested)

    def extra_repr(self) -> str:
        return f"{self.shape[1]} to {self.shape[0]}, bias={self.bias is not None}"

    def _entries(self) -> dict[str, Tensor]:
        weight = self.nf4()
        facts: dict[str, Any] = {"quant_type": "nf4", "blocksize": self.blocksize}
        facts |= {"dtype": "float32", "shape": self.shape}
        parts = {}
        if weight._nested:
            parts = dict(zip(_NESTED_PARTS, weight._nested[:2], strict=True))
            facts |= {"nested_blocksize": 256, "nested_dtype": "float32"}
            facts["nested_offset"] = weight._nested.offset.item()
        state = torch.tensor(list(json.dumps(facts).encode()), dtype=torch.uint8)
        table = torch.tensor(CODES, dtype=torch.float32, device=weight.device)
        parts |= zip(_PARTS, (weight.packed[:, None], weight.absmax, table, state), strict=True)
        return parts

    def _load_entries(self, entries: dict[str, Tensor], prefix: str, assigns: bool) -> list[str]:
        """Replaces the tensors, since another layer may share them and the format may differ."""
        if not entries:
            return list(_PARTS)
        try:
            weight = _read(entries)
            if weight.shape != self.shape:
                raise ValueError(f"its shape must be {self.shape}, got {weight.shape}")
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot load {prefix}weight as NF4: {cause}") from error
        self._hold(weight if assigns else weight.to(self.packed.device))
        return []


def _read(parts: dict[str, Tensor]) -> NF4Weight:
    facts = json.loads(bytes(parts[_STATE].tolist()))
    packed = parts["weight"].detach().clone().view(torch.uint8)
    absmax = parts["weight.absmax"]
    nested = None
    if "nested_offset" in facts:
        if facts["nested_blocksize"] != 256:
            raise ValueError(f"nested_blocksize must be 256, got {facts['nested_blocksize']}")
        groups, table = (parts[name].clone() for name in _NESTED_PARTS)
        nested = NestedScales(groups, table, groups.new_tensor(facts["nested_offset"]))
    return NF4Weight(packed, absmax.clone(), facts["shape"], facts["blocksize"], _nested=nested)
