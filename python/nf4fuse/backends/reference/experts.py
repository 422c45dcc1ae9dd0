"""The grouped product and a mixture of experts. They decode one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...torch_compat import without_autocast
from ..experts import ClampedGate, Mixture, MixtureGradients, Routing, Stack
from ..projection import LoRA, Prologue
from .projection import apply_prologue, lora_term


def project_experts(x: Tensor, stack: Stack, choices: Tensor, out: Tensor) -> None:
    for expert, pairs in stack.shares(choices):
        weight = stack.floats(expert, torch.float32)
        with without_autocast(x.device):
            out[pairs] = (x[pairs // (len(choices) // len(x))].float() @ weight.T).to(out.dtype)


def multiply_experts(x: Tensor, stack: Stack, choices: Tensor) -> Tensor:
    """[tokens, top_k, N], from x, [tokens, K], and each token's experts, [tokens, top_k]."""
    out = x.new_zeros(choices.numel(), stack.rows)
    project_experts(x, stack, choices.flatten(), out)
    return out.view(*choices.shape, stack.rows)


def add_terms(products: Tensor, x: Tensor, stack: Stack, choices: Tensor) -> Tensor:
    """Adds the experts' biases and LoRAs to what `multiply_experts` gave for these arguments."""
    y = products
    if stack.bias is not None:  # transformers marks an unused choice with the count of experts
        biases = stack.bias[choices.clamp(0, stack.experts - 1)]
        y = (y + biases * (choices < stack.experts)[..., None]).to(products.dtype)
    for lora in stack.loras:
        y = y + _lora_terms(x, stack, lora, choices).view(y.shape)
    return y.to(products.dtype)


def _lora_terms(x: Tensor, stack: Stack, lora: LoRA, choices: Tensor) -> Tensor:
    """What a LoRA adds to the products: [pairs, N], in float32.

    It cuts x and each factor just once, as autograd gives every cut a gradient of the whole's size.
    """
    terms = x.new_zeros(choices.numel(), stack.rows, dtype=torch.float32)
    shares = dict(stack.shares(choices.flatten()))
    if not shares:
        return terms
    order = torch.cat(list(shares.values()))
    inputs = x[order // choices.shape[1]].split([len(pairs) for pairs in shares.values()])
    downs, ups = [factor.unbind() for factor in stack.by_expert(lora.down, lora.up)]
    parts = [
        lora_term(rows, LoRA(downs[expert], ups[expert], lora.scale))
        for expert, rows in zip(shares, inputs, strict=True)
    ]
    return terms.index_copy(0, order, torch.cat(parts).float())


def route(logits: Tensor, op: Mixture) -> Routing:
    """Chooses each token's experts and their weights, from logits of [tokens, experts]."""
    choices = logits.argsort(dim=-1, descending=True, stable=True)[:, : op.top_k].contiguous()
    weights = logits.float().softmax(-1).gather(-1, choices)
    if op.renormalizes:
        weights = weights / weights.sum(-1, keepdim=True)
    if op.scales is not None:
        weights = weights * op.scales[choices]
    return Routing(choices, weights)


def apply_gate(products: Tensor, op: Mixture) -> Tensor:
    """The input of `down`, from the products of `gate_up`."""
    gate: Tensor
    up: Tensor
    if op.interleaved:
        gate, up = products.unflatten(-1, (-1, 2)).unbind(-1)
    else:
        gate, up = products.chunk(2, -1)
    if not isinstance(op.activation, ClampedGate):
        return apply_prologue(up, Prologue(None, op.activation, gate))
    alpha, limit = op.activation
    gate = gate.float().clamp(max=limit)
    up = up.float().clamp(-limit, limit) + 1
    factor = gate * torch.sigmoid(alpha * gate)
    return factor.to(products.dtype) * up.to(products.dtype)


def mix(
    x: Tensor,
    logits: Tensor,
    op: Mixture,
    multiply: Callable[[Tensor, Stack, Tensor], Tensor] = multiply_experts,
) -> Tensor:
    """The weighted sum of the experts' results, without the residual."""

    def linear(rows: Tensor, stack: Stack, choices: Tensor) -> Tensor:
        products = multiply(rows, stack, choices)
        with without_autocast(x.device):
            return add_terms(products, rows, stack, choices)

    choices, weights = route(logits.flatten(0, 1), op)
    hidden = apply_gate(linear(x.flatten(0, 1), op.gate_up, choices), op)
    results = linear(hidden.flatten(0, 1), op.down, choices.view(-1, 1))
    total = (results.view(*choices.shape, x.shape[2]) * weights[..., None]).sum(1)
    return total.to(x.dtype).view(x.shape)


def mix_backward(
    x: Tensor, op: Mixture, routing: Routing, grad: Tensor, out: MixtureGradients
) -> None:
    """Autograd follows one expert at a time, in float32."""
    x_grad = torch.zeros_like(x, dtype=torch.float32)
    stacks = [stack for stack in (op.gate_up, op.down) for _ in stack.loras]
    factor_grads = [
        factor.zero_()
        for stack, pair in zip(stacks, out.loras, strict=True)
        for factor in stack.by_expert(*pair)
    ]
    for expert, pairs in op.down.shares(routing.choices.flatten()):
        tokens = pairs // op.top_k
        rows = x[tokens].detach().float().requires_grad_()
        weights = routing.weights.flatten()[pairs].detach().requires_grad_()
        with torch.enable_grad(), without_autocast(x.device):
            products, first_factors = _follow_expert(rows, op.gate_up, expert)
            hidden = apply_gate(products.to(x.dtype), op).float()
            results, second_factors = _follow_expert(hidden, op.down, expert)
            leaves = [rows, weights, *first_factors, *second_factors]
            found = torch.autograd.grad(results * weights[:, None], leaves, grad[tokens].float())
        x_grad[tokens] += found[0]
        out.weights.view(-1)[pairs] = found[1]
        for factor_grad, own in zip(factor_grads, found[2:], strict=True):
            factor_grad[expert] = own
    out.x.copy_(x_grad)


def _follow_expert(x: Tensor, stack: Stack, expert: int) -> tuple[Tensor, list[Tensor]]:
    """One expert's product, and new leaves for the factors of its LoRAs."""
    y = x @ stack.floats(expert, torch.float32).T
    if stack.bias is not None:
        y = y + stack.bias[expert].detach()
    leaves = []
    for lora in stack.loras:
        factors = stack.by_expert(lora.down.detach(), lora.up.detach())
        down, up = [factor[expert].float().requires_grad_() for factor in factors]
        y = y + lora_term(x, LoRA(down, up, lora.scale))
        leaves += [down, up]
    return y, leaves
