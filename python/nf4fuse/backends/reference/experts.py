"""The grouped product and a mixture of experts. They decode one expert at a time."""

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


def mix(x: Tensor, logits: Tensor, op: Mixture, residual: Tensor, out: Tensor) -> None:
    choices = logits.argsort(dim=-1, descending=True, stable=True)[..., : op.top_k]
    weights = logits.float().softmax(-1).gather(-1, choices)
    if op.renormalizes:
        weights /= weights.sum(-1, keepdim=True)
    hidden, results = (x.new_empty(choices.numel(), stack.rows) for stack in (op.gate_up, op.down))
    project_experts(x.flatten(0, 1), op.gate_up, choices.flatten(), hidden)
    gate, up = hidden.chunk(2, 1)
    hidden = apply_prologue(up, Prologue(None, op.activation, gate))
    project_experts(hidden, op.down, choices.flatten(), results)
    total = (results.view(*choices.shape, x.shape[2]) * weights[..., None]).sum(2)
    out.copy_(total.to(x.dtype) + residual)
