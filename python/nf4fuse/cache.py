"""Keys and values of earlier tokens. Where it can, the projection writes new ones straight in."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .autograd import can_write_in_place, project
from .eager import learns
from .errors import FLOAT_DTYPES, INDEX_DTYPES, check_storage, check_tensor, integer, positive_int
from .projection import Rotary, Segment

Shape = tuple[int, int, int, int]  # [B, kv_heads, tokens, D]


class Cached(NamedTuple):
    keys: Tensor
    values: Tensor
    length: int | Tensor | None = None  # how many of them count; None for all


class Cache(Protocol):
    def _reserve(self, shape: Shape, like: Tensor) -> Sequence[Tensor]:
        """Where new keys and values of that shape go, or nothing if they must be appended."""

    def _advance(self, tokens: int) -> Cached:
        """The reserved places have been filled."""

    def _append(self, keys: Tensor, values: Tensor) -> Cached: ...


def project_through(
    cache: Cache | None,
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    backend: str | None,
) -> tuple[Tensor, Cached]:
    """The queries of x, and the keys and values of all tokens so far."""
    places: Sequence[Tensor] = ()
    if cache is not None and can_write_in_place(x, segments, rotary):
        places = cache._reserve(
            (x.shape[0], segments[1].heads, x.shape[1], segments[1].head_dim), x
        )
    q, k, v = project(x, segments, rotary, backend, places)
    if cache is None:
        return q, Cached(k, v)
    return q, cache._advance(x.shape[1]) if places else cache._append(k, v)


def enlarged(old: Tensor | None, length: int, shape: Shape, like: Tensor) -> Tensor:
    """A buffer that starts with `length` old tokens, and has room for `shape` and then some.

    3% of spare room is enough that a step copies 32 tokens on average, whatever the length.
    """
    B, G, T, D = shape
    buffer = like.new_empty((B, G, length + T + max(32, (length + T) // 32), D))
    if old is not None and length:
        buffer[:, :, :length] = old[:, :, :length]
    return buffer


def is_frozen(tensor: Tensor) -> bool:
    """torch refuses to write a tensor of inference mode outside that mode."""
    if torch.compiler.is_compiling():
        return False
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


class KVCache:
    """One `FusedAttention` layer's keys and values. `layer.new_cache()` makes one that grows.

    Args:
        keys, values: the caller's own [B, num_kv_heads, capacity, D] tensors, with any strides.
            The layer writes into them.
        length: how many tokens they hold already. A 0-d tensor is updated in place.

    All three are attributes too. Lower `length` to forget the last tokens.
    """

    def __init__(
        self, keys: Tensor | None = None, values: Tensor | None = None, length: int | Tensor = 0
    ) -> None:
        self.keys, self.values, self.length = keys, values, length
        self._owned = keys is None and values is None
        self._limit: int | None = None  # of an owned one
        if not self._owned:
            self._tensors()
        self._start()

    @classmethod
    def _with_limit(cls, max_length: int | None) -> "KVCache":
        cache = cls()
        cache._limit = None if max_length is None else positive_int("max_length", max_length)
        return cache

    def _reserve(self, shape: Shape, like: Tensor) -> Sequence[Tensor]:
        start = self._start()
        if isinstance(start, Tensor) or learns((self.keys, self.values)):
            return ()
        return [buffer.narrow(2, start, shape[2]) for buffer in self._make_room(start, shape, like)]

    def _advance(self, tokens: int) -> Cached:
        assert self.keys is not None and self.values is not None
        self.length += tokens
        return Cached(self.keys, self.values, self.length)

    def _append(self, keys: Tensor, values: Tensor) -> Cached:
        start, (B, G, T, D) = self._start(), keys.shape
        for buffer, new in zip(
            self._make_room(start, (B, G, T, D), keys), (keys, values), strict=True
        ):
            if isinstance(start, Tensor):
                buffer.index_copy_(2, start + torch.arange(T, device=new.device), new)
            else:
                buffer.narrow(2, start, T).copy_(new)
        keys, values, length = self._advance(T)
        if torch.is_grad_enabled():  # the backward pass needs them as they are now
            keys, values = keys.clone(), values.clone()
        return Cached(keys, values, length)

    def _capacity(self) -> int | None:
        """None if it grows."""
        return self._limit if self._owned or self.keys is None else self.keys.shape[2]

    def _start(self) -> int | Tensor:
        """The length: a tensor where reading it would stall a GPU or break a graph."""
        length, capacity = self.length, 0 if self.keys is None else self._tensors()[0].shape[2]
        if isinstance(length, Tensor):
            check_tensor("the cache's length", length, INDEX_DTYPES)
            if length.ndim:
                raise ValueError(f"the cache's length must be 0-d, got shape {tuple(length.shape)}")
            if not self._owned and (not length.is_cpu or torch.compiler.is_compiling()):
                return length
            length = int(length)
        if not 0 <= (length := integer("the cache's length", length)) <= capacity:
            raise ValueError(f"the cache's length must be from 0 to {capacity}, got {length}")
        return length

    def _tensors(self) -> tuple[Tensor, Tensor]:
        keys, values = self.keys, self.values
        check_tensor("the cache's keys", keys, FLOAT_DTYPES)
        assert keys is not None
        check_tensor("the cache's values", values, (keys.dtype,), keys.device)
        assert values is not None
        if keys.ndim != 4 or values.shape != keys.shape:
            raise ValueError(
                "the cache's keys and values must share a shape [batch, kv_heads, capacity, "
                f"head_dim], got {tuple(keys.shape)} and {tuple(values.shape)}"
            )
        return keys, values

    def _make_room(self, start: int | Tensor, shape: Shape, like: Tensor) -> tuple[Tensor, Tensor]:
        B, G, T, D = shape
        keys, values = self.keys, self.values
        capacity = 0 if keys is None else keys.shape[2]
        if keys is not None and values is not None:
            check_fit(keys, values, shape, like)
        if not isinstance(start, Tensor):
            check_room(start, T, self._capacity())
            if self._owned and (keys is None or capacity < start + T or is_frozen(keys)):
                room = B, G, T if self._limit is None else self._limit - start, D
                keys, values = (enlarged(old, start, room, like) for old in (keys, values))
                self.keys, self.values = keys[:, :, : self._limit], values[:, :, : self._limit]
        assert self.keys is not None and self.values is not None
        return self.keys, self.values


def check_room(length: int, tokens: int, capacity: int | None) -> None:
    if capacity is not None and length + tokens > capacity:
        raise ValueError(
            f"the cache is full: it holds {length} of {capacity} tokens, and got {tokens} more; "
            "make a larger one"
        )


def check_fit(keys: Tensor, values: Tensor, shape: Shape, like: Tensor) -> None:
    """Whether the kernels may write new tokens of that shape into these buffers."""
    B, G, _, D = shape
    for buffer in (keys, values):
        check_storage("the cache", buffer)
        found = (*buffer.shape[:2], *buffer.shape[3:], buffer.dtype, buffer.device)
        if found != (B, G, D, like.dtype, like.device):
            raise ValueError(
                f"the cache must hold [{B}, {G}, capacity, {D}] of {like.dtype} on {like.device} "
                f"for this input, got {list(buffer.shape)} of {buffer.dtype} on {buffer.device}"
            )
        strides = buffer.stride()
        if 0 in strides and any(
            n > 1 and not s for n, s in zip(buffer.shape, strides, strict=True)
        ):
            raise ValueError(f"the cache must not be an expanded tensor, got strides {strides}")
    if keys is values:
        raise ValueError("the cache's keys and values must be two tensors, got the same one twice")
