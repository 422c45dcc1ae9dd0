"""The grouped product's arguments, already validated.

out[p] = x[p // (pairs / tokens)] @ stack[choices[p]].T

A pair is a token and one of its experts. A choice that is no expert gives a row of zeros.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..nf4 import NF4Weight

Dequantize = Callable[[NF4Weight, torch.dtype], Tensor]


class Stack(NamedTuple):
    """The [N, K] weights of all experts, one below the other."""

    weight: NF4Weight | Tensor  # only in a program may it be floats, in x's dtype
    experts: int

    @property
    def rows(self) -> int:
        """The count of one expert's rows."""
        return self.weight.shape[0] // self.experts

    def chosen(
        self, choices: Tensor, dtype: torch.dtype, dequantize: Dequantize = NF4Weight.dequantize
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The pairs and the float weight of each expert that has any, one expert at a time."""
        ordered, order = choices.sort(stable=True)
        experts, counts = ordered.unique_consecutive(return_counts=True)
        for expert, pairs in zip(experts.tolist(), order.split(counts.tolist()), strict=True):
            if 0 <= expert < self.experts:
                yield pairs, self._floats(expert, dtype, dequantize)

    def _floats(self, expert: int, dtype: torch.dtype, dequantize: Dequantize) -> Tensor:
        N = self.rows
        K = self.weight.shape[1]
        if isinstance(self.weight, Tensor):
            return self.weight[expert * N : (expert + 1) * N].to(dtype)
        blocks, skipped = self.weight._blocks_around(expert * N * K, N * K)
        return dequantize(blocks, dtype).view(-1)[skipped : skipped + N * K].view(N, K)


class Mixture(NamedTuple):
    """out = residual + the sum over a token's experts of weight * down(up(x) * activation(gate(x)))

    Its experts are those of its `top_k` largest logits, and of equal ones the first. Their weights
    are the softmax of all logits, and stay in float32, as does the sum.
    """

    x: str  # contiguous
    logits: str  # [B, T, experts]
    residual: str | None
    out: str
    gate_up: Stack  # an expert has all its gate's rows, and then those of up
    down: Stack
    activation: str
    top_k: int
    renormalizes: bool  # the `top_k` weights are divided by their sum
