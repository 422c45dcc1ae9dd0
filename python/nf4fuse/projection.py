"""The one operation that every back end implements: out = rotary(x @ decode(W).T + bias).

A back end is a module with the functions of `Backend`. Its arguments are already validated.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .nf4 import NF4Weight


class Segment(NamedTuple):
    """Some heads of a weight, which become one [B, heads, T, head_dim] output.

    They lie in runs of `run` consecutive heads: the first run at `first_row`, and the others
    `run_stride` rows apart. A plain linear layer is a single head.
    """

    weight: NF4Weight
    bias: Tensor | None  # [weight.shape[0]]
    heads: int
    head_dim: int
    first_row: int
    run: int
    run_stride: int
    rotates: bool

    def rows(self) -> Tensor:
        """The weight's row for each output channel."""
        device = self.weight.device
        starts = (
            self.first_row + torch.arange(self.heads // self.run, device=device) * self.run_stride
        )
        return (starts[:, None] + torch.arange(self.run * self.head_dim, device=device)).view(-1)


class Rotary(NamedTuple):
    cos: Tensor  # [B or 1, T, pairs]
    sin: Tensor
    interleaved: bool  # pair j is (2j, 2j + 1); otherwise (j, j + pairs)


class Backend(Protocol):
    def project(
        self, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None, outs: Sequence[Tensor]
    ) -> None:
        """Fills each segment's strided output, of x's dtype, from x: [B, T, K]."""

    def dequantize(self, weight: NF4Weight, dtype: torch.dtype) -> Tensor:
        """The bits of `weight.dequantize(dtype)`."""


def new_outputs(x: Tensor, segments: Sequence[Segment]) -> list[Tensor]:
    """[B, heads, T, head_dim] each, with a token's heads side by side as in stock attention."""
    B, T, _ = x.shape
    return [
        x.new_empty_strided((B, H, T, D), (T * H * D, D, H * D, 1)) for _, _, H, D, *_ in segments
    ]
