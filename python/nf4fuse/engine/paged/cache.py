"""The engine's memory: how large a pool it may have, and the program that runs on that pool."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ... import backends, resources
from ...backends import cpu, reference, trust
from ...backends.attention import WIDEST_GPU_HEAD
from ...backends.program import PAGE_TOKENS
from ...errors import DeviceMemoryError
from ...hf.describe_model import Description
from ...hf.layers import UnsupportedError
from ...torch_compat import is_any_autocast_on
from ..model import Model
from . import step as steps
from .pasts import Pasts
from .plan import StepSize
from .pool import Layout, Pool, pages_for
from .screen import ScreenedStep
from .step_memory import step_bytes

# Of the free memory, where the caller names no size. Only a single long row may take the second.
_USUAL_SHARE, _LARGEST_SHARE = 0.5, 0.9
_LEAST_SHARE = 1 / 16  # which it keeps however large a step may be, as most steps are far smaller
# A CPU maps pages as they are used, and other programs need its memory too. So where the caller
# names no size, it keeps only this much for prefixes that no row holds.
_MOST_UNUSED_BYTES = 2**31


class Cache:
    """A model's pages of keys and values, with the programs that run steps over them.

    Raises UnsupportedError for a model that the engine cannot run.
    """

    def __init__(self, model: Model, most_bytes: int | None, shares_prefixes: bool) -> None:
        self._shares_prefixes = shares_prefixes
        self._model, self._most_bytes, rope = model, most_bytes, model.rope
        if is_any_autocast_on():
            raise UnsupportedError(model.module, "is called under autocast")
        if len(set(rope.switches)) > 1 or model.context > (rope.dynamic_from or model.context):
            raise UnsupportedError(model.module, "has rotary tables that depend on a row's length")
        self._descriptions: dict[str | None, Description] = {}
        for adapter in reversed(model.adapters):
            model.activate(adapter)
            with rope.lock:
                self._descriptions[adapter] = Description(model.module, model.inner, model.context)
        self._described = self._descriptions[None]
        self.backend = _backend(model, self._described)
        self.vocabulary = self._described.vocabulary
        self.switch = rope.switches[0] if rope.switches else model.context

        keys = [layer.block.qkv.segments[1] for layer in self._described.layers]
        if len({(k.heads, k.head_dim) for k in keys}) > 1:
            raise UnsupportedError(model.module, "has keys of several sizes")
        windows = [layer.window for layer in self._described.layers]
        self.layout = Layout(windows, keys[0].heads, keys[0].head_dim, self._described.like)
        neighbours, page = model.share.neighbours if model.share else 1, self.layout.page_bytes
        free = self._free_bytes = most_bytes or resources.free_memory(model.device) // neighbours
        self.usual_pages = free // page if most_bytes else int(free * _USUAL_SHARE) // page
        self.most_pages = free // page if most_bytes else int(free * _LARGEST_SHARE) // page
        if most_bytes and self.most_pages < self.layout.need(1):
            raise ValueError(
                f"max_cache_bytes must be at least {self.layout.need(1) * page} for this model, "
                f"which is one page of {PAGE_TOKENS} tokens, got {most_bytes}"
            )
        self.length = 0  # the longest row that the program takes
        self.pool: Pool | None = None
        self.pasts: Pasts | None = None
        self.adapter: str | None = None  # whose step runs next
        self.steps: dict[str | None, steps.Step] = {}  # by adapter, all on the one pool
        self._screened: dict[str | None, ScreenedStep] = {}

    @property
    def step(self) -> steps.Step:
        return self.steps[self.adapter]

    @property
    def screened(self) -> ScreenedStep | None:
        return self._screened.get(self.adapter)

    def check(self, name: str, length: int, new_tokens: int, beams: int) -> None:
        """Refuses a row that could never fit.

        With no size named, a row may set out for more tokens than fit. Most end long before.
        """
        new_tokens = new_tokens if self._most_bytes else 0
        if (need := beams * self.layout.need(length + max(new_tokens - 1, 0))) > self.most_pages:
            new = f" and up to {new_tokens} new ones" if new_tokens else ""
            new += f" in each of {beams} beams" if beams > 1 else ""
            page = self.layout.page_bytes
            limit = self._most_bytes or f"{self.most_pages * page}, its share of the free memory"
            raise ValueError(
                f"{name} has {length} tokens{new}, which need {need * page} bytes of cache; "
                f"max_cache_bytes is {limit}"
            )

    def longest_row(self) -> int:
        """A row's last token is never read."""
        lengths = range(pages_for(self._model.context) * PAGE_TOKENS, 0, -PAGE_TOKENS)
        return next((n for n in lengths if self.layout.need(n) <= self.most_pages), 0) + 1

    def reserve(self, length: int, pages: int, largest: StepSize) -> None:
        """Makes the pool large enough for that many pages, within its limit. It must be empty."""
        pages = max(min(pages, self._pages_beside(largest)), self.layout.need(length))
        pages = max(1, min(pages, self.most_pages))
        if self.steps and self.pool and length <= self.length and pages <= self.pool.count:
            return
        length = min(pages_for(max(length, self.length)) * PAGE_TOKENS, self._model.context)
        self.allocate(length, max(pages, self.pool.count if self.pool else 0))

    def allocate(self, length: int, pages: int) -> None:
        """A new pool, and the steps that run on it."""
        self.pool, self.pasts, self.steps, self._screened = None, None, {}, {}  # never two at once
        is_open_ended = self._model.device.type == "cpu" and not self._most_bytes
        most_unused = _MOST_UNUSED_BYTES // self.layout.page_bytes if is_open_ended else pages
        try:
            pool, rotary = Pool(self.layout, pages, most_unused), self._rotary(length)
        except torch.OutOfMemoryError as error:
            advice = f"max_cache_bytes from {pages * self.layout.page_bytes}"
            raise DeviceMemoryError.of(error, "for the cache", advice) from error
        # The tables' width decides how keys are split, and so the bits. It must not depend on
        # earlier rows.
        width = pages_for(self._model.context)
        built: dict[str | None, steps.Step] = {}
        heads: dict[int, cpu.Screen] = {}
        # A capture that failed on one rank alone would put the ranks out of step.
        graphs, first = self._model.share is None, None
        for adapter, described in self._descriptions.items():
            own = steps.build(described, self.backend, pool, rotary, length, width, graphs, first)
            wrap = self._wrapper(adapter)
            built[adapter], first = wrap(own), first or own
            if self.backend is cpu and ScreenedStep.serves(described):
                assert isinstance(own, steps.DirectStep)
                self._screened[adapter] = ScreenedStep(described, own, heads, wrap)
        self.pool, self.steps, self.length = pool, built, length
        self.pasts = Pasts(pool, self.switch, self._shares_prefixes)

    def reserve_share(self, rows: int, largest: StepSize) -> None:
        """Reserves for that many rows of any length, as far as the usual share goes."""
        self.most_pages = self._pages_beside(largest)
        self.reserve(self._model.context, rows * self.layout.need(self._model.context), largest)
        assert self.pool
        self.usual_pages = self.pool.count  # a larger pool would have to be warmed up again

    def _pages_beside(self, largest: StepSize) -> int:
        """The usual share, unless that step would then not fit."""
        if self._most_bytes:
            return self.usual_pages
        left = self._free_bytes - step_bytes(self._described, largest)
        room = max(left, int(self._free_bytes * _LEAST_SHARE))
        return min(self.usual_pages, room // self.layout.page_bytes)

    def _wrapper(self, adapter: str | None) -> Callable[[steps.Step], steps.Step]:
        """What goes around an adapter's steps. On a split model, other ranks must hear of them."""
        return lambda step: step

    def _rotary(self, length: int) -> dict[str, Tensor]:
        """The rotary tables.

        Under longrope, the table of rows past the switch follows that of the others.
        """
        with self._model.rope.lock:
            tables = self._described.rotary_tables(min(length, self.switch))
            if length <= self.switch:
                return tables
            long = self._described.rotary_tables(length)
        return {name: torch.cat([table, long[name]]) for name, table in tables.items()}


def _backend(model: Model, described: Description) -> backends.Backend:
    backend = backends.find(None, described.like)
    refuse = functools.partial(UnsupportedError, model.module)
    if isinstance(backend, str) and model.share:  # stock code cannot run it
        trust.warn_once(backend)
        return reference
    if isinstance(backend, str):
        raise refuse(f"has no kernels here: {backend}")
    is_wide = described.layers[0].block.qkv.segments[0].head_dim > WIDEST_GPU_HEAD
    if is_wide and backend not in (cpu, reference):
        raise refuse(f"has heads of over {WIDEST_GPU_HEAD}")
    return backend
