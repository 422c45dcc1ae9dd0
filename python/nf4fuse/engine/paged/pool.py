"""The pages of a KV cache, and which of them each row holds.

Layers with the same window share page tables. A page holds PAGE_TOKENS tokens of `depth` layers, so
that pages are all alike, and any may serve any table. A row's tables are [tables, pages], with -1
where a page has been given back.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ...backends.program import PAGE_TOKENS, Pages
from ...errors import allocate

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


class Pool:
    def __init__(self, layout: Layout, count: int) -> None:
        self.layout, self.count = layout, count
        size = layout.page_bytes // layout.like.itemsize
        self._memory = allocate(layout.like, (count * size,), (1,)).view(count, *layout.page_shape)
        self._users = np.zeros(count, np.int32)  # more than one among beams
        # The last to come back is the first to go out: a CPU maps no memory until it is touched.
        self._free = list(range(count))[::-1]

    @property
    def free(self) -> int:
        return len(self._free)

    def pages_of(self, layer: int) -> Pages:
        table, place = self.layout.places[layer]
        return Pages(self._memory[:, place, 0], self._memory[:, place, 1], table)

    def empty_tables(self) -> np.ndarray:
        return np.empty((len(self.layout.windows), 0), np.int32)

    def extended(self, tables: np.ndarray, length: int) -> np.ndarray:
        """With pages for that many tokens."""
        if (missing := pages_for(length) - tables.shape[1]) <= 0:
            return tables
        return np.hstack([tables, self._take(missing * len(tables)).reshape(-1, missing)])

    def trim(self, tables: np.ndarray, length: int) -> None:
        """Gives back the pages that are behind their window."""
        is_behind = np.arange(tables.shape[1]) < self.layout.behind(length)[:, None]
        self.release(tables[is_behind])
        tables[is_behind] = -1

    def release(self, tables: np.ndarray) -> None:
        pages = tables[tables >= 0]
        self._users[pages] -= 1
        self._free += pages[self._users[pages] == 0].tolist()[::-1]

    def shared(self, tables: np.ndarray) -> np.ndarray:
        """For another row with the same past. Before it writes, it must call `unshare`."""
        self._users[tables[tables >= 0]] += 1
        return tables.copy()

    def unshare(self, tables: np.ndarray, length: int) -> None:
        """Copies the last page, if that is not full and another row holds it too."""
        if (filled := length % PAGE_TOKENS) and self._users[tables[0, -1]] > 1:
            old, tables[:, -1] = tables[:, -1].copy(), self._take(len(tables))
            self.release(old)
            for source, copy in zip(old.tolist(), tables[:, -1].tolist(), strict=True):
                self._memory[copy, ..., :filled, :] = self._memory[source, ..., :filled, :]

    def _take(self, count: int) -> np.ndarray:
        if count > len(self._free):
            size = self.count * self.layout.page_bytes
            raise MemoryError(f"the cache of {size} bytes is full; raise max_cache_bytes")
        pages = np.array(self._free[: -count - 1 : -1], np.int32)
        del self._free[-count:]
        self._users[pages] = 1
        return pages
