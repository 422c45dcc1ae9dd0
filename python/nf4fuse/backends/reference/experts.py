"""The grouped product and a mixture of experts. They decode one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...torch_compat import without_autocast
from ..experts import Stack
from ..program import Mixture
from ..projection import Prologue
from .projection import apply_prologue


def project_experts(x: Tensor, stack: Stack, choices: Tensor, out: Tensor) -> None:
    for pairs, weight in stack.chosen(choices, torch.float32):
        with without_autocast(x.device):
            out[pairs] = (x[pairs // (len(choices) // len(x))].float() @ weight.T).to(out.dtype)


def multiply_experts(x: Tensor, stack: Stack, choices: Tensor) -> Tensor:
    """[tokens, top_k, N], from x, [tokens, K], and each token's experts, [tokens, top_k]."""
    out = x.new_zeros(choices.numel(), stack.rows)
    project_experts(x, stack, choices.flatten(), out)
    return out.view(*choices.shape, stack.rows)


def mix(
    x: Tensor,
    logits: Tensor,
    op: Mixture,
    multiply: Callable[[Tensor, Stack, Tensor], Tensor] = multiply_experts,
) -> Tensor:
    """The weighted sum of the experts' results, without the residual."""
    choices = logits.argsort(dim=-1, descending=True, stable=True)[..., : op.top_k]
    weights = logits.float().softmax(-1).gather(-1, choices)
    if op.renormalizes:
        weights = weights / weights.sum(-1, keepdim=True)
    gate, up = multiply(x.flatten(0, 1), op.gate_up, choices.flatten(0, 1)).chunk(2, 2)
    hidden = apply_prologue(up, Prologue(None, op.activation, gate))
    results = multiply(hidden.flatten(0, 1), op.down, choices.reshape(-1, 1))
    total = (results.view(*choices.shape, x.shape[2]) * weights[..., None]).sum(2)
    return total.to(x.dtype)
