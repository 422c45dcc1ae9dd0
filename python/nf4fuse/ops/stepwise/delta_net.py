"""A DeltaNet op over a flat batch as an autograd node."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ...allocation import allocate_tokens
from ...backends import Backend
from ...backends.backward import Sequences
from ...backends.delta_net import DeltaNet, DeltaRule
from ...backends.reference.delta_net import from_zeros
from .node import Found


class DeltaNetCall(NamedTuple):
    inputs: tuple[Tensor, ...]  # each [1, the sequences' keys, any]
    rule: DeltaRule
    sequences: Sequences

    def new_outputs(self) -> list[Tensor]:
        v = self.inputs[2]
        return [allocate_tokens(v, v.shape[2])]

    def forward(self, backend: Backend, outs: Sequence[Tensor]) -> None:
        values = dict(zip("qkvba", self.inputs, strict=True))
        op = DeltaNet(tuple(values), "out", self.rule, None)
        backend.run([op], values | {"starts": self.sequences.keys}, {"out": outs[0]})

    def composed(self) -> list[Tensor]:
        return [from_zeros(self.rule, self.inputs, self.sequences.key_starts)]

    def served(self) -> Sequence[Tensor | None]:
        return self.inputs

    def backward(
        self, backend: Backend, grads: Sequence[Tensor], wants: Callable[[Tensor | None], bool]
    ) -> Found:
        found = backend.recur_backward(grads[0], self.rule, self.inputs, self.sequences)
        return [pair for pair in zip(self.inputs, found, strict=True) if wants(pair[0])]
