"""Moves rows within and between transformers' caches, while their batches run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Part(NamedTuple):
    cache: Any
    width: int  # the tokens that it has seen, with the padding on the left
    slots: list[int]  # the rows to take; one may be taken twice


def is_plain(cache: object) -> bool:
    """Whether it holds nothing but keys and values, and may change its rows."""
    from transformers import cache_utils

    plain = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    return type(cache) is cache_utils.DynamicCache and all(type(x) in plain for x in cache.layers)


def gather(parts: Sequence[Part], width: int) -> Any:
    """Puts the rows of all parts into the first one's cache, padded or cut on the left."""
    slots = [torch.tensor(part.slots) for part in parts]
    change = width - parts[0].width
    for layers in zip(*(part.cache.layers for part in parts), strict=True):
        first = layers[0]
        if not (seen := first.get_seq_length()):  # a layer that shares another's keys
            continue
        length = seen + change
        if first.is_sliding:
            first.cumulative_length = length
            length = min(length, first.sliding_window - 1)
        first.keys = _joined([layer.keys for layer in layers], slots, length)
        first.values = _joined([layer.values for layer in layers], slots, length)
    return parts[0].cache


def _joined(tensors: Sequence[Tensor], slots: Sequence[Tensor], length: int) -> Tensor:
    """Joins the caches of several batches. Each tensor is [rows, heads, tokens, head_dim]."""
    taken = []
    for tensor, rows in zip(tensors, slots, strict=True):
        missing = length - tensor.shape[2]
        kept = tensor[:, :, max(0, -missing) :].index_select(0, rows.to(tensor.device))
        taken.append(torch.nn.functional.pad(kept, (0, 0, missing, 0)) if missing > 0 else kept)
    return torch.cat(taken) if len(taken) > 1 else taken[0]
