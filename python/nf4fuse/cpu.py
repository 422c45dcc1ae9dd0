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
from .scoring import Scoring, checked_length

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
    fields = [_segment(segment, out) for segment, out in zip(segments, outs, strict=True)]
    cos, sin = (_export(rotary.cos), _export(rotary.sin)) if rotary else (None, None)
    interleaved = rotary is not None and rotary.interleaved
    threads = torch.get_num_threads()
    _C.project(_export(x), fields, cos, sin, interleaved, instruction_set(), threads, WINOGRAD)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    out = weight.packed.new_empty(weight.shape, dtype=dtype)
    _C.dequantize(_weight(weight), to_dlpack(out), instruction_set(), torch.get_num_threads())
    return out


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor) -> None:
    scale, length, causal, mask, bias, slopes, window, softcap = scoring
    tensors = map(_export, (q, k, v, out, mask, bias, slopes))
    numbers = causal, window or 0, softcap or 0.0, scale, checked_length(length, k.shape[2])
    _C.attend(*tensors, *numbers, instruction_set(), torch.get_num_threads())


def _segment(segment: Segment, out: Tensor) -> tuple[Any, ...]:
    weight, bias, _, _, *layout, addend, clip, norm = segment
    flat_norm = norm and (_export(norm.weight), _export(norm.bias), *norm[2:])
    return _weight(weight), _export(bias), to_dlpack(out), *layout, _export(addend), clip, flat_norm


def _export(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    # DLPack has no place for the flag with which torch negates a view lazily.
    return to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)


def _weight(weight: NF4Weight) -> tuple[Any, ...]:
    nested = weight._nested and tuple(map(to_dlpack, weight._nested))
    packed, absmax = to_dlpack(weight.packed), to_dlpack(weight.absmax)
    return packed, absmax, *weight.shape, weight.blocksize, nested
