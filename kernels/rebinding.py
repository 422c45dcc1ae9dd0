"""Points recorded work at other tensors of the same shapes, strides and alignment."""

from collections.abc import Callable, Sequence
from math import inf
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .queue import Work

_Builder = Callable[[list[Any]], Any]


class AmbiguousError(Exception):
    """Some of the tensors share memory, so an argument may belong to either."""


class Rebindable:
    """Recorded work for other tensors. It keeps neither those that were bound, nor scratch.

    Every argument has a place in one list, which starts with those. Builders then make the views
    of them, and the tuples that hold them, from other places. What is bound may also be a mere
    `object()`, to leave room for a number.
    """

    def __init__(
        self, works: Sequence[Work], bound: Sequence[object], scratch: Sequence[Tensor]
    ) -> None:
        self._scratch = [(len(buffer), buffer.dtype) for buffer in scratch]
        self._changing: list[Any] = [*bound, *scratch]
        self._places = {id(item): place for place, item in enumerate(self._changing)}
        if len(self._places) < len(self._changing):
            raise AmbiguousError
        self._values: list[Any] = [None] * len(self._changing)
        self._builders: list[tuple[int, _Builder]] = []
        self._works = [
            (work.function, self._place(work.arguments, bool(work.launch)), work.launch)
            for work in works
        ]
        del self._changing, self._places

    def bind(self, bound: Sequence[object], device: torch.device) -> list[Any]:
        """The fields of each Work, with scratch memory of its own."""
        values = [*bound, *[torch.empty(n, dtype=d, device=device) for n, d in self._scratch]]
        values += self._values[len(values) :]
        for place, build in self._builders:
            values[place] = build(values)
        return [(function, values[place], launch) for function, place, launch in self._works]

    def _place(self, item: Any, is_launched: bool) -> int:
        """A launcher takes nothing from a tensor but its address, nor a tuple's names."""
        if (known := self._places.get(id(item))) is not None:
            return known
        build = None
        if isinstance(item, Tensor) and (owners := self._owners(item)):
            place, *others = owners
            if others:
                raise AmbiguousError
            offset = item.storage_offset() - self._changing[place].storage_offset()
            if is_launched and not offset:
                return place
            build = _view_builder(place, item.shape, item.stride(), offset)
        elif isinstance(item, tuple):
            count = len(self._builders)
            places = [self._place(each, is_launched) for each in item]
            if self._builders[count:] or min(places, default=inf) < len(self._changing):
                build = _tuple_builder(tuple if is_launched else type(item), places)
        if build:
            self._builders.append((len(self._values), build))
        self._values.append(None if build else item)
        return len(self._values) - 1

    def _owners(self, view: Tensor) -> list[int]:
        """A weight has none."""
        memory = view.untyped_storage().data_ptr()
        return [
            place
            for place, other in enumerate(self._changing)
            if isinstance(other, Tensor) and other.untyped_storage().data_ptr() == memory
        ]


def _view_builder(base: int, shape: Sequence[int], strides: Sequence[int], offset: int) -> _Builder:
    def build(values: list[Any]) -> Any:
        return values[base].as_strided(shape, strides, values[base].storage_offset() + offset)

    return build


def _tuple_builder(kind: type, places: list[int]) -> _Builder:
    if kind is not tuple:
        return lambda values: tuple.__new__(kind, [values[place] for place in places])
    return itemgetter(*places) if places[1:] else lambda values: (values[places[0]],)
