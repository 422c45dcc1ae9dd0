"""The one decoding loop."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..packing import pack
from .model import Model
from .sampling import Sampler
from .scores import not_a_number
from .text import Text

_DROP_SHARE = 1 / 8  # of finished rows, from which a smaller batch repays copying the cache


@dataclass(eq=False)
class Row:
    """One prompt, and what has become of it."""

    name: str
    prompt: list[int]
    max_new_tokens: int
    end_ids: frozenset[int]
    sampler: Sampler
    text: Text
    tokens: list[int] = field(default_factory=list)
    finish_reason: str = ""  # "stop" or "length", once it has finished
    is_cancelled: bool = False  # any thread may set it

    @property
    def is_live(self) -> bool:
        return not (self.finish_reason or self.is_cancelled)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token not in self.end_ids:
            self.text.add(token)
        if token in self.end_ids or self.text.has_stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_new_tokens:
            self.finish_reason = "length"


def steps(model: Model, rows: Sequence[Row], size: int | None) -> Iterator[None]:
    """Each step gives every live row one token. With a size, the model sees that many rows.

    The rows must be a batch that `Batcher.plan` made.
    """
    batch = None
    while live := [row for row in rows if row.is_live]:
        with torch.no_grad():  # not around the yield, where the caller's code runs
            if batch is None or not batch.advance():
                batch = _Batch(model, live, size)
            batch.pick()
        yield


class _Batch:
    """Rows in the order of the model's input, where any fillers follow them."""

    def __init__(self, model: Model, rows: Sequence[Row], size: int | None) -> None:
        (batch,) = pack([row.prompt + row.tokens for row in rows], size)
        self.model, self.is_fixed = model, size is not None
        self.rows = [rows[index] for index in batch.indices]
        self.width, self.cache = batch.input_ids.shape[1], None
        self.mask = None if batch.attention_mask.all() else batch.attention_mask.to(model.device)
        self.positions = batch.position_ids.to(model.device) if model.takes_positions else None
        self._run(batch.input_ids)

    def _run(self, ids: Tensor) -> None:
        self.logits, self.cache = self.model.step(ids, self.mask, self.positions, self.cache)

    def pick(self) -> None:
        largest, tokens = self.logits.max(1)
        live = [(slot, row) for slot, row in enumerate(self.rows) if row.is_live]
        for slot, row in live:
            if not row.sampler.sampling.is_greedy:
                tokens[slot] = row.sampler.draw(self.logits[slot])
        peaks, picked = largest.tolist(), tokens.tolist()
        for slot, row in live:
            if not math.isfinite(peaks[slot]):
                raise not_a_number(row.name)
            row.add(picked[slot])

    def advance(self) -> bool:
        """Feeds the model the last tokens. False if the live rows must start afresh instead."""
        lengths = {len(row.prompt) + len(row.tokens) for row in self.rows if row.is_live}
        has_stale_keys = any(switch + 1 in lengths for switch in self.model.rope.switches)
        if self.cache is None or has_stale_keys or self.width >= self.model.context:
            return False
        count = len(self.logits) if self.is_fixed else self._drop_finished()
        slots = self.rows + self.rows[-1:] * (count - len(self.rows))
        self.width += 1
        if self.mask is not None:
            self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        if self.positions is not None:  # a finished row stays put, or it could switch the rope
            places = [
                [len(row.prompt) + len(row.tokens) - 1 if row.is_live else 0] for row in slots
            ]
            self.positions = torch.tensor(places, device=self.model.device)
        self._run(torch.tensor([(row.tokens or row.prompt)[-1:] for row in slots]))
        return True

    def _drop_finished(self) -> int:
        """Gives the count of rows left."""
        kept = [slot for slot, row in enumerate(self.rows) if row.is_live]
        if 0 < len(kept) <= (1 - _DROP_SHARE) * len(self.rows) and _is_plain(self.cache):
            self.cache.reorder_cache(torch.tensor(kept))  # type: ignore[attr-defined]
            self.rows = [self.rows[slot] for slot in kept]
            self.mask = None if self.mask is None else self.mask[kept]
        return len(self.rows)


def _is_plain(cache: object) -> bool:
    """Whether it holds nothing but keys and values, and may change its number of rows."""
    from transformers import cache_utils

    plain = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    return type(cache) is cache_utils.DynamicCache and all(type(x) in plain for x in cache.layers)
