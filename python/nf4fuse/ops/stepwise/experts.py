"""A Mixture op as an autograd node."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...allocation import allocate_tokens
from ...backends import Backend
from ...backends.experts import Mixture
from ...backends.reference.experts import mix
from ..experts import project_experts
from .node import apply


def run_mixture(
    op: Mixture, values: Mapping[str, Tensor], backend: Backend, narrow: torch.dtype | None
) -> Tensor:
    """Its output, in the dtype of its input. `narrow` is that of Stepwise."""
    x = values[op.x]
    logits = values[op.logits]
    residual = None if op.residual is None else values[op.residual]
    if narrow in (None, x.dtype):
        return apply(MixtureCall(x, logits, residual, op), backend)[0]
    (y,) = apply(MixtureCall(x.to(narrow), logits, None, op), backend)
    return y.to(x.dtype) if residual is None else y + residual


class MixtureCall(NamedTuple):
    """Its backward pass computes the experts again, and so keeps none of their values."""

    x: Tensor
    logits: Tensor
    residual: Tensor | None
    op: Mixture

    def new_outputs(self) -> list[Tensor]:
        return [allocate_tokens(self.x, self.x.shape[2])]

    def forward(self, backend: Backend, outs: Sequence[Tensor]) -> None:
        op = self.op._replace(x="x", logits="logits", residual=None, out="out")
        inputs = {"x": self.x.contiguous(), "logits": self.logits}
        if self.residual is not None:
            op = op._replace(residual="residual")
            inputs["residual"] = self.residual
        backend.run([op], inputs, {"out": outs[0]})

    def composed(self) -> list[Tensor]:
        y = mix(self.x, self.logits, self.op, project_experts)
        return [y if self.residual is None else y + self.residual]
