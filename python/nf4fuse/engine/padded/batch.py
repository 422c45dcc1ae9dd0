"""A padded batch, from its prompts to its last token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...packing import pack
from ..model import Model
from ..next_tokens import pick
from ..rows import Row
from ..runner import Load
from . import caches
from .scores import logit_transform, score_prompts

_DROP_SHARE = 1 / 8  # of finished rows, from which a smaller batch repays copying the cache
_PIECE = 1024  # tokens of a long padded batch that are prefilled at a time


class PaddedBatch:
    """Rows that the model decodes together. With a size, the model always sees that many rows.

    `rows` are in the order of the model's input, where any fillers follow them. The cache holds
    all their tokens but the last, and `_sources` says in which of its rows.
    """

    def __init__(self, model: Model, rows: Sequence[Row], size: int | None) -> None:
        self._model = model
        self._size = size
        self.rows = list(rows)
        self._cache: Any = None
        self._mask: Tensor | None = None
        self._width = 0
        self._sources: list[int] = []
        self.is_new = True

    def step(self) -> Load:
        """Gives every live row one token, and scores its prompt first if that is asked for."""
        if not (live := [row for row in self.rows if row.is_live]):
            return Load()
        lengths = [row.length for row in live]
        self.is_new = False
        if unscored := [row for row in live if row.awaits_scoring]:
            self._score(unscored)
            count = len(live)
        else:
            if self._may_continue(live):
                logits = self._continue()
                lengths = [1] * len(live)
            else:
                logits = self._start(live)
            self._sources = pick(self.rows, logits)
            count = len(logits)
        count = self._size or count
        places = len(live) * max(lengths)
        return Load(count, count - len(live), places, places - sum(lengths))

    @property
    def may_pause(self) -> bool:
        """Whether other batches may run between its steps. Odd models may hide some state."""
        return self._cache is None or self._is_movable

    def may_join(self, other: "PaddedBatch") -> bool:
        """Whether their caches can merge. Their rows must also be fit to share a batch."""
        return self._is_movable and other._is_movable

    def absorb(self, other: "PaddedBatch") -> None:
        """Takes over the live rows of another batch, with their keys and values."""
        self._regroup([self, other])

    @property
    def _is_movable(self) -> bool:
        return caches.is_plain(self._cache)

    def _score(self, rows: Sequence[Row]) -> None:
        """Scores the prompts. A row gets its first token too, but no cache is left."""
        for row, logits in score_prompts(self._model, rows, self._size):
            row.end_scoring()
            if row.is_live:
                pick([row], logits)

    def _start(self, live: Sequence[Row]) -> Tensor:
        (batch,) = pack([row.prompt + row.tokens for row in live], self._size)
        self.rows = [live[index] for index in batch.indices]
        self._width = batch.input_ids.shape[1]
        self._cache = None
        self._set_mask(batch.attention_mask)
        ids = batch.input_ids
        positions = batch.position_ids
        model = self._model
        done = 0
        # To hide padding, transformers builds [rows, new tokens, all tokens].
        is_known = model.may_pad_left and logit_transform(model.inner) is not None
        if self._mask is not None and is_known and model.rope.is_fixed:
            for end in range(_PIECE, self._width, _PIECE):
                piece = ids[:, done:end], self._mask[:, :end], positions[:, done:end]
                _, self._cache = model.step(*piece, self._cache)
                done = end
        return self._run(ids[:, done:], positions[:, done:])

    def _may_continue(self, live: Sequence[Row]) -> bool:
        """Whether the cache serves the next step. If not, the live rows are prefilled again."""
        lengths = {row.length for row in live}
        has_stale_keys = any(switch + 1 in lengths for switch in self._model.rope.switches)
        if self._cache is None or has_stale_keys or self._width >= self._model.context:
            return False
        return not self._has_moved or self._is_movable

    @property
    def _has_moved(self) -> bool:
        return self._sources != list(range(len(self.rows)))

    def _continue(self) -> Tensor:
        """Feeds the model the last tokens."""
        live = sum(row.is_live for row in self.rows)
        is_sparse = not self._size and live <= (1 - _DROP_SHARE) * len(self.rows)
        if self._has_moved or (is_sparse and self._is_movable):
            self._regroup([self])
        self._width += 1
        if self._mask is not None:
            self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        slots = self._filled(self.rows)
        # A finished row stays put, or it could switch the rope.
        positions = torch.tensor([[row.length - 1 if row.is_live else 0] for row in slots])
        return self._run(torch.tensor([[row.last_token] for row in slots]), positions)

    def _regroup(self, batches: Sequence["PaddedBatch"]) -> None:
        """Leaves their live rows, each in its own row of the cache, and no needless padding."""
        rows: list[Row] = []
        parts = []
        for batch in batches:
            if kept := [slot for slot, row in enumerate(batch.rows) if row.is_live]:
                rows += [batch.rows[slot] for slot in kept]
                sources = [batch._sources[slot] for slot in kept]
                parts.append(caches.Part(batch._cache, batch._width, sources))
        if not rows:  # another thread has just cancelled them
            return
        lengths = [row.length - 1 for row in self._filled(rows)]
        parts[-1].slots.extend(parts[-1].slots[-1:] * (len(lengths) - len(rows)))
        self.rows = rows
        self._sources = list(range(len(rows)))
        self._width = max(lengths)
        self._cache = caches.gather(parts, self._width)
        self._set_mask((torch.arange(self._width, 0, -1) <= torch.tensor(lengths)[:, None]).long())

    def _filled(self, rows: list[Row]) -> list[Row]:
        return rows + rows[-1:] * ((self._size or 0) - len(rows))

    def _set_mask(self, mask: Tensor) -> None:
        self._mask = None if mask.all() else mask.to(self._model.device)

    def _run(self, ids: Tensor, positions: Tensor) -> Tensor:
        logits, self._cache = self._model.step(ids, self._mask, positions, self._cache)
        return logits
