"""The projection's arguments, already validated.

out = rotary(norm(clip(x @ decode(W).T + bias + addend)))
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .nf4 import NF4Weight


class Norm(NamedTuple):
    """Over a head: y / sqrt(mean(y^2) + eps) * (offset + weight) + bias."""

    weight: Tensor  # [head_dim]
    bias: Tensor | None
    eps: float
    offset: float = 0.0
    centers: bool = False  # the mean is subtracted first, as in LayerNorm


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
    addend: Tensor | None = None  # [B, T, weight.shape[0]], such as a LoRA's term
    clip: float | None = None
    norm: Norm | None = None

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


def new_outputs(x: Tensor, shapes: Sequence[tuple[int, int]]) -> list[Tensor]:
    """[B, heads, T, head_dim] for each (heads, head_dim), with a token's heads side by side."""
    B, T, _ = x.shape
    return [x.new_empty_strided((B, H, T, D), (T * H * D, D, H * D, 1)) for H, D in shapes]
