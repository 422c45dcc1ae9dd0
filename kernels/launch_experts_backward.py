"""Launches the backward pass of a mixture. It reads nothing back, and makes no float weights.

It takes the steps of csrc/experts_backward.cpp, each for all experts at once. Autograd takes the
gate, which is small beside the products.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ..backends.experts import Mixture, MixtureGradients, Routing, Stack
from ..backends.reference.experts import apply_gate
from ..nf4 import NF4Weight
from . import decode, target
from .experts_backward import RANKS, factor_kernel, transposed_kernel
from .launch_experts import GroupedProducts
from .queue import Queue
from .tiles import RAGGED, options

_WITH_TENSOR_CORES = RAGGED._replace(tokens=64)  # more pairs share the decoding of a tile


def mix_backward(
    x: Tensor, op: Mixture, routing: Routing, grad: Tensor, out: MixtureGradients
) -> None:
    with target.guard(x.device):
        queue = Queue(x.device)
        grad = queue.contiguous("gradient", grad, x.dtype)
        weights = routing.weights.view(-1, 1)
        grouped = GroupedProducts(queue, routing.choices.flatten(), op.down.experts)
        products = x.new_empty(grouped.pairs, op.gate_up.rows)
        grouped.linear(x, op.gate_up, products)
        with torch.enable_grad():
            hidden = apply_gate(products.requires_grad_(), op)

        of_gate_up = out.loras[: len(op.gate_up.loras)]
        of_down = out.loras[len(op.gate_up.loras) :]
        weighted = (hidden.detach() * weights).to(x.dtype)
        hidden_grad = _linear_backward(grouped, weighted, op.down, grad, of_down).float()
        torch.sum(hidden_grad * hidden.detach(), 1, out=out.weights.view(-1))
        if op.down.bias is not None:
            by_expert = grad.float() @ op.down.bias.detach().float().T
            out.weights.add_(by_expert.gather(1, routing.choices.long()))

        (product_grads,) = torch.autograd.grad(hidden, products, hidden_grad * weights)
        by_pair = _linear_backward(grouped, x, op.gate_up, product_grads.contiguous(), of_gate_up)
        torch.sum(by_pair.view(len(x), op.top_k, -1), 1, out=out.x)


def _linear_backward(
    grouped: GroupedProducts,
    x: Tensor,
    stack: Stack,
    grad: Tensor,
    lora_outs: Sequence[tuple[Tensor, Tensor]],
) -> Tensor:
    """Fills the gradients of the stack's LoRAs, and gives x's for each pair: [pairs, K]."""
    K = x.shape[1]
    total = None  # the LoRAs' share of x's gradient
    for lora, outs in zip(stack.loras, lora_outs, strict=True):
        downs, ups = stack.by_expert(lora.down.detach(), lora.up.detach())
        down_grads, up_grads = stack.by_expert(*outs)
        low = downs.new_empty(grouped.pairs, downs.shape[1])
        low_grad = torch.empty_like(low)
        terms = downs.new_empty(grouped.pairs, K)
        grouped.dense(x, downs, lora.scale, None, low)
        grouped.dense(grad, ups.mT, lora.scale, None, low_grad)
        grouped.dense(low_grad, downs.mT, 1.0, total, terms)
        _factor_gradient(grouped, low_grad, x, down_grads)
        _factor_gradient(grouped, low, grad, up_grads.mT)
        total = terms

    assert isinstance(stack.weight, NF4Weight)
    stack.weight._check_intact()
    card = grouped.queue.target
    by_pair = x.new_empty(grouped.pairs, K)
    epilogue, layout = grouped.plain_epilogue(total, by_pair)
    weights, format = decode.describe([stack.weight], torch.float32, card)
    tiles = _WITH_TENSOR_CORES if card.has_tensor_cores(x.dtype) else RAGGED
    constants = format, layout, tiles, grouped.groups, grouped.grouping(grad, stack.rows)
    arguments = grad, weights, epilogue, grouped.pairs, *constants
    grouped.launch(transposed_kernel, arguments, layout, tiles)
    return by_pair


def _factor_gradient(grouped: GroupedProducts, narrow: Tensor, wide: Tensor, out: Tensor) -> None:
    """`out` is [experts, rank, N], of any strides."""
    experts, rank, N = out.shape
    sorting = grouped.groups, grouped.grouping(wide, N)
    arguments = narrow, wide, out, rank, *out.stride(), RAGGED, *sorting
    programs = experts * triton.cdiv(N, RAGGED.rows) * triton.cdiv(rank, RANKS.value)
    grouped.queue.launch(factor_kernel, programs, arguments, **options(RAGGED, fuses=False))
