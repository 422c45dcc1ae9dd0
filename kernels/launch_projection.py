"""Launches the projection. Float weights and LoRAs go to the vendor's matrix product."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.projection import LoRA, Norm, Prologue, Rotary, Segment
from ..nf4 import NF4Weight
from . import decode, dropout, product, prologue, scratch, target
from .epilogue import Epilogue
from .queue import Queue
from .segments import Layout
from .tiles import SCRATCH, Tiles, choose, for_finishing, options

KERNELS = {"few": product.few_kernel, "many": product.many_kernel, "ragged": product.ragged_kernel}
_DEQUANTIZE_VALUES = 2048
_NO_PROLOGUE = Prologue()


def project(
    x: Tensor, segments: Sequence[Segment], rotary: Rotary | None, outs: Sequence[Tensor]
) -> None:
    with target.guard(x.device):
        launch(Queue(x.device), x, segments, rotary, outs)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    out = weight.packed.new_empty(weight.shape, dtype=dtype)
    with target.guard(weight.device):
        _dequantize_into(Queue(weight.device), out, weight)
    return out


def launch(
    queue: Queue, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None,
    outs: Sequence[Tensor], steps: Prologue = _NO_PROLOGUE, gate: str | None = None,
) -> None:  # fmt: skip
    """With `gate`, an activation, the first segment gates the second, and they share an output."""
    if any([s.normalises_all_heads or s.raw is not None for s in segments]):
        return _project_and_normalise(queue, x, segments, rotary, outs, steps)
    B, T, K = x.shape
    first = segments[0]
    N = sum([segment.heads * segment.head_dim for segment in segments])
    tiles = SCRATCH
    if isinstance(first.weight, NF4Weight):
        chunk = chunk_of([segment.weight for segment in segments])
        tiles = choose(B * T, N, K, chunk, x.dtype, queue.target)
    is_one_kernel = share_a_kernel(segments)
    has_loras = any([s.loras for s in segments])
    folds_norm = B * T == 1 and tiles.route == "few" and is_one_kernel
    if steps.activation or (steps.norm and (has_loras or not folds_norm)):
        prepared = queue.scratch("prologue", x.shape, x.dtype)
        prologue.launch(queue, x, steps, None, prepared)
        x = prepared
        steps = _NO_PROLOGUE
    x = aligned(queue, x)
    if has_loras:
        segments = _with_loras_as_addends(queue, x, segments)
    if not is_one_kernel:
        for run in _runs_of_one_kernel(segments):
            launch(queue, x, segments[run], rotary, outs[run])
    elif tiles.route == "scratch":
        _through_scratch(queue, x, segments, rotary, outs, gate)
    else:
        _fused(queue, x, segments, rotary, outs, tiles, steps.norm, gate)


def aligned(queue: Queue, x: Tensor) -> Tensor:
    """Asynchronous copies need aligned rows, and x is small beside the weights."""
    return queue.copy("x", x) if x.data_ptr() % 16 else queue.contiguous("x", x)


def chunk_of(weights: Sequence[NF4Weight | Tensor]) -> int | None:
    """The first weight's chunk length; None for floats, or if a row may start off 16 bytes."""
    first = weights[0]
    K = weights[0].shape[1]
    is_off = any([isinstance(w, NF4Weight) and w.packed.data_ptr() % 16 for w in weights])
    if isinstance(first, Tensor) or is_off or K % 32:
        return None
    return decode.chunk_of(K, first.blocksize)


def _project_and_normalise(
    queue: Queue, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None,
    outs: Sequence[Tensor], steps: Prologue,
) -> None:  # fmt: skip
    """Stores the values before a norm, which then is a launch of its own.

    One over all heads needs the rows of many programs, and the backward pass needs those values.
    """
    B, T, _ = x.shape
    bare = list(segments)
    targets = list(outs)
    pending = []
    for i, segment in enumerate(segments):
        y = segment.raw
        if y is None and segment.normalises_all_heads:
            y = queue.scratch(f"all heads {i}", (B, T, segment.heads * segment.head_dim), x.dtype)
        if y is not None:
            bare[i] = segment._replace(rotates=False, norm=None, slots=None, raw=None)
            targets[i] = y.unflatten(2, (segment.heads, -1)).transpose(1, 2)
            pending.append((segment, y, outs[i]))
    launch(queue, x, bare, rotary if any([s.rotates for s in bare]) else None, targets, steps)
    for segment, y, out in pending:
        norm = segment.norm
        if segment.normalises_all_heads:
            normed = queue.scratch("normed heads", y.shape, x.dtype)
            prologue.launch(queue, y, Prologue(norm), None, normed)
            y = normed
            norm = None
        rows = segment.heads, segment.head_dim, 0, segment.heads, 0
        rest = Segment(segment.weight, None, *rows, segment.rotates, norm=norm, slots=segment.slots)
        _finish(queue, x, (y.flatten(0, 1),), [rest], rotary, [out])


def share_a_kernel(segments: Sequence[Segment]) -> bool:
    def format_of(weight: NF4Weight | Tensor) -> Hashable:
        is_dense = isinstance(weight, Tensor)
        return id(weight) if is_dense else (weight.blocksize, weight._nested is None)  # type: ignore[union-attr]

    formats = {(format_of(s.weight), s.clip, s.head_dim) for s in segments}
    norms = {(s.norm.eps, s.norm.offset, s.norm.centers) for s in segments if s.norm}
    return len(formats) == 1 and len(norms) <= 1


def _runs_of_one_kernel(segments: Sequence[Segment]) -> Iterator[slice]:
    first = 0
    for end in range(1, len(segments) + 1):
        if end == len(segments) or not share_a_kernel(segments[first : end + 1]):
            yield slice(first, end)
            first = end


def _with_loras_as_addends(queue: Queue, x: Tensor, segments: Sequence[Segment]) -> list[Segment]:
    """Segments of one weight share their LoRAs, and a layer's LoRAs a dtype."""
    terms: dict[int, Tensor] = {}
    inputs = {x.dtype: x}
    found = []
    for segment in segments:
        if loras := segment.loras:
            if (dtype := loras[0].up.dtype) not in inputs:
                inputs[dtype] = queue.copy("LoRA's input", x, dtype)
            if id(loras) not in terms:
                terms[id(loras)] = _lora_term(queue, f"LoRA {len(terms)}", inputs[dtype], loras)
            addend = terms[id(loras)]
            if segment.addend is not None:
                addend = queue.copy("LoRA and residual", addend, torch.float32)
                queue.call(Tensor.add_, addend, segment.addend)
            segment = segment._replace(addend=addend, loras=())
        found.append(segment)
    return found


def _lora_term(queue: Queue, name: str, x: Tensor, loras: Sequence[LoRA]) -> Tensor:
    B, T, K = x.shape
    term = queue.scratch(name, (B * T, len(loras[0].up)), x.dtype)
    for number, lora in enumerate(loras):
        low = queue.scratch("low rank", (B * T, len(lora.down)), x.dtype)
        queue.call(multiply, dropout.dropped(queue, x.view(B * T, K), lora), lora.down.T, low)
        queue.call(multiply, low, lora.up.T, term, lora.gain, number > 0)
    return term.view(B, T, -1)


def multiply(a: Tensor, b: Tensor, out: Tensor, scale: float = 1, adds: bool = False) -> None:
    """The vendor's matrix product. Autocast leaves a call with `out` alone."""
    torch.addmm(out, a, b, beta=int(adds), alpha=scale, out=out)


def _fused(
    queue: Queue, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None,
    outs: Sequence[Tensor], tiles: Tiles, norm: Norm | None, gate: str | None,
) -> None:  # fmt: skip
    B, T, _ = x.shape
    dtype = tiles.dtype_of_weights(x.dtype, queue.target)
    weights, format = decode.describe([segment.nf4 for segment in segments], dtype, queue.target)
    extra = prologue.describe_norm(queue, norm) if tiles.route == "few" else ()

    def run(layout: Layout, *results: Any) -> None:
        arguments = x, weights, *results, B * T, T, format, layout, tiles, None, None, *extra
        _launch(queue, KERNELS[tiles.route], B * T, layout, tiles, arguments)

    # A norm of heads is a second launch too, as tiles of a whole head would be too few.
    if tiles.splits == 1 and not any([segment.norm for segment in segments]):
        epilogue = Epilogue.of(queue, segments, rotary, outs)
        return run(Layout.of(segments, rotary, gate), epilogue, None, None)
    first_rows, rows = _stacked(segments)
    y = queue.scratch("product", (tiles.splits * B * T, rows), torch.float32)
    products = tuple([y[:, first_rows[segment.weight] :] for segment in segments])
    bare = [segment.bare() for segment in segments]
    run(Layout.of(bare, None), None, products, rows)
    return _finish(queue, x, products, segments, rotary, outs, gate)


def _stacked(segments: Sequence[Segment]) -> tuple[dict[NF4Weight | Tensor, int], int]:
    """With one weight below the other, the first row of each, and the rows in all."""
    first_rows = {}
    rows = 0
    for weight in dict.fromkeys(segment.weight for segment in segments):
        first_rows[weight] = rows
        rows += weight.shape[0]
    return first_rows, rows


def _through_scratch(
    queue: Queue, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None,
    outs: Sequence[Tensor], gate: str | None,
) -> None:  # fmt: skip
    B, T, K = x.shape
    first = segments[0]
    first_rows, rows = _stacked(segments)
    if isinstance(first.weight, Tensor):
        dense = first.weight
    else:
        dense = queue.scratch("dequantized", (rows, K), x.dtype)
        for nf4 in dict.fromkeys(segment.nf4 for segment in segments):
            _dequantize_into(queue, dense[first_rows[nf4] : first_rows[nf4] + nf4.shape[0]], nf4)

    steps = *segments[1:], first.bias, first.addend, first.clip, first.norm, first.slots, rotary
    nothing_follows = all(step is None for step in steps)
    is_alike = outs[0].shape == (B, 1, T, rows) and outs[0].dtype is x.dtype
    direct = nothing_follows and is_alike and outs[0].is_contiguous()
    y = outs[0].view(B * T, rows) if direct else queue.scratch("product", (B * T, rows), x.dtype)
    queue.call(multiply, x.view(B * T, K), dense.T, y)
    if not direct:
        products = tuple([y[:, first_rows[segment.weight] :] for segment in segments])
        _finish(queue, x, products, segments, rotary, outs, gate)


def _finish(
    queue: Queue, x: Tensor, products: tuple[Tensor, ...], segments: Sequence[Segment],
    rotary: Rotary | None, outs: Sequence[Tensor], gate: str | None = None,
) -> None:  # fmt: skip
    B, T, _ = x.shape
    layout = Layout.of(segments, rotary, gate)
    epilogue = Epilogue.of(queue, segments, rotary, outs)
    splits = len(products[0]) // (B * T)
    tiles = for_finishing(splits, layout.slots if layout.has_norm else None)
    arguments = products, epilogue, B * T, T, products[0].stride(0), splits, layout, tiles
    _launch(queue, scratch.finish_kernel, B * T, layout, tiles, arguments)


def _dequantize_into(queue: Queue, out: Tensor, weight: NF4Weight) -> None:
    weights, format = decode.describe([weight], torch.float32, queue.target)
    programs = -(-out.numel() // _DEQUANTIZE_VALUES)
    arguments = out, weights, out.numel(), format, _DEQUANTIZE_VALUES
    queue.launch(scratch.dequantize_kernel, programs, arguments, enable_fp_fusion=False)


def _launch(
    queue: Queue, kernel: Any, M: int, layout: Layout, tiles: Tiles, arguments: tuple[Any, ...]
) -> None:
    programs = -(-M // tiles.tokens) * layout.row_tiles(tiles.rows) * tiles.splits
    # Every fused multiply-add is written out: nested scales and rotary must round twice.
    queue.launch(kernel, programs, arguments, **options(tiles, fuses=False))
