"""The C++ back end's launchers."""

import os
from collections.abc import Sequence
from typing import Any

import torch  # before _C, which must find torch's OpenMP runtime already loaded
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from . import _C
from .nf4 import NF4Weight
from .projection import Rotary, Segment

INSTRUCTION_SETS = _C.instruction_sets()  # those that this CPU runs, best first
WINOGRAD = _C.has_spare_adders()


def instruction_set() -> str:
    name = os.environ.get("NF4FUSE_ISA") or INSTRUCTION_SETS[0]
    if name not in INSTRUCTION_SETS:
        known = ", ".join(INSTRUCTION_SETS)
        raise ValueError(f"NF4FUSE_ISA must be one that this CPU runs ({known}), got {name!r}")
    return name


def project(
    x: Tensor, segments: Sequence[Segment], rotary: Rotary | None, outs: Sequence[Tensor]
) -> None:
    fields = [
        (_weight(weight), None if bias is None else _export(bias), to_dlpack(out), *layout)
        for (weight, bias, _, _, *layout), out in zip(segments, outs, strict=True)
    ]
    cos, sin = (_export(rotary.cos), _export(rotary.sin)) if rotary else (None, None)
    interleaved = rotary is not None and rotary.interleaved
    threads = torch.get_num_threads()
    _C.project(_export(x), fields, cos, sin, interleaved, instruction_set(), threads, WINOGRAD)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    out = weight.packed.new_empty(weight.shape, dtype=dtype)
    _C.dequantize(_weight(weight), to_dlpack(out), instruction_set(), torch.get_num_threads())
    return out


def _export(tensor: Tensor) -> Any:
    # DLPack has no place for the flag with which torch negates a view lazily.
    return to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)


def _weight(weight: NF4Weight) -> tuple[Any, ...]:
    nested = weight._nested and tuple(map(to_dlpack, weight._nested))
    packed, absmax = to_dlpack(weight.packed), to_dlpack(weight.absmax)
    return packed, absmax, *weight.shape, weight.blocksize, nested
