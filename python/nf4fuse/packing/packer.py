"""The front end of csrc/packer.h."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from .. import _C, threads
from ..checks import integer, positive_int
from . import prompts as forms
from .prompts import LARGEST_ID, Prompt

MAX_PADDED_TOKENS = 2**31


@dataclass(frozen=True, eq=False, slots=True)
class Batch:
    """The tensors are int64, [rows, width]. Real rows come first, and fillers after."""

    input_ids: Tensor
    attention_mask: Tensor
    position_ids: Tensor  # 0 for padding
    indices: list[int]  # each real row's place among the prompts


class Packed(Sequence[Batch]):
    """The batches of `pack`, the widest first. `padding` is the share of padding and fillers."""

    def __init__(self, plan: _C.Plan, arrays: Sequence[np.ndarray], real_tokens: int) -> None:
        self._arrays = arrays
        self._order = plan.order
        self._starts = plan.starts
        self.padding = 1 - real_tokens / plan.padded_tokens if real_tokens else 0.0

    def __len__(self) -> int:
        return len(self._arrays)

    @overload
    def __getitem__(self, number: int) -> Batch: ...
    @overload
    def __getitem__(self, number: slice) -> list[Batch]: ...
    def __getitem__(self, number: int | slice) -> Batch | list[Batch]:
        try:
            b = range(len(self))[number]
        except IndexError:
            raise IndexError(f"there are {len(self)} batches, so none is number {number}") from None
        return [*map(self._batch, b)] if isinstance(b, range) else self._batch(b)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._batch, range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self._order)} prompts in {len(self)} batches, {self.padding:.1%} padding>"

    def unpack(self, results_per_batch: Iterable[Iterable[Any]]) -> list[Any]:
        """One result for each prompt, in the caller's order, from one for each row."""
        batches = forms.as_list("results_per_batch", results_per_batch)
        if len(batches) != len(self):
            raise ValueError(f"there are {len(self)} batches, and results for {len(batches)}")
        ordered = [None] * len(self._order)
        for b, results in enumerate(batches):
            rows = results_of_batch(b, results, self._arrays[b].shape[1])
            for index, result in zip(self._indices(b), rows, strict=False):
                ordered[index] = result
        return ordered

    def _batch(self, b: int) -> Batch:
        # Unlike a tensor's slices, these have storages of their own size, to save or send.
        view = torch.from_numpy
        planes = self._arrays[b]
        return Batch(view(planes[0]), view(planes[1]), view(planes[2]), self._indices(b))

    def _indices(self, b: int) -> list[int]:
        return self._order[self._starts[b] : self._starts[b + 1]]


def pack(
    prompts: Iterable[Prompt],
    micro_batch_size: int | None = None,
    *,
    token_budget: int | None = None,
    pad_id: int = 0,
    side: str = "left",
    multiple_of: int = 1,
    tokenizer: Any = None,
) -> Packed:
    """Sorts prompts by length, and pads them into batches. `.unpack` restores the order.

    Args:
        prompts: lists of ids, 1-D arrays or tensors, or strings; or one 2-D array or tensor.
        micro_batch_size: every batch has exactly this many rows. Fillers copy a real one.
        token_budget: the most rows x width. Alone, it gives the fewest batches, and among those the
            least padding. With neither it nor a size, there is one batch.
        side: where the padding goes: "left" or "right".
        multiple_of: every width is a multiple of this.
        tokenizer: one from transformers, for strings. Ids must then be in its vocabulary.
    """
    size, budget = checked_limits(micro_batch_size, token_budget)
    multiple = checked_size("multiple_of", multiple_of)
    if not 0 <= (pad_id := integer("pad_id", pad_id)) <= LARGEST_ID:
        raise ValueError(f"pad_id must be from 0 to 2**63 - 1, got {pad_id}")
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', got {side!r}")

    forms.check_tokenizer(tokenizer)
    rows = _vectors(prompts, tokenizer)
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if rows:
        forms.check_length(f"prompt {lengths.argmin()}", lengths.min())
        name = f"prompt {lengths.argmax()}"
        longest = int(lengths.max())
        _check_total(longest)
        check_budget(name, longest, size, budget, longest + -longest % multiple)
    plan = _C.Plan(lengths, size or 0, budget or 0, multiple)
    _check_total(plan.padded_tokens)

    largest = len(tokenizer) - 1 if isinstance(tokenizer, Sized) else LARGEST_ID

    def convert(index: int) -> list[int]:
        return forms.checked_ids(f"prompt {index}", rows[index], largest)

    arrays = plan.fill(tuple(rows), convert, largest, pad_id, side == "left", threads.count())
    return Packed(plan, arrays, int(lengths.sum()))


def group(lengths: Sequence[int], size: int | None, budget: int | None) -> list[list[int]]:
    """The indices of the batches that `pack` would make. A length past the budget is alone."""
    plan = _C.Plan(np.minimum(lengths, MAX_PADDED_TOKENS), size or 0, budget or 0, 1)
    order = plan.order
    return [order[start:end] for start, end in itertools.pairwise(plan.starts)]


def checked_size(name: str, value: Any) -> int:
    if (size := positive_int(name, value)) > MAX_PADDED_TOKENS:
        raise ValueError(f"{name} must be at most 2**31, got {size}")
    return size


def checked_limits(size: Any, budget: Any) -> tuple[int | None, int | None]:
    if budget is not None:  # a larger one means the same, since no batch may be larger
        budget = min(positive_int("token_budget", budget), MAX_PADDED_TOKENS)
    return None if size is None else checked_size("micro_batch_size", size), budget


def check_budget(name: str, length: int, size: int | None, budget: int | None, width: int) -> None:
    rows = size or 1
    if budget is not None and rows * width > budget:
        batch = f", so its batch has {rows} x {width}" if rows * width > length else ""
        raise ValueError(f"{name} has {length} tokens{batch}, past the token budget of {budget}")


def results_of_batch(number: int, results: Any, rows: int) -> list[Any]:
    found = forms.as_list(f"the results of batch {number}", results)
    if len(found) != rows:
        raise ValueError(
            f"batch {number} has {rows} rows, counting any fillers, and got {len(found)} results"
        )
    return found


def _check_total(tokens: int) -> None:
    if tokens > MAX_PADDED_TOKENS:
        raise ValueError(
            f"one call packs at most 2**31 padded tokens, and this needs at least {tokens}; "
            "pass fewer prompts at a time"
        )


def _vectors(prompts: Any, tokenizer: Any) -> list[Any]:
    if isinstance(prompts, Tensor) and not prompts.is_nested:
        prompts = forms.as_array("prompts", prompts)  # one copy from a GPU, and not one a row
    rows = forms.as_list("prompts", prompts)
    if set(map(type, rows)) <= {list, tuple}:
        return rows
    texts = {}
    for index, row in enumerate(rows):
        if isinstance(row, str):
            forms.check_text(f"prompt {index}", row, tokenizer)
            texts[index] = row
        else:
            rows[index] = forms.as_vector(f"prompt {index}", row)
    if texts:
        for index, ids in zip(texts, forms.tokenize(tokenizer, [*texts.values()]), strict=True):
            rows[index] = ids
    return rows
