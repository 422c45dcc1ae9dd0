"""Gives a loaded model its own copy of what transformers leaves mapped from the checkpoint.

A mapped weight changes when its file is overwritten, and reading it ends the process once the file
is shorter. Mapped pages are dropped as they are copied, so the weights are never in memory twice.
"""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ... import resources
from ...errors import ModelTooLargeError
from ...torch_compat import without_subclasses
from .fitting import check_room

_STEP_BYTES = 2**22
_MAPS = Path("/proc/self/maps")


def copy_from_files(model: nn.Module) -> None:
    """Copies the tensors that are mapped from files. Nothing else may have seen the model yet."""
    files = _file_mappings()
    with without_subclasses():
        _replace(_borrowed(model), lambda tensor: _copy(tensor, files))


def copy_if_room(model: nn.Module) -> None:
    """Copies the mapped tensors of a caller's model, if there is memory for that.

    The model may be in shared memory, and others may have views of it.
    """
    with without_subclasses(), contextlib.suppress(ModelTooLargeError):
        if tensors := _borrowed(model):
            files = _file_mappings()
            mapped = [t for t in tensors if any(t.data_ptr() in each for each in files)]
            _replace(mapped, Tensor.clone)


def give_back(floats: Tensor) -> None:
    """Frees the memory of large floats that have been quantized, and of that work."""
    if not floats.is_cpu or floats.nbytes < _STEP_BYTES // 4:
        return
    if floats.is_contiguous():
        _drop_pages(floats, _file_mappings())
    resources.trim_heap()


def _borrowed(model: nn.Module) -> list[Tensor]:
    """The tensors on memory that torch has not allocated itself, and so cannot resize."""
    plain = (t for t in _tensors(model) if t.is_cpu and t.layout is torch.strided)
    return [tensor for tensor in plain if not tensor.untyped_storage().resizable()]


def _replace(tensors: list[Tensor], copy: Callable[[Tensor], Tensor]) -> None:
    places = [(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]
    distinct = dict(zip(places, tensors, strict=True))
    check_room(sum(tensor.nbytes for tensor in distinct.values()), torch.device("cpu"))
    copies = {place: copy(tensor.data) for place, tensor in distinct.items()}
    for place, tensor in zip(places, tensors, strict=True):
        tensor.data = copies[place]


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    for tensor in (*model.parameters(), *model.buffers()):
        yield tensor
        state = getattr(tensor, "quant_state", None)
        for holder in filter(None, (state, state and state.state2)):
            yield from (value for value in vars(holder).values() if isinstance(value, Tensor))
        if isinstance(scales := getattr(tensor, "SCB", None), Tensor):  # of 8 bits
            yield scales


def _copy(tensor: Tensor, files: Sequence[range]) -> Tensor:
    if not tensor.is_contiguous():
        return tensor.clone()
    copy = torch.empty_like(tensor)
    step = _STEP_BYTES // tensor.itemsize
    for source, target in zip(tensor.view(-1).split(step), copy.view(-1).split(step), strict=True):
        target.copy_(source)
        _drop_pages(source, files)
    return copy


def _drop_pages(tensor: Tensor, files: Sequence[range]) -> None:
    """Takes a mapped tensor's pages out of this process's resident memory.

    The file's pages stay in the system's cache, from which a later read would get them again.
    """
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    end = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end and any(start in mapping and end <= mapping.stop for mapping in files):
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _file_mappings() -> list[range]:
    """The addresses at which files are mapped, on Linux. Other memory would lose its contents."""
    mappings = []
    for line in _MAPS.read_bytes().splitlines() if _MAPS.exists() else ():
        span, permissions, _, _, inode, *_ = line.split()
        if permissions == b"rw-p" and inode != b"0":
            start, end = span.split(b"-")
            mappings.append(range(int(start, 16), int(end, 16)))
    return mappings
