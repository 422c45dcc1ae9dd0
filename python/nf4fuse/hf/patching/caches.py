"""Lets the projection write into transformers' caches, whose layers stay the stock ones."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.models.llama.modeling_llama import LlamaAttention

from ...cache import Cached, Shape, check_fit, enlarged, is_frozen
from ...checks import check_room
from ...torch_compat import is_traced, needs_grad, without_view_tracking

# Newer transformers name the argument `cache`, and show the cache the other keywords.
_SEES_KEYWORDS = "cache" in inspect.signature(LlamaAttention.forward).parameters
# By exact class: quantized layers subclass these, and a subclass may override `update`.
_PLAIN_CACHES = (cache_utils.Cache, cache_utils.DynamicCache, cache_utils.StaticCache)


class ModelCache:
    """One layer of a transformers cache, for one call.

    A DynamicLayer copies itself at every step. So we make its keys and values the start of larger
    buffers. Such a view is marked with its own id, and only a marked view may grow in place: any
    slice, copy or older view that a caller kept is left as it is.
    """

    def __init__(
        self, cache: Any, index: int, dtype: torch.dtype, keywords: dict[str, Any]
    ) -> None:
        self.cache = cache
        self.index = index
        self.dtype = dtype
        self.keywords = keywords

    def extend(self, shape: Shape, like: Tensor) -> Sequence[Tensor]:
        """Keys and values that end in room for the new tokens, or nothing. `_advance` follows."""
        if (start := self._make_room(shape, like)) is None:
            return ()
        keys, values, _ = self.cached
        end = start + shape[2]
        return (keys, values) if keys.shape[2] == end else (keys[:, :, :end], values[:, :, :end])

    def _reserve(self, shape: Shape, like: Tensor) -> Sequence[Tensor]:
        return [t.narrow(2, t.shape[2] - shape[2], shape[2]) for t in self.extend(shape, like)]

    def _make_room(self, shape: Shape, like: Tensor) -> int | None:
        """Where in `cached` the new tokens go, or None if they must be appended."""
        layer = self.layer = self._plain_layer()
        if layer is None or like.dtype is not self.dtype or needs_grad((layer.keys, layer.values)):
            return None
        static = type(layer) is cache_utils.StaticLayer
        if static and not like.is_cpu:  # its length is on the GPU, and reading it would stall that
            return None
        if not layer.is_initialized:
            empty = like.new_empty((*shape[:2], 0, shape[3]))
            layer.lazy_initialization(empty, empty)
        T = shape[2]
        keys = layer.keys
        values = layer.values
        if not static and _has_room(keys, shape, like) and _has_room(values, shape, like):
            start: int = keys.shape[2]
        else:
            start = int(layer.get_seq_length())
            if static or start:
                if keys.dtype is not like.dtype or keys.shape[0] != shape[0]:
                    return None  # transformers promotes or broadcasts, or else says why not
                check_fit(keys, values, shape, like)
            if static:
                check_room(start, T, layer.max_cache_len)
            else:
                keys, values = (enlarged(old, start, shape, like) for old in (keys, values))
        if not static:
            size = shape[0], shape[1], start + T, shape[3]
            # Or autograd would treat them as views from no_grad mode, which may not be changed.
            with without_view_tracking():
                keys = keys.as_strided(size, keys.stride())
                values = values.as_strided(size, values.stride())
        self.cached = Cached(keys, values)
        return start

    def _advance(self, tokens: int) -> Cached:
        layer = self.layer
        keys, values, _ = self.cached
        if type(layer) is cache_utils.StaticLayer:
            layer.cumulative_length.add_(tokens)
        else:
            layer.keys._nf4fuse_id = layer.values._nf4fuse_id = None
            layer.keys = keys
            layer.values = values
            layer.keys._nf4fuse_id = id(keys)
            layer.values._nf4fuse_id = id(values)
        return self.cached

    def _append(self, keys: Tensor, values: Tensor) -> Cached:
        B, G, T, D = keys.shape
        news = (keys.to(self.dtype), values.to(self.dtype))
        if not is_traced():
            # They were computed in another dtype, but can still spare the cache a copy.
            if not needs_grad(news) and (places := self._reserve((B, G, T, D), news[0])):
                for place, new in zip(places, news, strict=True):
                    place.copy_(new)
                return self._advance(T)
            if type(layer := self._plain_layer()) is cache_utils.StaticLayer and keys.is_cpu:
                check_room(int(layer.get_seq_length()), T, layer.max_cache_len)
        extras = {"kwargs": self.keywords} if _SEES_KEYWORDS else {}
        return Cached(*self.cache.update(*news, self.index, **extras))

    def _plain_layer(self) -> Any:
        cache = self.cache
        if type(cache) not in _PLAIN_CACHES or cache.offloading or "update" in vars(cache):
            return None
        while cache.layer_class_to_replicate is not None and len(cache.layers) <= self.index:
            cache.layers.append(cache.layer_class_to_replicate())
        layer = cache.layers[self.index]
        return layer if type(layer) in (cache_utils.DynamicLayer, cache_utils.StaticLayer) else None


def _has_room(old: Tensor, shape: Shape, like: Tensor) -> bool:
    if getattr(old, "_nf4fuse_id", None) != id(old) or old.dtype is not like.dtype:
        return False
    B, G, T, D = shape
    rows, heads, length, width = old.shape
    strides = old.stride()
    fits = (rows, heads, width, old.device) == (B, G, D, like.device) and strides[2:] == (D, 1)
    return fits and (length + T) * D <= strides[1] and not (old.storage_offset() or is_frozen(old))
