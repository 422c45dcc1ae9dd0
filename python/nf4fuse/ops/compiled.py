"""The back end that torch.compile sees: registered ops, which choose the real one when they run.

Eager calls do not come this way, since such an op costs more than a small product does.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends.attention import AttentionOptions, new_output
from ..backends.projection import Norm, Rotary, Segment, new_outputs
from ..checks import check_room, check_storage
from ..nf4 import NestedScales, NF4Weight

# An op takes flat lists. These are how many entries a segment has in each, its weight's first.
_WEIGHT_TENSORS = 5
_WEIGHT_INTS = 3
_TENSORS = _WEIGHT_TENSORS + 4
_INTS = _WEIGHT_INTS + 7
_FLOATS = 3


class Deferred(NamedTuple):
    """Unlike a Backend, it returns its results. torch 2.11 would compile an autograd.Function that
    fills its outputs in place to gradients of zero.
    """

    name: str | None

    def project(
        self, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None
    ) -> list[Tensor]:
        tensors: list[Tensor | None] = []
        ints: list[int] = []
        floats: list[float] = []
        for s in segments:
            norm = s.norm[:5] if s.norm else (None, None, 0.0, 0.0, False)
            norm_weight, norm_bias, eps, offset, centers = norm
            tensors += [*weight_tensors(s.nf4), s.bias, s.addend, norm_weight, norm_bias]
            ints += [*s.weight.shape, s.nf4.blocksize, s.heads, s.head_dim, s.first_row]
            ints += [s.run, s.run_stride, int(s.rotates), int(centers)]
            floats += [s.clip or 0.0, eps, offset]
        return list(_project(x, tensors, ints, floats, *(rotary or (None, None, False)), self.name))

    def dequantize(self, weight: NF4Weight, dtype: torch.dtype) -> Tensor:
        ints = [*weight.shape, weight.blocksize]
        dense: Tensor = _dequantize(weight_tensors(weight), ints, dtype, self.name)
        return dense

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        scale, length, *rest = options  # `_attend` lists them in the same order
        lengths = (length, 0) if isinstance(length, Tensor) else (None, length)
        out: Tensor = _attend(q, k, v, scale, *lengths, *rest, self.name)
        return out


def weight_tensors(weight: NF4Weight) -> list[Tensor | None]:
    return [weight.packed, weight.absmax, *(weight._nested or (None, None, None))]


def weight_from(tensors: Sequence[Any], ints: Sequence[int]) -> NF4Weight:
    packed, absmax, *scales = tensors[:_WEIGHT_TENSORS]
    nested = None if scales[0] is None else NestedScales(*scales)
    return NF4Weight(packed, absmax, (ints[0], ints[1]), ints[2], _nested=nested)


def _segment(tensors: Sequence[Any], ints: Sequence[Any], floats: Sequence[float]) -> Segment:
    bias, addend, norm_weight, norm_bias = tensors[_WEIGHT_TENSORS:_TENSORS]
    heads, head_dim, first_row, run, run_stride, rotates, centers = ints[_WEIGHT_INTS:_INTS]
    clip, eps, offset = floats[:_FLOATS]
    norm = None if norm_weight is None else Norm(norm_weight, norm_bias, eps, offset, bool(centers))
    rows = heads, head_dim, first_row, run, run_stride
    return Segment(
        weight_from(tensors, ints), bias, *rows, bool(rotates), addend, clip or None, norm
    )


def check_storages(*tensors: Tensor | None) -> None:
    """The one check that tracing cannot make."""
    for tensor in tensors:
        if tensor is not None:
            check_storage("an argument", tensor)


@torch.library.custom_op("nf4fuse::project", mutates_args=())
def _project(
    x: Tensor,
    tensors: Sequence[Tensor | None],
    ints: Sequence[int],
    floats: Sequence[float],
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
    backend: str | None,
) -> list[Tensor]:
    check_storages(x, cos, sin, *tensors)
    segments = [
        _segment(tensors[i * _TENSORS :], ints[i * _INTS :], floats[i * _FLOATS :])
        for i in range(len(ints) // _INTS)
    ]
    rotary = None if cos is None or sin is None else Rotary(cos, sin, interleaved)
    outs = new_outputs(x, [(s.heads, s.head_dim) for s in segments])
    if x.numel():
        backends.choose(backend, x).project(x, segments, rotary, outs)
    return outs


@_project.register_fake
def _(x: Tensor, tensors: object, ints: Sequence[int], *_: object) -> list[Tensor]:
    return new_outputs(x, [(ints[i], ints[i + 1]) for i in range(_WEIGHT_INTS, len(ints), _INTS)])


@torch.library.custom_op("nf4fuse::dequantize", mutates_args=())
def _dequantize(
    tensors: Sequence[Tensor | None], ints: Sequence[int], dtype: torch.dtype, backend: str | None
) -> Tensor:
    check_storages(*tensors)
    weight = weight_from(tensors, ints)
    like = weight.packed.new_empty(0, dtype=dtype)
    return backends.choose(backend, like).dequantize(weight, dtype)


@_dequantize.register_fake
def _(tensors: Sequence[Tensor], ints: Sequence[int], dtype: torch.dtype, _: object) -> Tensor:
    return tensors[0].new_empty(ints[:2], dtype=dtype)


@torch.library.custom_op("nf4fuse::attend", mutates_args=())
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    length_tensor: Tensor | None,
    length: int,
    causal: bool,
    mask: Tensor | None,
    bias: Tensor | None,
    slopes: Tensor | None,
    window: int | None,
    softcap: float | None,
    masked_rows_attend_uniformly: bool,
    sinks: Tensor | None,
    backend: str | None,
) -> Tensor:
    check_storages(q, k, v, length_tensor, mask, bias, slopes, sinks)
    keys = length if length_tensor is None else length_tensor
    out = new_output(q)
    options = AttentionOptions(
        scale,
        keys,
        causal,
        mask,
        bias,
        slopes,
        window,
        softcap,
        masked_rows_attend_uniformly,
        sinks,
    )
    backends.choose(backend, q).attend(q, k, v, options, out)
    return out


@_attend.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return new_output(q)


@torch.library.custom_op("nf4fuse::places", mutates_args=())
def places(start: Tensor, tokens: int, capacity: int) -> Tensor:
    """Where new tokens go in a cache. Compiled CPU code would abort the process on a bad index."""
    if start.is_cpu:
        check_room(int(start), tokens, capacity)
    return start + torch.arange(tokens, device=start.device)


@places.register_fake
def _(start: Tensor, tokens: int, capacity: int) -> Tensor:
    return start.new_empty(tokens, dtype=torch.int64)
