"""Launches attention, on contiguous keys or on pages."""

import contextlib
import functools
from collections.abc import Hashable

import torch
from torch import Tensor

from .. import _C
from ..backends import reference
from ..backends.attention import WIDEST_GPU_HEAD, AttentionOptions
from ..backends.program import PAGE_TOKENS, Attention, FlatBatch
from ..errors import warn_of_reference
from . import attention, paged, target, tiles
from .attention import Heads, Strided
from .portable import opaque
from .queue import Queue, Recorder, Workspace, replay
from .rebinding import AmbiguousError, Rebindable

_LENGTH = attention.attention_kernel.arg_names.index("S")


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor) -> None:
    B, _, T, D = q.shape
    if D > WIDEST_GPU_HEAD:
        warn_of_reference(f"the attention kernel takes heads up to {WIDEST_GPU_HEAD}, got {D}")
        return reference.attend(q, k, v, options, out)
    if not B * T:
        return None
    extras = options.mask, options.bias, options.slopes, options.sinks
    is_plain = all([extra is None for extra in extras]) and type(options.length) is int
    if is_plain and B * T <= tiles.FUSED_TOKENS and (key := _C.layouts((q, out), (k, v))):
        return _replay(key, q, k, v, options, out)
    with target.guard(q.device):
        return _launch(Queue(q.device), q, k, v, options, out)


def _replay(
    layouts: bytes, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor
) -> None:
    """A decode step has the last one's launches, with another length: nothing specializes on it."""
    scale, length, causal, _, _, _, window, softcap, masked_rows_attend_uniformly, _ = options
    assert isinstance(length, int)
    settings = scale, causal, window, softcap, masked_rows_attend_uniformly
    if kept := _recordings(target.driver(), layouts, settings):
        return replay(kept[0].bind((q, k, v, out, length), q.device), q.device)
    recorder = Recorder(workspace := Workspace(q.device))
    room = object()
    with target.guard(q.device):
        _launch(recorder, q, k, v, options, out)
    first, *others = recorder.works
    arguments = *first.arguments[:_LENGTH], room, *first.arguments[_LENGTH + 1 :]
    works = [first._replace(arguments=arguments), *others]
    with contextlib.suppress(AmbiguousError):
        kept.append(Rebindable(works, (q, k, v, out, room), workspace.buffers))
    return None


@functools.lru_cache(64)
def _recordings(*key: Hashable) -> list[Rebindable]:
    return []


def _launch(
    queue: Queue, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor
) -> None:
    B, H, T, _ = q.shape
    G = k.shape[1]
    length = options.length
    mask, floor = mask_and_floor(options.mask)
    bias = options.bias
    length_tensor, S = (length, k.shape[2]) if isinstance(length, Tensor) else (None, length)

    rows = T * H // G
    heads = heads_of(
        q, G, options, options.causal, floor, options.masked_rows_attend_uniformly, None
    )
    offsets = (mask is not None) + (bias is not None)
    tile = tiles.for_attention(rows, heads.width, offsets, False, q.dtype, queue.target)
    programs = B * G * -(-rows // tile.rows)
    splits = tiles.key_splits(programs, T, queue.target)
    partials = _partials(queue, q, splits, heads)
    tensors = *map(strided, (q, k, v, out)), by_key(mask), by_key(bias)
    by_head = options.slopes, sinks_of(queue, options)
    arguments = *tensors, *by_head, length_tensor, partials, options.scale, T, S, splits
    kernel = attention.attention_kernel
    keywords = tiles.options(tile, fuses=True)
    queue.launch(kernel, programs * splits, (*arguments, heads, tile), **keywords)
    if partials is not None:
        _merge(queue, partials, out, heads)


def launch_paged(queue: Queue, q: Tensor, op: Attention, batch: FlatBatch, out: Tensor) -> None:
    """Launches a flat batch's attention. Nothing here depends on what the batch's tensors hold."""
    _, H, M, _ = q.shape
    pages, G, _, _ = op.pages.keys.shape
    count, width = batch.table.shape
    heads = heads_of(q, G, op, True, None, False, PAGE_TOKENS)
    tokens = max(M - count, 0) + 1  # the most of one sequence, where all have some
    rows = tokens * H // G
    offsets = int(op.bias is not None)
    tile = tiles.for_attention(rows, heads.width, offsets, True, q.dtype, queue.target)
    programs = G * (M * H // G // tile.rows + count)
    S = width * PAGE_TOKENS
    splits = tiles.key_splits(programs, tokens, queue.target)
    partials = _partials(queue, q, splits, heads)
    bias = None
    if op.bias is not None:
        bias = by_key(op.bias[None, :, None])
        S = min(S, op.bias.shape[1])
    tensors = [strided(x) for x in (q, op.pages.keys, op.pages.values, out)]
    arguments = (
        *tensors,
        bias,
        paged.Batch(*batch),
        op.slopes,
        sinks_of(queue, op),
        partials,
        op.scale,
    )
    sizes = (M, S, count, width, pages, splits)
    keywords = tiles.options(tile, fuses=True)
    queue.launch(
        paged.paged_kernel, programs * splits, (*arguments, *sizes, heads, tile), **keywords
    )
    if partials is not None:
        _merge(queue, partials, out, heads)


def heads_of(
    q: Tensor, G: int, op: Attention | AttentionOptions, causal: bool, floor: float | None,
    masked_rows_attend_uniformly: bool, page: int | None,
) -> Heads:  # fmt: skip
    _, H, _, D = q.shape
    width = max(16, 1 << (D - 1).bit_length())
    alibi = op.slopes is not None
    return Heads(
        G,
        H // G,
        D,
        width,
        causal,
        alibi,
        op.window,
        op.softcap,
        floor,
        masked_rows_attend_uniformly,
        page,
    )


def sinks_of(queue: Queue, op: Attention | AttentionOptions) -> Tensor | None:
    return None if op.sinks is None else queue.contiguous("sinks", op.sinks)


def _partials(queue: Queue, q: Tensor, splits: int, heads: Heads) -> Tensor | None:
    shape = *q.shape[:3], splits, heads.width + 2
    return queue.scratch("partials", shape, torch.float32) if splits > 1 else None


def _merge(queue: Queue, partials: Tensor, out: Tensor, heads: Heads) -> None:
    B, H, T, splits, _ = partials.shape
    arguments = strided(out), partials, T, splits, heads, tiles.MOST_SPLITS
    queue.launch(attention.merge_kernel, B * H * T, arguments, enable_fp_fusion=True)


def mask_and_floor(mask: Tensor | None) -> tuple[Tensor | None, float | None]:
    """The mask as a kernel reads it, and the value at which a float one hides."""
    if mask is not None and mask.is_floating_point():
        return mask, torch.finfo(mask.dtype).min
    return None if mask is None else mask.view(torch.uint8), None


def by_key(tensor: Tensor | None) -> Strided | None:
    if tensor is None:
        return None
    pointer, b, h, t, _ = strided(tensor)
    return Strided(pointer, opaque(b), opaque(h), opaque(t), strided(tensor).d)


def strided(tensor: Tensor) -> Strided:
    """A dimension of size 1 gets a stride of 0, which broadcasts it."""
    tensor = tensor.resolve_neg()
    B, H, T, D = tensor.shape
    b, h, t, d = tensor.stride()
    return Strided(tensor, b * (B > 1), h * (H > 1), t * (T > 1), d * (D > 1))
