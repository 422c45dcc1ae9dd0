"""Points recorded work at other tensors of the same shapes, strides and alignment."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .queue import Work


class _Template(NamedTuple):
    """A tuple of arguments. Each hole is a place in it, and a tensor's number or a template."""

    kind: type
    items: tuple[Any, ...]
    holes: list[tuple[int, Any]]


class AmbiguousError(Exception):
    """Some of the tensors share memory, so an argument may belong to either."""


class Rebindable:
    """It keeps neither the tensors that were bound, nor the scratch memory."""

    def __init__(
        self, works: Sequence[Work], bound: Sequence[Tensor], scratch: Sequence[Tensor]
    ) -> None:
        self._scratch = [(len(buffer), buffer.dtype) for buffer in scratch]
        self._views: list[tuple[int, torch.Size, tuple[int, ...], int]] = []
        self._tensors = [*bound, *scratch]
        self._works = [(w.function, self._template(w.arguments, w), w.launch) for w in works]
        del self._tensors

    def bind(self, bound: Sequence[Tensor], device: torch.device) -> list[Any]:
        """The fields of each Work, with scratch memory of its own."""
        tensors = [*bound, *[torch.empty(n, dtype=d, device=device) for n, d in self._scratch]]
        for number, shape, strides, offset in self._views:
            base = tensors[number]
            tensors.append(base.as_strided(shape, strides, base.storage_offset() + offset))
        return [(call, _fill(template, tensors), launch) for call, template, launch in self._works]

    def _template(self, arguments: tuple[Any, ...], work: Work) -> _Template:
        items, holes = list(arguments), list[tuple[int, Any]]()
        for place, item in enumerate(arguments):
            hole: Any = None
            if isinstance(item, Tensor):
                hole = self._number_of(item, needs_shape=work.launch is None)
            elif isinstance(item, tuple) and (inner := self._template(item, work)).holes:
                hole = inner
            if hole is not None:
                items[place] = None
                holes.append((place, hole))
        return _Template(type(arguments), tuple(items), holes)

    def _number_of(self, tensor: Tensor, needs_shape: bool) -> int | None:
        """None for a weight. A kernel takes nothing from a tensor but its address."""
        memory, known = tensor.untyped_storage().data_ptr(), list(enumerate(self._tensors))
        numbers = [n for n, other in known if other is tensor]
        numbers = numbers or [
            n for n, other in known if other.untyped_storage().data_ptr() == memory
        ]
        if not numbers:
            return None
        if numbers[1:]:
            raise AmbiguousError
        base = self._tensors[numbers[0]]
        offset = int(tensor.storage_offset() - base.storage_offset())
        if base is tensor or not (offset or needs_shape):
            return numbers[0]
        self._views.append((numbers[0], tensor.shape, tensor.stride(), offset))
        return len(self._tensors) + len(self._views) - 1


def _fill(template: _Template, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    items = [*template.items]
    for place, hole in template.holes:
        items[place] = tensors[hole] if type(hole) is int else _fill(hole, tensors)
    return tuple.__new__(template.kind, items)
