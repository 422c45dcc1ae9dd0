"""The projection's arguments, already validated.

out = rotary(norm(clip(prologue(x) @ decode(W).T + bias + lora(x) + addend)))
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..allocation import allocate
from ..nf4 import NF4Weight


class Norm(NamedTuple):
    """Over a head or a token: y / sqrt(mean(y^2) + eps) * (offset + weight) + bias."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    offset: float = 0.0
    centers: bool = False  # the mean is subtracted first, as in LayerNorm
    rounds_once: bool = False  # see `rounds_twice`

    @property
    def rounds_twice(self) -> bool:
        """Whether a token is rounded to its dtype before the weight too, as in Llama."""
        return not (self.centers or self.offset or self.rounds_once)


class LoRA(NamedTuple):
    """A low-rank adapter, which adds dropout(x) @ down.T @ up.T * scale. See dropout.py."""

    down: Tensor  # [rank, K]
    up: Tensor  # [the weight's rows, rank], in the same dtype
    scale: float
    dropout: float = 0.0  # the share of x that is dropped
    seed: Tensor | None = None  # [1], int32. With dropout, each run needs a new one.

    @property
    def gain(self) -> float:
        """The scale, with the factor that makes up for what is dropped."""
        return self.scale / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def threshold(self) -> int:
        """The dropout rate, in units of 2^-24."""
        return round(self.dropout * 2**24)


class Segment(NamedTuple):
    """Some heads of a weight, which become one [B, heads, T, head_dim] output.

    They lie in runs of `run` consecutive heads: the first run at `first_row`, and the others
    `run_stride` rows apart. A plain linear layer is a single head.
    """

    weight: NF4Weight | Tensor  # only in a program may it be floats, in x's dtype
    bias: Tensor | None  # [weight.shape[0]]
    heads: int
    head_dim: int
    first_row: int
    run: int
    run_stride: int
    rotates: bool
    addend: Tensor | None = None  # [B, T, weight.shape[0]], such as a LoRA's term
    clip: float | None = None
    norm: Norm | None = None  # over each head or, if its weight is that long, over all of them
    loras: tuple[LoRA, ...] = ()  # in a program only, like the next two
    slots: Tensor | None = None  # [B * T]. The output is then pages: see program.py.
    raw: Tensor | None = None  # [B, T, heads * head_dim]. It gets the values after the clip.

    @property
    def nf4(self) -> NF4Weight:
        assert isinstance(self.weight, NF4Weight)
        return self.weight

    @property
    def shares_its_weight(self) -> bool:
        return self.heads * self.head_dim != self.weight.shape[0]

    @property
    def normalises_all_heads(self) -> bool:
        return self.norm is not None and self.norm.weight.shape != (self.head_dim,)

    def bare(self) -> "Segment":
        """The product alone, with none of the steps that follow it."""
        rows = self.first_row, self.run, self.run_stride
        return Segment(self.weight, None, self.heads, self.head_dim, *rows, rotates=False)

    def rows(self) -> Tensor:
        """The weight's row for each output channel."""
        device = self.weight.device
        starts = (
            self.first_row + torch.arange(self.heads // self.run, device=device) * self.run_stride
        )
        return (starts[:, None] + torch.arange(self.run * self.head_dim, device=device)).view(-1)


class Prologue(NamedTuple):
    """x becomes norm(x), activation(x) or x * activation(gate).

    Each factor is rounded to x's dtype.
    """

    norm: Norm | None = None
    activation: str | None = None  # "silu", "gelu", "gelu_tanh" or "sigmoid"
    gate: Tensor | None = None  # of x's shape


class Rotary(NamedTuple):
    cos: Tensor  # [B or 1, T, pairs]
    sin: Tensor
    interleaved: bool  # pair j is (2j, 2j + 1); otherwise (j, j + pairs)


def whole_segment(weight: NF4Weight | Tensor, bias: Tensor | None) -> Segment:
    """A plain linear layer."""
    return Segment(weight, bias, 1, weight.shape[0], 0, 1, 0, False)


def qkv_segments(
    weights: Sequence[NF4Weight | Tensor],
    biases: Sequence[Tensor | None],
    H: int,
    G: int,
    D: int,
    layout: str,
    rotates: bool,
) -> list[Segment]:
    """Where q, k and v lie in one weight or in three, for H query heads and G kv heads of D."""
    if len(weights) == 3:
        return [
            Segment(weights[0], biases[0], H, D, 0, H, 0, rotates),
            Segment(weights[1], biases[1], G, D, 0, G, 0, rotates),
            Segment(weights[2], biases[2], G, D, 0, G, 0, False),
        ]
    # The concat layout is the grouped one with a single group.
    weight = weights[0]
    bias = biases[0]
    groups = G if layout == "grouped" else 1
    q_run = H // groups
    kv_run = G // groups
    stride = weight.shape[0] // groups
    return [
        Segment(weight, bias, H, D, 0, q_run, stride, rotates),
        Segment(weight, bias, G, D, q_run * D, kv_run, stride, rotates),
        Segment(weight, bias, G, D, (q_run + kv_run) * D, kv_run, stride, False),
    ]


def new_outputs(x: Tensor, shapes: Sequence[tuple[int, int]]) -> list[Tensor]:
    """[B, heads, T, head_dim] for each (heads, head_dim), with a token's heads side by side."""
    B, T, _ = x.shape
    return [allocate(x, (B, H, T, D), (T * H * D, D, H * D, 1)) for H, D in shapes]
