"""One call's KV cache: how large a pool it may have, and the pool."""

from ... import resources
from ...backends.program import PAGE_TOKENS
from ..model import Model
from .block_manager import BlockManager
from .compiled import CompiledModel
from .pages import pages_for
from .plan import StepSize
from .pool import Pool

# Shares of the free memory, where the caller names no size.
_USUAL_SHARE = 0.5
_LARGEST_SHARE = 0.9  # only for rows that could not run otherwise
_LEAST_SHARE = 1 / 16  # which it keeps however large a step may be, as most steps are far smaller
# A CPU maps pages as they are used, and other programs need its memory too. So where the caller
# names no size, it keeps only this much for prefixes that no row holds.
_MOST_UNUSED_BYTES = 2**31


class PagedCache:
    def __init__(
        self, model: Model, compiled: CompiledModel, max_bytes: int | None, shares_prefixes: bool
    ) -> None:
        self.compiled = compiled
        self.layout = compiled.layout
        self._max_bytes = max_bytes
        self._shares_prefixes = shares_prefixes
        self._blocks: BlockManager | None = None
        page = self.layout.page_bytes
        if max_bytes:
            self._free_bytes = max_bytes
            self.usual_pages = self.most_pages = max_bytes // page
            if self.most_pages < self.layout.need(1):
                states = " and two recurrent states" if self.layout.state_tables else ""
                raise ValueError(
                    f"max_cache_bytes must be at least {self.layout.need(1) * page} for this "
                    f"model, which is one page of {PAGE_TOKENS} tokens{states}, got {max_bytes}"
                )
        else:
            neighbours = model.share.neighbours if model.share else 1
            self._free_bytes = resources.free_memory(model.device) // neighbours
            self.usual_pages = int(self._free_bytes * _USUAL_SHARE) // page
            self.most_pages = int(self._free_bytes * _LARGEST_SHARE) // page

    @property
    def is_allocated(self) -> bool:
        return self._blocks is not None

    @property
    def blocks(self) -> BlockManager:
        assert self._blocks
        return self._blocks

    @property
    def pool(self) -> Pool:
        return self.blocks.pool

    def check(self, name: str, length: int, new_tokens: int, beams: int) -> None:
        """Refuses a row that could never fit.

        With no size named, a row may set out for more tokens than fit. Most end long before.
        """
        new_tokens = new_tokens if self._max_bytes else 0
        need = beams * self.layout.need(length + max(new_tokens - 1, 0))
        if need > self.most_pages:
            new = f" and up to {new_tokens} new ones" if new_tokens else ""
            new += f" in each of {beams} beams" if beams > 1 else ""
            page = self.layout.page_bytes
            limit = self._max_bytes or f"{self.most_pages * page}, its share of the free memory"
            raise ValueError(
                f"{name} has {length} tokens{new}, which need {need * page} bytes of cache; "
                f"max_cache_bytes is {limit}"
            )

    def longest_row(self) -> int:
        """The most tokens that a row may reach. Its last one is never cached."""
        lengths = range(pages_for(self.compiled.context) * PAGE_TOKENS, 0, -PAGE_TOKENS)
        return next((n for n in lengths if self.layout.need(n) <= self.most_pages), 0) + 1

    def reserve(self, length: int, pages: int, largest: StepSize) -> None:
        """Makes the pool large enough for that many pages, within its limit. It must be empty."""
        room = max(self._spare_pages(largest), self.layout.need(length))
        room = max(1, min(room, self.most_pages))
        pages = min(max(pages, self.layout.need(length)), room)
        if self._blocks:
            if length <= self.compiled.length and pages <= self.pool.count:
                return
            pages = max(pages, self.pool.count)
        self.allocate(length, pages, max(pages, room))

    def reserve_share(self, rows: int, largest: StepSize) -> None:
        """Reserves for that many rows of any length, as far as the usual share goes."""
        context = self.compiled.context
        self.most_pages = self._spare_pages(largest)
        self.reserve(context, rows * self.layout.need(context), largest)
        self.usual_pages = self.pool.count  # a larger pool would have to be warmed up again

    def allocate(self, length: int, pages: int, most_pages: int) -> None:
        """A new, empty pool. Its memory may have up to `most_pages`."""
        self._blocks = None
        self.compiled.allocate(length, pages, most_pages)
        is_open_ended = self.layout.like.is_cpu and not self._max_bytes
        most_unused = _MOST_UNUSED_BYTES // self.layout.page_bytes if is_open_ended else pages
        pool = Pool(self.layout, pages, self.compiled.copy_page, most_unused)
        self._blocks = BlockManager(pool, self.compiled.switch, self._shares_prefixes)

    def free(self) -> None:
        self._blocks = None
        self.compiled.suspend()

    def _spare_pages(self, largest: StepSize) -> int:
        """The pages that there is memory for: the usual share, unless that step would not fit."""
        if self._max_bytes:
            return self.usual_pages
        left = self._free_bytes - self.compiled.step_memory.estimate(largest)
        room = max(left, int(self._free_bytes * _LEAST_SHARE))
        return min(self.usual_pages, room // self.layout.page_bytes)
