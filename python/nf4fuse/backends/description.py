"""A whole model as ops, which is all that the engine knows of it."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .program import Attention, Op, PagedState


class Positions(NamedTuple):
    """All that depends on a token's position, up to some length."""

    tables: dict[str, Tensor]  # [length, any]. Ops read the rows of their tokens by that name.
    slopes: Tensor | None = None  # of every Attention, like the next
    bias: Tensor | None = None


class Description(NamedTuple):
    like: Tensor  # has the dtype and the device of its values
    vocabulary: int  # the width of LOGITS
    start: list[Op]  # from "ids" to HIDDEN
    blocks: list[list[Op]]  # each from HIDDEN to HIDDEN
    end: list[Op]  # from HIDDEN to LOGITS
    positions: Callable[[int], Positions]  # given a length

    @property
    def states(self) -> list[PagedState]:
        """What its ops keep between steps, in their order."""
        caches = [op.cache for ops in self.blocks for op in ops if isinstance(op, Attention)]
        return list(dict.fromkeys(cache for cache in caches if isinstance(cache, PagedState)))
