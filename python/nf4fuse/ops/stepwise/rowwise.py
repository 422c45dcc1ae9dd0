"""A norm, a softcap and a sigmoid gate as autograd nodes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...allocation import allocate_tokens
from ...backends import Backend
from ...backends.program import Normalize, Scale, Softcap
from ...backends.projection import Norm, Prologue
from ...backends.reference.projection import apply_prologue
from .node import Found


class NormalizeCall(NamedTuple):
    x: Tensor
    norm: Norm
    residual: Tensor | None = None

    def new_outputs(self) -> list[Tensor]:
        return [allocate_tokens(self.x, self.x.shape[2])]

    def forward(self, backend: Backend, outs: Sequence[Tensor]) -> None:
        inputs = {"x": self.x}
        if self.residual is not None:
            inputs["residual"] = self.residual
        op = Normalize("x", "out", self.norm, None if self.residual is None else "residual")
        backend.run([op], inputs, {"out": outs[0]})

    def composed(self) -> list[Tensor]:
        y = apply_prologue(self._by_run(self.x), Prologue(self.norm)).reshape(self.x.shape)
        return [y if self.residual is None else y + self.residual]

    def served(self) -> list[Tensor | None]:
        return [self.x, self.residual]

    def backward(
        self, backend: Backend, grads: Sequence[Tensor], wants: Callable[[Tensor | None], bool]
    ) -> Found:
        (x_grad,) = self.new_outputs()
        x, grad, out = map(self._by_run, (self.x, grads[0], x_grad))
        backend.norm_backward(x, self.norm, grad, out)
        found = [(self.x, x_grad), (self.residual, grads[0])]
        return [(tensor, grad) for tensor, grad in found if tensor is not None and wants(tensor)]

    def _by_run(self, x: Tensor) -> Tensor:
        """A norm that is shorter than x takes each run of its length as a token."""
        return x.reshape(len(x), -1, len(self.norm.weight))


class SoftcapCall(NamedTuple):
    x: Tensor
    cap: float

    def new_outputs(self) -> list[Tensor]:
        return [allocate_tokens(self.x, self.x.shape[2])]

    def forward(self, backend: Backend, outs: Sequence[Tensor]) -> None:
        backend.run([Softcap("x", "out", self.cap)], {"x": self.x}, {"out": outs[0]})

    def composed(self) -> list[Tensor]:
        return [torch.tanh(self.x / self.cap) * self.cap]


class GateCall(NamedTuple):
    """x * sigmoid(logits), on the kernels.

    torch's own sigmoid has other bits than the kernels', and they depend on a token's place.
    """

    x: Tensor
    logits: Tensor  # [B, T, 1]

    def new_outputs(self) -> list[Tensor]:
        return [allocate_tokens(self.x, self.x.shape[2])]

    def forward(self, backend: Backend, outs: Sequence[Tensor]) -> None:
        op = Scale("x", "out", factors="logits", takes_sigmoid=True)
        backend.run([op], {"x": self.x, "logits": self.logits}, {"out": outs[0]})

    def composed(self) -> list[Tensor]:
        return [(self.x * self.logits.sigmoid()).to(self.x.dtype)]
