"""The arguments of the backward passes, already validated. None of their tensors is empty."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..nf4 import NF4Weight
from .projection import LoRA


class Linear(NamedTuple):
    """One whole weight of a projection."""

    weight: NF4Weight | Tensor
    loras: tuple[LoRA, ...]
    grad: Tensor  # [B, T, the weight's rows]: of its product, with the LoRAs' terms


class Gradients(NamedTuple):
    """What a projection's backward pass fills. All are contiguous."""

    x: Tensor | None  # None if only the LoRAs need theirs
    gate: Tensor | None = None  # if there is a gate, and x has a gradient
    loras: Sequence[tuple[Tensor, Tensor]] = ()  # of down and up, for each LoRA of each weight


class Sequences(NamedTuple):
    """Cuts a batch of one row into sequences, which each attend to their own keys alone.

    A sequence's queries are the last of its keys. A bias is [1, heads, 1, keys], and there is no
    mask. Starts run from 0 to the count of all queries, or of all keys.
    """

    query_starts: list[int]
    key_starts: list[int]
    queries: Tensor  # the same two, as int32 on the device
    keys: Tensor

    def spans(self) -> list[tuple[slice, slice]]:
        """Each sequence's queries and keys."""
        queries = map(slice, self.query_starts, self.query_starts[1:])
        keys = map(slice, self.key_starts, self.key_starts[1:])
        return list(zip(queries, keys, strict=True))
