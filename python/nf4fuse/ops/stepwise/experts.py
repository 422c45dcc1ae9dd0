"""A Mixture op as an autograd node."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...allocation import allocate, allocate_tokens
from ...backends import Backend
from ...backends.experts import Mixture, MixtureGradients, Routing, Stack
from ...backends.projection import LoRA
from ...backends.reference.experts import mix, route
from ..experts import project_experts
from .node import Found, apply


def run_mixture(
    op: Mixture, values: Mapping[str, Tensor], backend: Backend, narrow: torch.dtype | None
) -> Tensor:
    """A Mixture's output, in the dtype of its input. Stepwise explains `narrow`."""
    x = values[op.x]
    logits = values[op.logits]
    residual = None if op.residual is None else values[op.residual]
    if narrow:
        op = op._replace(gate_up=_narrowed(op.gate_up, narrow), down=_narrowed(op.down, narrow))
    if narrow in (None, x.dtype):
        return apply(MixtureCall(x, logits, residual, op), backend)[0]
    (y,) = apply(MixtureCall(x.to(narrow), logits, None, op), backend)
    return y.to(x.dtype) if residual is None else y + residual


def _narrowed(stack: Stack, dtype: torch.dtype) -> Stack:
    loras = [lora._replace(down=lora.down.to(dtype), up=lora.up.to(dtype)) for lora in stack.loras]
    return stack._replace(loras=tuple(loras))


class MixtureCall(NamedTuple):
    """A Mixture with its values. Its backward pass computes the experts again, to keep none."""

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

    def served(self) -> list[Tensor | None]:
        factors = [factor for lora in self._loras() for factor in (lora.down, lora.up)]
        return [self.x, self.logits, self.residual, *factors]

    def backward(
        self, backend: Backend, grads: Sequence[Tensor], wants: Callable[[Tensor | None], bool]
    ) -> Found:
        x = self.x.flatten(0, 1).contiguous()
        logits = self.logits.detach().requires_grad_()
        with torch.enable_grad():  # the routing is small, so autograd takes it on every back end
            choices, weights = route(logits.flatten(0, 1), self.op)
        loras = self._loras()
        lora_grads = [(_like(lora.down), _like(lora.up)) for lora in loras]
        out = MixtureGradients(_like(x), torch.empty_like(weights), lora_grads)
        routing = Routing(choices.int(), weights.detach())
        backend.mix_backward(x, self.op, routing, grads[0].flatten(0, 1), out)

        found: Found = [(self.x, out.x.view(self.x.shape))]
        found.append((self.logits, torch.autograd.grad(weights, logits, out.weights)[0]))
        if self.residual is not None:
            found.append((self.residual, grads[0]))
        for lora, pair in zip(loras, lora_grads, strict=True):
            found += zip((lora.down, lora.up), pair, strict=True)
        return [(tensor, grad) for tensor, grad in found if wants(tensor)]

    def _loras(self) -> tuple[LoRA, ...]:
        return self.op.gate_up.loras + self.op.down.loras


def _like(matrix: Tensor) -> Tensor:
    return allocate(matrix, matrix.shape, (matrix.shape[1], 1))
