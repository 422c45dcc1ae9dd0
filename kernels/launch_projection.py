"""Launches the projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..eager import without_autocast
from ..nf4 import NF4Weight
from ..projection import Prologue, Rotary, Segment
from . import decode, product, scratch, target
from .epilogue import Epilogue
from .prologue import prepare
from .segments import Layout
from .tiles import SCRATCH, Tiles, choose, for_heads, options

_KERNELS = {"few": product.few_kernel, "many": product.many_kernel, "ragged": product.ragged_kernel}
_DEQUANTIZE_VALUES = 2048


def project(
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    outs: Sequence[Tensor],
    prologue: Prologue | None = None,
) -> None:
    if prologue:
        x = prepare(x, prologue)
    B, T, K = x.shape
    device = x.device
    gpu = target.current(device)
    tiles = choose(B * T, K, x.dtype, gpu)
    # Asynchronous copies need aligned rows, and x is small beside the weights.
    if not x.is_contiguous() or x.data_ptr() % 16 or x.is_neg():
        x = x.clone(memory_format=torch.contiguous_format)
    if not _share_a_kernel(segments):
        for segment, out in zip(segments, outs, strict=True):
            project(x, [segment], rotary, [out])
        return
    with target.guard(device):
        if tiles.route == "scratch":
            _through_scratch(x, segments, rotary, outs)
        elif any(segment.norm for segment in segments):
            _fused_then_norm(x, segments, rotary, outs, tiles, gpu)
        else:
            _fused(x, segments, rotary, outs, tiles, gpu)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    out = weight.packed.new_empty(weight.shape, dtype=dtype)
    with target.guard(weight.device):
        _dequantize_into(out, weight)
    return out


def _share_a_kernel(segments: Sequence[Segment]) -> bool:
    formats = {(s.weight.blocksize, s.weight._nested is None, s.clip) for s in segments}
    return len(formats) == 1 and len({s.norm[2:] for s in segments if s.norm}) <= 1


def _fused(
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    outs: Sequence[Tensor],
    tiles: Tiles,
    gpu: target.Target,
) -> None:
    B, T, _ = x.shape
    narrow = gpu.has_tensor_cores(x.dtype) and tiles.route != "ragged"
    dtype = x.dtype if narrow else torch.float32
    weights, format = decode.describe([segment.weight for segment in segments], dtype, gpu)
    layout, epilogue = Layout.of(segments, rotary), Epilogue.of(segments, rotary, outs)
    _launch(_KERNELS[tiles.route], B * T, layout, tiles, x, weights, epilogue, B * T, T, format)


def _fused_then_norm(
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    outs: Sequence[Tensor],
    tiles: Tiles,
    gpu: target.Target,
) -> None:
    """Tiles of a whole head would leave most of a GPU idle, so the norm is a second launch."""
    heads = [segment.heads for segment in segments]
    y = x.new_empty((*x.shape[:2], sum(heads), segments[0].head_dim))
    products = y.transpose(1, 2).split(heads, 1)
    _fused(x, [s._replace(rotates=False, norm=None) for s in segments], None, products, tiles, gpu)
    rest = [
        Segment(s.weight, None, s.heads, s.head_dim, 0, s.heads, 0, s.rotates, norm=s.norm)
        for s in segments
    ]
    _finish(products, y.stride(1), rest, rotary, outs)


def _through_scratch(
    x: Tensor, segments: Sequence[Segment], rotary: Rotary | None, outs: Sequence[Tensor]
) -> None:
    B, T, K = x.shape
    first_rows, rows = {}, 0
    for weight in dict.fromkeys(segment.weight for segment in segments):
        first_rows[weight] = rows
        rows += weight.shape[0]
    dense = x.new_empty((rows, K))
    for weight, start in first_rows.items():
        _dequantize_into(dense[start : start + weight.shape[0]], weight)

    first = segments[0]
    steps = *segments[1:], first.bias, first.addend, first.clip, first.norm, rotary
    nothing_follows = all(step is None for step in steps)
    direct = nothing_follows and outs[0].shape == (B, 1, T, rows) and outs[0].is_contiguous()
    y = outs[0].view(B * T, rows) if direct else x.new_empty((B * T, rows))
    with without_autocast(x.device):
        torch.mm(x.view(B * T, K), dense.T, out=y)
    if not direct:
        products = tuple([y[:, first_rows[segment.weight] :] for segment in segments])
        _finish(products, rows, segments, rotary, outs)


def _finish(
    products: tuple[Tensor, ...],
    stride: int,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    outs: Sequence[Tensor],
) -> None:
    B, _, T, _ = outs[0].shape
    layout, epilogue = Layout.of(segments, rotary), Epilogue.of(segments, rotary, outs)
    tiles = for_heads(layout.slots) if layout.has_norm else SCRATCH
    _launch(scratch.finish_kernel, B * T, layout, tiles, products, epilogue, B * T, T, stride)


def _dequantize_into(out: Tensor, weight: NF4Weight) -> None:
    weights, format = decode.describe([weight], torch.float32, target.current(out.device))
    grid = (-(-out.numel() // _DEQUANTIZE_VALUES),)
    arguments = out, weights, out.numel(), format, _DEQUANTIZE_VALUES
    scratch.dequantize_kernel[grid](*arguments, enable_fp_fusion=False)


def _launch(kernel: Any, M: int, layout: Layout, tiles: Tiles, *arguments: object) -> None:
    grid = (-(-M // tiles.tokens) * layout.row_tiles(tiles.rows),)
    # Every fused multiply-add is written out: nested scales and rotary must round twice.
    kernel[grid](*arguments, layout, tiles, **options(tiles, fuses=False))
