"""Allocates tensors, so that a lack of memory on a CPU is a MemoryError with the size."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from .errors import is_out_of_memory


class _AllocationError(MemoryError, RuntimeError):
    """A MemoryError that is a RuntimeError too, like torch's, which callers may be catching."""


def allocate(like: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """An uninitialised tensor. On a GPU, a failure stays torch's OutOfMemoryError."""
    try:
        return like.new_empty_strided(shape, strides)
    except RuntimeError as error:
        _raise_explained(error, like, shape)


def allocate_tokens(like: torch.Tensor, width: int) -> torch.Tensor:
    """A contiguous [B, T, width], with the first two sizes of `like`."""
    B, T, _ = like.shape
    return allocate(like, (B, T, width), (T * width, width, 1))


def free_storage(tensor: torch.Tensor) -> None:
    """Frees the memory of a tensor and its views. Nothing may read them until it is restored."""
    tensor.untyped_storage().resize_(0)


def restore_storage(tensor: torch.Tensor) -> None:
    """Gives a contiguous tensor new, uninitialised memory if it was freed. Its views follow."""
    if tensor.untyped_storage().nbytes() == tensor.nbytes:
        return
    try:
        tensor.untyped_storage().resize_(tensor.nbytes)
    except RuntimeError as error:
        _raise_explained(error, tensor, tensor.shape)


def _raise_explained(error: RuntimeError, like: torch.Tensor, shape: Sequence[int]) -> NoReturn:
    if not like.is_cpu or not is_out_of_memory(error):
        raise error
    raise _AllocationError(f"no memory for {list(shape)} of {like.dtype}") from None
