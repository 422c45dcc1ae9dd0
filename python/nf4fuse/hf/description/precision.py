"""What autocast means for ops that run step by step."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import backends
from ...backends import Backend
from .layers import HALVES, LayerReader


class Precision(NamedTuple):
    widens: bool = False  # see LayerReader
    narrow: torch.dtype | None = None  # see Stepwise

    def reader(self, like: Tensor, backend: Backend) -> LayerReader:
        return LayerReader(like.dtype, like.device, backend.TRAITS.widest_head, self.widens, True)


def precision_of(like: Tensor, backend: Backend, autocast: torch.dtype | None) -> Precision | str:
    """The precision for a model with values like that tensor, or why ops cannot run it.

    A float32 model stays so where 16 bits would be no faster.
    """
    if autocast is None:
        return Precision()
    if like.dtype in HALVES and like.dtype is not autocast:
        return f"is in {like.dtype}, under autocast to {autocast}"
    if not backend.TRAITS.is_faster_in_16_bits:
        return Precision(widens=True)
    if isinstance(backends.find(None, like.new_empty(0, dtype=autocast)), str):
        return f"has no kernels for {autocast}"
    return Precision(True, autocast)
