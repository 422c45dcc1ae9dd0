"""Which pages of a KV cache each row holds. pages.py describes a row's tables."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

import numpy as np

from ...backends.program import PAGE_TOKENS
from .pages import Layout, pages_for


class Pool:
    """Hands out pages, and counts their holders.

    A page is in use, or free, or unused: no row holds it, but it is kept for its tokens. Unused
    pages are taken back, the oldest first, when none is free or they exceed `most_unused`. `copy`
    takes a table, a source page, a target and a count of tokens.
    """

    def __init__(
        self,
        layout: Layout,
        count: int,
        copy: Callable[[int, int, int, int], None],
        most_unused: int | None = None,
    ) -> None:
        self.layout = layout
        self.count = count
        self._copy = copy
        self._most_unused = most_unused or count
        self._users = np.zeros(count, np.int32)
        # The last to come back is the first to go out: a CPU maps no memory until it is touched.
        self._free = list(range(count))[::-1]
        self._kept: dict[int, Callable[[], None]] = {}  # what to call when its keeper loses one
        self._unused: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        """The pages that no row holds."""
        return len(self._free) + len(self._unused)

    def empty_tables(self) -> np.ndarray:
        return np.empty((len(self.layout.windows), 0), np.int32)

    def extended(self, tables: np.ndarray, length: int) -> np.ndarray:
        """The tables, with new pages to hold that many tokens."""
        if (missing := pages_for(length) - tables.shape[1]) <= 0:
            return tables
        return np.hstack([tables, self._take(missing * len(tables)).reshape(-1, missing)])

    def new_state(self) -> np.ndarray:
        """The pages of one recurrent state. They are shared and released as tables are."""
        return self._take(self.layout.state_tables)

    def trim(self, tables: np.ndarray, length: int) -> None:
        """Gives back the pages that are behind their window."""
        is_behind = np.arange(tables.shape[1]) < self.layout.behind(length)[:, None]
        self.release(tables[is_behind])
        tables[is_behind] = -1

    def release(self, tables: np.ndarray) -> None:
        """Drops one holder of each of those pages.

        The last pages go first, as they are of no use without the earlier ones.
        """
        pages = tables.T[tables.T >= 0][::-1]
        self._users[pages] -= 1
        for page in pages[self._users[pages] == 0].tolist():
            if page in self._kept:
                self._unused[page] = None
            else:
                self._free.append(page)

    def shared(self, tables: np.ndarray) -> np.ndarray:
        """Tables for another row with the same tokens. Before it writes, it must call `unshare`."""
        self._users[pages := tables[tables >= 0]] += 1
        for page in pages.tolist():
            self._unused.pop(page, None)
        return tables.copy()

    def unshare(self, tables: np.ndarray, length: int, always: bool = False) -> None:
        """Copies the last pages if they are not full: `always`, or if another row holds them."""
        if not (filled := length % PAGE_TOKENS) or not (always or self._users[tables[0, -1]] > 1):
            return
        # One at a time, since a full pool gives back the page that it has just been given.
        for number, table in enumerate(tables):
            source = int(table[-1])
            self.release(table[-1:])
            table[-1] = -1  # it stays so if the pool is full
            table[-1] = copy = int(self._take(1)[0])
            if copy != source:
                self._copy(number, source, copy, filled)

    def keep(self, page: int, on_loss: Callable[[], None]) -> None:
        """Has a page that is in use become unused, and not free, when it is released."""
        if page in self._kept:
            self._kept[page]()
        self._kept[page] = on_loss

    def forget(self, pages: Iterable[int]) -> None:
        """Undoes `keep`."""
        for page in pages:
            self._kept.pop(page, None)
            if page in self._unused:
                del self._unused[page]
                self._free.append(page)

    def evict(self, most_unused: int) -> None:
        while len(self._unused) > most_unused:
            page, _ = self._unused.popitem(last=False)
            self._kept.pop(page)()
            self._free.append(page)

    def _take(self, count: int) -> np.ndarray:
        if count > self.free:
            size = self.count * self.layout.page_bytes
            raise MemoryError(f"the cache of {size} bytes is full; raise max_cache_bytes")
        self.evict(min(self._most_unused, self.free - count))
        pages = np.array(self._free[: -count - 1 : -1], np.int32)
        del self._free[-count:]
        self._users[pages] = 1
        return pages
