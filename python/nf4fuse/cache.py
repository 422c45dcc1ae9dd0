"""Keys and values of earlier tokens. Where it can, the projection writes new ones straight in."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .allocation import allocate
from .backends.projection import Rotary, Segment
from .checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_room,
    check_storage,
    check_tensor,
    integer,
    positive_int,
)
from .ops import compiled
from .ops.autograd import can_write_in_place, project
from .torch_compat import needs_grad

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


def enlarged(
    old: Tensor | None, length: int, shape: Shape, like: Tensor, capacity: int | None = None
) -> Tensor:
    """A buffer that starts with `length` old tokens, and has room for `shape` and then some.

    3% of spare room is enough that a step copies 32 tokens on average, whatever the length.
    """
    B, G, T, D = shape
    S = capacity or length + T + max(32, (length + T) // 32)
    buffer = allocate(like, (B, G, S, D), (G * S * D, S * D, D, 1))
    if old is not None and length:
        buffer[:, :, :length] = old[:, :, :length]
    return buffer


def is_frozen(tensor: Tensor) -> bool:
    """Whether it is a tensor of inference mode, which torch refuses to write outside that mode."""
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
        self.keys = keys
        self.values = values
        self.length = length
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
        if isinstance(start, Tensor) or needs_grad((self.keys, self.values)):
            return ()
        return [buffer.narrow(2, start, shape[2]) for buffer in self._make_room(start, shape, like)]

    def _advance(self, tokens: int) -> Cached:
        assert self.keys is not None and self.values is not None
        self.length += tokens
        return Cached(self.keys, self.values, self.length)

    def _append(self, keys: Tensor, values: Tensor) -> Cached:
        start = self._start()
        B, G, T, D = keys.shape
        buffers = self._make_room(start, (B, G, T, D), keys)
        news = (keys, values)
        if isinstance(start, Tensor) and torch.compiler.is_compiling():
            at = compiled.places(start, T, buffers[0].shape[2]).to(keys.device)
        else:
            at = start + torch.arange(T, device=keys.device)
        if not needs_grad((*buffers, *news)):
            for buffer, new in zip(buffers, news, strict=True):
                buffer.index_copy_(2, at, new)
            return self._advance(T)
        # The backward pass needs them as they are now, so they are copied.
        keys, values = (old.index_copy(2, at, new) for old, new in zip(buffers, news, strict=True))
        if self._owned:
            self.keys = keys
            self.values = values
        else:  # autograd's history is kept off the caller's tensors
            for buffer, new in zip(buffers, news, strict=True):
                buffer.detach().index_copy_(2, at, new.detach())
        return Cached(keys, values, self._advance(T).length)

    def _capacity(self) -> int | None:
        """The most tokens that the cache can hold, or None if it grows."""
        return self._limit if self._owned or self.keys is None else self.keys.shape[2]

    def _start(self) -> int | Tensor:
        """The length: a tensor where reading it would stall a GPU or break a graph."""
        length = self.length
        capacity = 0 if self.keys is None else self._tensors()[0].shape[2]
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
        keys = self.keys
        values = self.values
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
        keys = self.keys
        values = self.values
        if keys is not None and values is not None:
            check_fit(keys, values, shape, like)
        if not isinstance(start, Tensor):
            check_room(start, shape[2], self._capacity())
            if self._owned and self._must_move(start, shape[2]):
                self.keys, self.values = (
                    enlarged(old, start, shape, like, self._limit) for old in (keys, values)
                )
        assert self.keys is not None and self.values is not None
        return self.keys, self.values

    def _must_move(self, start: int, tokens: int) -> bool:
        if self.keys is None or self.keys.shape[2] < start + tokens or is_frozen(self.keys):
            return True
        # An earlier call's graph holds them, and this call does not go on from it.
        return self.keys.requires_grad and not (start and torch.is_grad_enabled())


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
