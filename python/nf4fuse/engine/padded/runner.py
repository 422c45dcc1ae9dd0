"""Runs rows in padded batches, which take turns step by step.

New rows are read as a batch of their own, which then joins any other that has room.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ... import backends
from ..model import Model
from ..rows import Group, Row
from ..runner import MOST_BATCHES, Limits, Load, Room, Runner
from .batch import PaddedBatch

_WARM_TOKENS = 512  # well past the last size that has kernels of its own
_ADAPTER_TURN = 16  # steps. Switching adapters has every block described anew.


class TransformersRunner(Runner):
    pads = True

    def __init__(self, model: Model, limits: Limits, reason: str) -> None:
        super().__init__(model, limits)
        self.name = f"transformers, as {reason}"
        self.cached_tokens: int | None = None  # the most rows x width
        if limits.cache_bytes:
            self.cached_tokens = limits.cache_bytes // _bytes_a_token(model)
        self._batches: deque[PaddedBatch] = deque()
        self._chosen: list[PaddedBatch] = []  # the next step's, and those that join it
        # Reading prompts takes far longer than a step. So that a stream of new requests does not
        # stall the running ones, those then get as many seconds.
        self._owed = 0.0
        self._turn = 0  # steps since running batches last switched adapters

    def check_cache(self, name: str, length: int, new_tokens: int, beams: int = 1) -> None:
        rows, most = self.limits.size or beams, self.cached_tokens
        if new_tokens and most is not None and rows * (length + new_tokens) > most:
            raise ValueError(
                f"{name} has {length} tokens and up to {new_tokens} new ones; max_cache_bytes is "
                f"{self.limits.cache_bytes}, which holds {most // rows} for each row of a batch"
            )

    def longest_row(self) -> int:
        if self.cached_tokens is None:
            return self.model.context
        return self.cached_tokens // (self.limits.size or 1)

    def warm_ups(self) -> list[Callable[[], object]]:
        """Batches of each power of two, for the NF4 layers. Attention has too many forms."""
        model, rows = self.model, self.limits.size or 1
        like = torch.empty(0, dtype=model.inner.dtype, device=model.device)
        if not model.is_patched or backends.describe(like) != "triton":
            return []
        most = min(min(_WARM_TOKENS, self.budget(False)) // rows, model.context)
        widths = [1 << power for power in range(max(most, 1).bit_length())]
        batches = [torch.zeros(rows, width, dtype=torch.int64) for width in widths]
        return [functools.partial(model.read, ids, last_only=True) for ids in batches]

    def batch(self, running: Sequence[Group]) -> Room | None:
        """A refill costs a call and a copy of the cache, so it waits until half is free."""
        batch = _Batch(self)
        return batch if all(map(batch.take, running)) and batch.share <= 1 / 2 else None

    def memory(self) -> Room:
        return _Memory(self)

    def choose(self, running: Sequence[Group]) -> list[Group]:
        groups = {row: group for group in running for row in group.rows}
        self._batches = deque(b for b in self._batches if any(row in groups for row in b.rows))
        if len({group.request for group in running}) == 1 or not self._batches:
            self._owed = 0.0  # and so one caller's batches do not depend on the clock
        if rows := self._new_rows(running):
            self._chosen = [PaddedBatch(self.model, rows, self.limits.size)]
        else:
            self._chosen = [self._next_batch()]
            for other in list(self._batches):
                if self._may_join(other, groups):
                    self._batches.remove(other)
                    self._chosen.append(other)
        rows = [row for batch in self._chosen for row in batch.rows if row in groups]
        return list(dict.fromkeys(groups[row] for row in rows))

    def run(self) -> Load:
        (batch, *others), self._chosen, start = self._chosen, [], time.perf_counter()
        for other in others:
            batch.absorb(other)
        is_new = batch.is_new
        self.model.activate(batch.rows[0].adapter)
        load, seconds = batch.step(), time.perf_counter() - start
        self._owed = seconds * bool(self._batches) if is_new else self._owed - seconds
        if any(row.is_live for row in batch.rows):
            self._batches.append(batch)
        return load

    def release(self, group: Group) -> None:
        self._batches = deque(b for b in self._batches if any(row.is_live for row in b.rows))

    def _next_batch(self) -> PaddedBatch:
        active, batch = self.model.adapter, self._batches[0]
        if self._turn < _ADAPTER_TURN:
            batch = next((b for b in self._batches if b.rows[0].adapter == active), batch)
        self._turn = self._turn + 1 if batch.rows[0].adapter == active else 0
        self._batches.remove(batch)
        return batch

    def _new_rows(self, running: Sequence[Group]) -> list[Row]:
        if self._owed > 0 or not all(batch.may_pause for batch in self._batches):
            return []
        # Each batch holds a cache, which a brief row never keeps.
        is_full = len(self._batches) >= (MOST_BATCHES if self.cached_tokens is None else 1)
        started, batch = {row for batch in self._batches for row in batch.rows}, _Batch(self)
        for group in running:
            if group.rows[0] not in started and (not is_full or group.rows[0].is_brief):
                batch.take(group)
        return batch.rows

    def _may_join(self, other: PaddedBatch, groups: dict[Row, Group]) -> bool:
        rows = (row for batch in (*self._chosen, other) for row in batch.rows if row in groups)
        together = dict.fromkeys(groups[row] for row in rows)
        return self._chosen[0].may_join(other) and all(map(_Batch(self).take, together))


class _Batch:
    """Which groups may share a batch. `share` is how much of it they fill."""

    def __init__(self, runner: TransformersRunner) -> None:
        self._runner, self.rows, self.share = runner, list[Row](), 0.0
        self._kind: Hashable = None
        self._width = self._longest = self._most_new = 0

    def take(self, group: Group) -> bool:
        runner, first, new = self._runner, group.rows[0], _steps_left(group.rows[0])
        kind = first.awaits_scoring, new > 0, runner.model.kind(first.length, new), group.isolation
        count, width = len(self.rows) + len(group.rows), max(self._width, runner.cost(first, new))
        longest, most_new = max(self._longest, first.length), max(self._most_new, new)
        size = runner.limits.size
        share = count / size if size else count * width / runner.budget(new > 0)
        fits = share <= 1 and kind == self._kind
        if new and runner.cached_tokens is not None:
            fits = fits and (size or count) * (longest + most_new) <= runner.cached_tokens
        if self.rows and not fits:
            return False
        self.rows += group.rows
        self.share, self._kind, self._width = share, kind, width
        self._longest, self._most_new = longest, most_new
        return True


class _Memory:
    """A few batches' worth of rows, and as many brief ones, so that those never wait for others."""

    def __init__(self, runner: TransformersRunner) -> None:
        self._runner, self._batches = runner, [0.0, 0.0]

    def take(self, group: Group) -> bool:
        first, size, new = group.rows[0], self._runner.limits.size, _steps_left(group.rows[0])
        each = 1 / size if size else self._runner.cost(first, new) / self._runner.budget(new > 0)
        total = self._batches[first.is_brief] + min(1, each * len(group.rows))
        if total > MOST_BATCHES + 1e-9:
            return False
        self._batches[first.is_brief] = total
        return True


def _steps_left(row: Row) -> int:
    """Counts the decode steps to come.

    Scoring gives a row its first token too, so with no more to come it never decodes.
    """
    left = row.max_new_tokens - len(row.tokens)
    return 0 if row.awaits_scoring and left == 1 else left


def _bytes_a_token(model: Model) -> int:
    """The bytes of a token's keys and values in every layer, as far as a config says."""
    whole: Any = model.config
    configs = getattr(whole, "per_layer_config", None) or [whole] * whole.num_hidden_layers
    values = 0
    for config in configs:  # Gemma 4's differ
        heads = getattr(config, "num_attention_heads", None) or 1
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        values += 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
    return int(values * model.inner.dtype.itemsize)
