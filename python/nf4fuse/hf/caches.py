"""Lets the projection write into transformers' caches, whose layers stay the stock ones."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils
from transformers.models.llama.modeling_llama import LlamaAttention

from ..cache import Cached, Shape, check_fit, check_room, enlarged, is_frozen
from ..eager import learns
from ..errors import check_storage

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
        self.cache, self.index, self.dtype, self.keywords = cache, index, dtype, keywords

    def _reserve(self, shape: Shape, like: Tensor) -> Sequence[Tensor]:
        layer = self._plain_layer()
        if layer is None or like.dtype is not self.dtype or learns((layer.keys, layer.values)):
            return ()
        static = type(layer) is cache_utils.StaticLayer
        if static and not like.is_cpu:  # its length is on the GPU, and reading it would stall that
            return ()
        if not layer.is_initialized:
            empty = like.new_empty((*shape[:2], 0, shape[3]))
            layer.lazy_initialization(empty, empty)
        start, buffers = int(layer.get_seq_length()), [layer.keys, layer.values]
        if static:
            check_room(start, shape[2], layer.max_cache_len)
        if start or static:
            if buffers[0].dtype is not like.dtype or buffers[0].shape[0] != shape[0]:
                return ()  # transformers promotes or broadcasts, or else says why not
            check_fit(layer.keys, layer.values, shape, like)
        if not static:
            buffers = [_extended(old, start, shape, like) for old in buffers]
        for buffer in buffers:
            check_storage("the cache", buffer)
        self.layer, self.buffers, self.start = layer, buffers, start
        return [buffer.narrow(2, start, shape[2]) for buffer in buffers]

    def _advance(self, tokens: int) -> Cached:
        layer, (keys, values) = self.layer, self.buffers
        if type(layer) is cache_utils.StaticLayer:
            layer.cumulative_length.add_(tokens)
            return Cached(keys, values, self.start + tokens)
        for old, new in ((layer.keys, keys), (layer.values, values)):
            vars(old).pop("_nf4fuse_id", None)
            vars(new)["_nf4fuse_id"] = id(new)
        layer.keys, layer.values = keys, values
        return Cached(keys, values)

    def _append(self, keys: Tensor, values: Tensor) -> Cached:
        layer = self._plain_layer()
        static = type(layer) is cache_utils.StaticLayer
        if static and keys.is_cpu and not torch.compiler.is_compiling():
            check_room(int(layer.get_seq_length()), keys.shape[2], layer.max_cache_len)
        extras = {"kwargs": self.keywords} if _SEES_KEYWORDS else {}
        keys, values = self.cache.update(
            keys.to(self.dtype), values.to(self.dtype), self.index, **extras
        )
        return Cached(keys, values, layer.cumulative_length if static else None)

    def _plain_layer(self) -> Any:
        cache = self.cache
        if type(cache) not in _PLAIN_CACHES or cache.offloading or "update" in vars(cache):
            return None
        while cache.layer_class_to_replicate is not None and len(cache.layers) <= self.index:
            cache.layers.append(cache.layer_class_to_replicate())
        layer = cache.layers[self.index]
        return layer if type(layer) in (cache_utils.DynamicLayer, cache_utils.StaticLayer) else None


def _extended(old: Tensor, length: int, shape: Shape, like: Tensor) -> Tensor:
    """A view of the old tokens and room for the new ones."""
    B, G, T, D = shape
    if vars(old).get("_nf4fuse_id") == id(old) and not is_frozen(old):
        strides = old.stride()
        if (length + T) * D <= strides[1] and strides[2:] == (D, 1) and length:
            return old.as_strided((B, G, length + T, D), strides)
    return enlarged(old, length, shape, like).narrow(2, 0, length + T)
