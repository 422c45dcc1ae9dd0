"""The pages of a KV cache: how the layers share them, and their memory.

Layers with the same window share page tables. A page holds PAGE_TOKENS tokens of `depth` layers, so
that pages are all alike, and any may serve any table. A row's tables are [tables, pages], with -1
where a page has been given back.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ...allocation import allocate, free_storage, restore_storage
from ...backends.program import PAGE_TOKENS, Pages

_NO_WINDOW = 2**31


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Layout:
    """How the layers share pages, and how many a row needs."""

    def __init__(
        self, windows: Sequence[int | None], heads: int, head_dim: int, like: Tensor
    ) -> None:
        depth = min(Counter(windows).values())
        self.page_shape = depth, 2, heads, PAGE_TOKENS, head_dim
        self.page_bytes = int(np.prod(self.page_shape)) * like.itemsize
        self.like = like
        self.places: list[tuple[int, int]] = []  # each layer's table, and its place in a page
        tables: dict[tuple[int | None, int], int] = {}
        for index, window in enumerate(windows):
            number, place = divmod(windows[:index].count(window), depth)
            self.places.append((tables.setdefault((window, number), len(tables)), place))
        self.windows = np.array([window or _NO_WINDOW for window, _ in tables])
        self.slides = any(windows)
        self._need = functools.cache(
            functools.partial(_need, -(-(self.windows - 1) // PAGE_TOKENS) + 1)
        )

    def need(self, length: int) -> int:
        """The pages that take a row to that length, if no piece of it crosses a page's edge."""
        return self._need(pages_for(length))

    def held(self, start: int, end: int) -> int:
        """A row's pages while it reads its tokens from `start` to `end`."""
        return int((pages_for(end) - self.behind(start)).sum())

    def behind(self, position: int) -> np.ndarray:
        """For each table, the pages that no query from that position on can see."""
        pages: np.ndarray = np.maximum(position + 1 - self.windows, 0) // PAGE_TOKENS
        return pages


def _need(most: np.ndarray, pages: int) -> int:
    return int(np.minimum(most, pages).sum())


class PageMemory:
    """Ops hold views of it, which follow it when it is freed and restored."""

    def __init__(self, layout: Layout, count: int) -> None:
        self.count = count
        self._layout = layout
        size = layout.page_bytes // layout.like.itemsize
        self._memory = allocate(layout.like, (count * size,), (1,)).view(count, *layout.page_shape)

    def pages_of(self, layer: int) -> Pages:
        table, place = self._layout.places[layer]
        return Pages(self._memory[:, place, 0], self._memory[:, place, 1], table)

    def copy(self, source: int, target: int, tokens: int) -> None:
        """The first tokens of one page to another."""
        self._memory[target, ..., :tokens, :] = self._memory[source, ..., :tokens, :]

    def free(self) -> None:
        free_storage(self._memory)

    def restore(self) -> None:
        restore_storage(self._memory)
