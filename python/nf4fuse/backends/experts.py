"""The grouped product's arguments, already validated.

out[p] = x[p // (pairs / tokens)] @ stack[choices[p]].T

A pair is a token and one of its experts. A choice that is no expert gives a row of zeros.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..nf4 import NF4Weight
from .projection import LoRA

Dequantize = Callable[[NF4Weight, torch.dtype], Tensor]


class Stack(NamedTuple):
    """The [N, K] weights of all experts, one below the other.

    Only a Mixture reads `bias` and `loras`. A LoRA has no dropout, and holds all experts' factors
    as PEFT does: `down` is [experts x rank, K], and `up` is [N, rank x experts].
    """

    weight: NF4Weight | Tensor  # only in a program may it be floats, in x's dtype
    experts: int
    bias: Tensor | None = None  # [experts, N], contiguous
    loras: tuple[LoRA, ...] = ()  # their factors are contiguous

    @property
    def rows(self) -> int:
        """The count of one expert's rows."""
        return self.weight.shape[0] // self.experts

    def by_expert(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Views a LoRA's factors, or their gradients, as [experts, rank, K], [experts, N, rank]."""
        downs = down.view(self.experts, -1, down.shape[1])
        ups = up.view(len(up), -1, self.experts).permute(2, 0, 1)
        return downs, ups

    def shares(self, choices: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each expert that has any pairs, and those pairs."""
        ordered, order = choices.sort(stable=True)
        experts, counts = ordered.unique_consecutive(return_counts=True)
        for expert, pairs in zip(experts.tolist(), order.split(counts.tolist()), strict=True):
            if 0 <= expert < self.experts:
                yield expert, pairs

    def floats(
        self, expert: int, dtype: torch.dtype, dequantize: Dequantize = NF4Weight.dequantize
    ) -> Tensor:
        """One expert's [N, K] weight."""
        N = self.rows
        K = self.weight.shape[1]
        if isinstance(self.weight, Tensor):
            return self.weight[expert * N : (expert + 1) * N].to(dtype)
        blocks, skipped = self.weight._blocks_around(expert * N * K, N * K)
        return dequantize(blocks, dtype).view(-1)[skipped : skipped + N * K].view(N, K)


class ClampedGate(NamedTuple):
    """Takes the place of an activation: (clamp(up, -limit, limit) + 1) * g * sigmoid(alpha * g)

    g is min(gate, limit). The sum, the gate's factor and their product are rounded to x's dtype.
    """

    alpha: float
    limit: float


class Mixture(NamedTuple):
    """out = residual + the sum over a token's experts of weight * down(up(x) * activation(gate(x)))

    Its experts are those of its `top_k` largest logits, and of equal ones the first. Their weights
    are the softmax of all logits, and stay in float32, as does the sum.
    """

    x: str  # contiguous
    logits: str  # [B, T, experts]
    residual: str | None
    out: str
    gate_up: Stack
    down: Stack
    activation: str | ClampedGate
    top_k: int
    renormalizes: bool  # the `top_k` weights are divided by their sum
    scales: Tensor | None = None  # [experts]. After that, each is multiplied by its expert's.
    # An expert's rows are gate, up, gate, up. Otherwise it has all its gate's, and then up's.
    interleaved: bool = False


class Routing(NamedTuple):
    """Where the tokens of a Mixture go. Both are [tokens, top_k], and contiguous."""

    choices: Tensor  # all are experts. A back end gets them as int32.
    weights: Tensor  # float32


class MixtureGradients(NamedTuple):
    """What a Mixture's backward pass fills. All are contiguous."""

    x: Tensor  # [tokens, K]
    weights: Tensor  # of the Routing's
    loras: Sequence[tuple[Tensor, Tensor]]  # of down and up, for gate_up's LoRAs and then down's
