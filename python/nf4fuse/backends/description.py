"""A whole model as ops, which is all that the engine knows of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .delta_net import DeltaNet, RecurrentState
from .program import Op, PagedState, Projection

State = PagedState | RecurrentState


class Positions(NamedTuple):
    """All that depends on a token's position, up to some length."""

    tables: dict[str, Tensor]  # [length, any]. Ops read the rows of their tokens by that name.
    slopes: Tensor | None = None  # of every Attention, like the next
    bias: Tensor | None = None


class Description(NamedTuple):
    like: Tensor  # has the dtype and the device of its values
    vocabulary: int  # the width of LOGITS
    start: list[Op]  # from "ids" to HIDDEN, and any LAYER_INPUTS
    blocks: list[list[Op]]  # each from HIDDEN to HIDDEN
    end: list[Op]  # from HIDDEN to LOGITS
    positions: Callable[[int], Positions]  # given a length
    aliases: Mapping[int, int]  # ids that are embedded as others

    @property
    def states(self) -> list[State]:
        """What its ops keep between steps, in their order."""
        return [state for ops in self.blocks for state in states_of(ops)]

    def embedded_ids(self, ids: np.ndarray) -> np.ndarray:
        """What `start` is given for those ids."""
        for alias, target in self.aliases.items():
            ids = np.where(ids == alias, target, ids)
        return ids


def states_of(ops: Sequence[Op]) -> list[State]:
    """The paged and the recurrent states that the ops write."""
    caches = [op.cache for op in ops if isinstance(op, Projection)]
    states = [op.state for op in ops if isinstance(op, DeltaNet)]
    return [each for each in (*caches, *states) if isinstance(each, PagedState | RecurrentState)]
