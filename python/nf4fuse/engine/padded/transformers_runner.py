"""Runs rows in padded batches, which take turns step by step.

New rows are prefilled as a batch of their own, which then joins any other that has room.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ... import backends
from ..model import Model
from ..rows import Group, Row
from ..runner import MOST_BATCHES, Capacity, Limits, Load, Runner
from .batch import PaddedBatch

_WARM_TOKENS = 512  # well past the last size that has kernels of its own
_ADAPTER_TURN = 16  # steps. Switching adapters has every block described anew.


class Plan(NamedTuple):
    groups: list[Group]
    batches: list[PaddedBatch]  # the step's, and those that join it


class TransformersRunner(Runner[Plan]):
    pads = True

    def __init__(self, model: Model, limits: Limits, reason: str) -> None:
        super().__init__(model, limits)
        self.name = f"transformers, as {reason}"
        self.cached_tokens: int | None = None  # the most rows x width
        if limits.max_cache_bytes:
            self.cached_tokens = limits.max_cache_bytes // _bytes_a_token(model)
        self._batches: deque[PaddedBatch] = deque()
        # Prefill takes far longer than a step. So that a stream of new requests does not
        # stall the running ones, those then get as many seconds.
        self._decode_credit_seconds = 0.0
        self._turn = 0  # steps since running batches last switched adapters

    def check_cache(self, name: str, length: int, new_tokens: int, beams: int = 1) -> None:
        rows = self.limits.micro_batch_size or beams
        most = self.cached_tokens
        if new_tokens and most is not None and rows * (length + new_tokens) > most:
            raise ValueError(
                f"{name} has {length} tokens and up to {new_tokens} new ones; max_cache_bytes is "
                f"{self.limits.max_cache_bytes}, which holds {most // rows} for each row of a batch"
            )

    def longest_row(self) -> int:
        if self.cached_tokens is None:
            return self.model.context
        return self.cached_tokens // (self.limits.micro_batch_size or 1)

    def warm_ups(self) -> list[Callable[[], object]]:
        """Batches of each power of two, for the NF4 layers. Attention has too many forms."""
        model = self.model
        rows = self.limits.micro_batch_size or 1
        like = torch.empty(0, dtype=model.inner.dtype, device=model.device)
        if not model.is_patched:
            return []
        backend = backends.find(None, like)
        if isinstance(backend, str) or not backend.TRAITS.compiles:
            return []
        most = min(min(_WARM_TOKENS, self.budget(False)) // rows, model.context)
        widths = [1 << power for power in range(max(most, 1).bit_length())]
        batches = [torch.zeros(rows, width, dtype=torch.int64) for width in widths]
        return [functools.partial(model.prefill, ids, last_only=True) for ids in batches]

    def batch(self, running: Sequence[Group]) -> Capacity | None:
        """A refill costs a call and a copy of the cache, so it waits until half is free."""
        batch = _Batch(self)
        return batch if all(map(batch.try_add, running)) and batch.share <= 1 / 2 else None

    def memory(self) -> Capacity:
        return _Memory(self)

    def plan(self, running: Sequence[Group]) -> Plan:
        groups = {row: group for group in running for row in group.rows}
        self._batches = deque(b for b in self._batches if any(row in groups for row in b.rows))
        if len({group.request for group in running}) == 1 or not self._batches:
            # And so one caller's batches do not depend on the clock.
            self._decode_credit_seconds = 0.0
        if rows := self._new_rows(running):
            chosen = [PaddedBatch(self.model, rows, self.limits.micro_batch_size)]
        else:
            chosen = [self._next_batch()]
            for other in list(self._batches):
                if self._may_join(chosen, other, groups):
                    self._batches.remove(other)
                    chosen.append(other)
        rows = [row for batch in chosen for row in batch.rows if row in groups]
        return Plan(list(dict.fromkeys(groups[row] for row in rows)), chosen)

    def run(self, plan: Plan) -> Load:
        start = time.perf_counter()
        batch, *others = plan.batches
        for other in others:
            batch.absorb(other)
        is_new = batch.is_new
        self.model.activate(batch.rows[0].params.adapter)
        load = batch.step()
        seconds = time.perf_counter() - start
        if is_new:
            self._decode_credit_seconds = seconds if self._batches else 0.0
        else:
            self._decode_credit_seconds -= seconds
        if any(row.is_live for row in batch.rows):
            self._batches.append(batch)
        return load

    def release(self, group: Group) -> None:
        self._batches = deque(b for b in self._batches if any(row.is_live for row in b.rows))

    def _next_batch(self) -> PaddedBatch:
        active = self.model.adapter
        batch = self._batches[0]
        if self._turn < _ADAPTER_TURN:
            batch = next((b for b in self._batches if b.rows[0].params.adapter == active), batch)
        self._turn = self._turn + 1 if batch.rows[0].params.adapter == active else 0
        self._batches.remove(batch)
        return batch

    def _new_rows(self, running: Sequence[Group]) -> list[Row]:
        if self._decode_credit_seconds > 0 or not all(batch.may_pause for batch in self._batches):
            return []
        # Each batch holds a cache, which a prefill-only row never keeps.
        is_full = len(self._batches) >= (MOST_BATCHES if self.cached_tokens is None else 1)
        started = {row for batch in self._batches for row in batch.rows}
        batch = _Batch(self)
        for group in running:
            if group.rows[0] not in started and (not is_full or group.rows[0].is_prefill_only):
                batch.try_add(group)
        return batch.rows

    def _may_join(
        self, chosen: list[PaddedBatch], other: PaddedBatch, groups: dict[Row, Group]
    ) -> bool:
        rows = (row for batch in (*chosen, other) for row in batch.rows if row in groups)
        joined = dict.fromkeys(groups[row] for row in rows)
        return chosen[0].may_join(other) and all(map(_Batch(self).try_add, joined))


class _Batch:
    """Which groups may share a batch. `share` is how much of it they fill."""

    def __init__(self, runner: TransformersRunner) -> None:
        self._runner = runner
        self.rows: list[Row] = []
        self.share = 0.0
        self._kind: Hashable = None
        self._width = self._longest = self._most_new = 0

    def try_add(self, group: Group) -> bool:
        runner = self._runner
        first = group.rows[0]
        new = _steps_left(group.rows[0])
        kind = first.awaits_scoring, new > 0, runner.model.kind(first.length, new), group.isolation
        count = len(self.rows) + len(group.rows)
        width = max(self._width, runner.cost(first, new))
        longest = max(self._longest, first.length)
        most_new = max(self._most_new, new)
        size = runner.limits.micro_batch_size
        share = count / size if size else count * width / runner.budget(new > 0)
        fits = share <= 1 and kind == self._kind
        if new and runner.cached_tokens is not None:
            fits = fits and (size or count) * (longest + most_new) <= runner.cached_tokens
        if self.rows and not fits:
            return False
        self.rows += group.rows
        self.share = share
        self._kind = kind
        self._width = width
        self._longest = longest
        self._most_new = most_new
        return True


class _Memory:
    """A few batches' worth of rows, and as many prefill-only ones, which then never wait."""

    def __init__(self, runner: TransformersRunner) -> None:
        self._runner = runner
        self._batches = [0.0, 0.0]

    def try_add(self, group: Group) -> bool:
        first = group.rows[0]
        size = self._runner.limits.micro_batch_size
        new = _steps_left(group.rows[0])
        each = 1 / size if size else self._runner.cost(first, new) / self._runner.budget(new > 0)
        total = self._batches[first.is_prefill_only] + min(1, each * len(group.rows))
        if total > MOST_BATCHES + 1e-9:
            return False
        self._batches[first.is_prefill_only] = total
        return True


def _steps_left(row: Row) -> int:
    """Counts the decode steps to come.

    Scoring gives a row its first token too, so with no more to come it never decodes.
    """
    left = row.tokens_left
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
