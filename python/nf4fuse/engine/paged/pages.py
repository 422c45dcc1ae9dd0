"""The pages of a cache: how the layers share them, and their memory.

Pages all have the same bytes, so any may serve any table. Layers with the same heads and window
share page tables, and a page holds PAGE_TOKENS tokens of as many of them as fit. A row's tables are
[tables, pages], with -1 where a page has been given back.

Recurrent layers share pages likewise. A row's state takes a page of each state table.
"""

import functools
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ...allocation import allocate, free_storage, restore_storage
from ...backends.delta_net import RecurrentState, StatePages
from ...backends.description import State
from ...backends.program import PAGE_TOKENS, PagedState, Pages

_ALIGNMENT = 256  # bytes
_NO_WINDOW = 2**31

Kind = TypeVar("Kind", PagedState, RecurrentState)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Layout:
    """How the layers share pages, and how many a row needs."""

    def __init__(self, states: Sequence[State], like: Tensor) -> None:
        """At least one of the states is paged."""
        self.like = like
        paged = [state for state in states if isinstance(state, PagedState)]
        recurrent = [state for state in states if isinstance(state, RecurrentState)]
        # All layers of the smallest kind, which wastes least; but at least one of every kind.
        smallest = min(
            count * self.size(kind) for kind, count in Counter(map(_kind, paged)).items()
        )
        self.page_bytes = max(smallest, *map(self.size, states))
        self.places: dict[State, tuple[int, int]] = {}  # each one's table, and its first byte
        self.tables = self._place(paged)  # a state of each
        self.state_tables = len(self._place(recurrent))
        self.windows = np.array([state.window or _NO_WINDOW for state in self.tables])
        self.slides = any(state.window for state in paged)
        self._need = functools.cache(
            functools.partial(_need, -(-(self.windows - 1) // PAGE_TOKENS) + 1)
        )

    def size(self, state: State) -> int:
        """Its bytes in a page."""
        if isinstance(state, PagedState):
            return 2 * state.heads * PAGE_TOKENS * state.head_dim * self.like.itemsize
        size = 4 * math.prod(state.matrices) + self.like.itemsize * math.prod(state.log)
        return -(-size // _ALIGNMENT) * _ALIGNMENT

    def need(self, length: int) -> int:
        """The pages that take a row to that length, if no piece of it crosses a page's edge.

        A step reads one recurrent state of it, and writes another.
        """
        return self._need(pages_for(length)) + 2 * self.state_tables

    def held(self, start: int, end: int) -> int:
        """How many pages a row holds while it prefills its tokens from `start` to `end`."""
        return int((pages_for(end) - self.behind(start)).sum()) + 2 * self.state_tables

    def behind(self, position: int) -> np.ndarray:
        """For each table, the pages that no query from that position on can see."""
        pages: np.ndarray = np.maximum(position + 1 - self.windows, 0) // PAGE_TOKENS
        return pages

    def _place(self, states: Sequence[Kind]) -> list[Kind]:
        """Gives each state a table and an offset in its pages. Returns each table's first state."""
        firsts: list[Kind] = []
        filling: dict[Hashable, tuple[int, int]] = {}  # each kind's last table, and its next byte
        for state in states:
            size = self.size(state)
            table, offset = filling.get(_kind(state), (0, self.page_bytes))
            if offset + size > self.page_bytes:
                table = len(firsts)
                offset = 0
                firsts.append(state)
            self.places[state] = table, offset
            filling[_kind(state)] = table, offset + size
        return firsts


def _kind(state: Kind) -> Kind:
    """What it has in common with the states that it may share pages with."""
    return state._replace(name="")


def _need(most: np.ndarray, pages: int) -> int:
    return int(np.minimum(most, pages).sum())


class PageMemory:
    """The memory of all pages. Ops hold views, which follow it when it is freed and restored."""

    def __init__(self, layout: Layout, count: int) -> None:
        self.count = count
        self._layout = layout
        as_bytes = layout.like.new_empty(0, dtype=torch.uint8)
        self._memory = allocate(as_bytes, (count * layout.page_bytes,), (1,)).view(count, -1)

    def pages_of(self, state: PagedState) -> Pages:
        table, offset = self._layout.places[state]
        both = self._view(offset, (2, state.heads, PAGE_TOKENS, state.head_dim))
        return Pages(both[:, 0], both[:, 1], table)

    def state_pages_of(self, state: RecurrentState) -> StatePages:
        table, offset = self._layout.places[state]
        matrices = self._view(offset, state.matrices, torch.float32)
        return StatePages(matrices, self._view(offset + matrices[0].nbytes, state.log), table)

    def copy(self, table: int, source: int, target: int, tokens: int) -> None:
        """Copies the first tokens of one page to another."""
        state = self._layout.tables[table]
        depth = self._layout.page_bytes // self._layout.size(state)
        pages = self._view(0, (depth * 2 * state.heads, PAGE_TOKENS, state.head_dim))
        pages[target, :, :tokens] = pages[source, :, :tokens]

    def free(self) -> None:
        free_storage(self._memory)

    def restore(self) -> None:
        restore_storage(self._memory)

    def _view(self, offset: int, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        """[pages, *shape], from that byte of each page on."""
        dtype = dtype or self._layout.like.dtype
        own = self._memory.narrow(1, offset, math.prod(shape) * dtype.itemsize)
        return torch.unflatten(own.view(dtype), 1, shape)
