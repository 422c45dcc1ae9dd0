"""Launches attention."""

import torch
from torch import Tensor

from .. import reference
from ..errors import warn_of_reference
from ..scoring import Scoring
from . import attention, target, tiles
from .attention import Heads, Strided


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor) -> None:
    (B, H, T, D), G = q.shape, k.shape[1]
    if D > tiles.WIDEST_HEAD:
        warn_of_reference(f"the attention kernel takes heads up to {tiles.WIDEST_HEAD}, got {D}")
        return reference.attend(q, k, v, scoring, out)
    if not out.numel():
        return None
    scale, length, causal, mask, bias, slopes, window, softcap, averages = scoring
    length_tensor, S = (length, k.shape[2]) if isinstance(length, Tensor) else (None, length)
    floor = None
    if mask is not None and mask.is_floating_point():
        floor = torch.finfo(mask.dtype).min
    elif mask is not None:
        mask = mask.view(torch.uint8)

    width, rows = max(16, 1 << (D - 1).bit_length()), T * H // G
    heads = Heads(G, H // G, D, width, causal, slopes is not None, window, softcap, floor, averages)
    masked = mask is not None or bias is not None
    tile = tiles.for_attention(rows, width, masked, q.dtype, target.current(q.device))
    programs = B * G * -(-rows // tile.rows)
    splits = tiles.key_splits(programs, T, min(S, window or S) if causal else S)
    partials = (
        q.new_empty((B, H, T, splits, width + 2), dtype=torch.float32) if splits > 1 else None
    )
    tensors = [_strided(tensor) for tensor in (q, k, v, out, mask, bias)]
    arguments = *tensors, slopes, length_tensor, partials, scale, T, S, splits, heads, tile
    with target.guard(q.device):
        attention.attention_kernel[(programs * splits,)](
            *arguments, **tiles.options(tile, fuses=True)
        )
        if partials is not None:
            arguments = tensors[3], partials, T, splits, heads, tiles.MOST_SPLITS
            attention.merge_kernel[(B * H * T,)](*arguments, enable_fp_fusion=True)
    return None


def _strided(tensor: Tensor | None) -> Strided | None:
    """A dimension of size 1 gets a stride of 0, which broadcasts it."""
    if tensor is None:
        return None
    tensor = tensor.resolve_neg()
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return Strided(tensor, *[0 if size == 1 else stride for size, stride in sizes])
