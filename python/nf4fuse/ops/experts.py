"""The grouped product over a stack of NF4 experts, with a gradient for its input.

It is a registered op also in eager mode: its cost is lost beside the router's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends import reference
from ..backends.experts import Stack
from ..checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor
from ..nf4 import NF4Weight
from ..torch_compat import active_transform, without_autocast
from .autograd.choice import choose
from .compiled import Deferred, check_storages, weight_from, weight_tensors


def project_experts(x: Tensor, stack: Stack, choices: Tensor, backend: str | None = None) -> Tensor:
    """[tokens, top_k, N], from x, [tokens, K], and each token's experts, [tokens, top_k]."""
    weight = stack.weight
    assert isinstance(weight, NF4Weight)
    check_tensor("the experts' input", x, FLOAT_DTYPES, weight.device)
    check_tensor("the chosen experts", choices, INDEX_DTYPES, weight.device)
    if choices.ndim != 2 or x.shape != (len(choices), weight.shape[1]):
        raise ValueError(
            f"the experts need an input of [tokens, {weight.shape[1]}] and choices of "
            f"[tokens, top_k], got {tuple(x.shape)} and {tuple(choices.shape)}"
        )
    weight._check_intact()
    flat = choices.flatten().clamp(-1, stack.experts).int()
    chosen = choose(backend, x, active_transform())
    if not isinstance(chosen, Deferred) and chosen.TRAITS.is_plain_torch:
        out = x.new_zeros(len(flat), stack.rows)
        reference.project_experts(x, stack, flat, out)
    else:
        tensors = [tensor for tensor in weight_tensors(weight) if tensor is not None]
        sizes = [*weight.shape, weight.blocksize, stack.experts]
        out = _grouped(x, flat, tensors, sizes, False, backend)
    return out.view(*choices.shape, stack.rows)


@torch.library.custom_op("nf4fuse::project_experts", mutates_args=())
def _grouped(
    x: Tensor,
    choices: Tensor,
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    transposes: bool,
    backend: str | None,
) -> Tensor:
    """The grouped product.

    With `transposes`, x has a row for each pair, and meets the weight as it lies.
    """
    check_storages(x, choices, *tensors)
    stack = Stack(weight_from([*tensors, None], sizes), sizes[3])
    chosen = backends.choose(backend, x)
    out = _new_output(x, choices, tensors, sizes, transposes, backend)
    if transposes:
        with without_autocast(x.device):
            for expert, pairs in stack.shares(choices):
                out[pairs] = x[pairs] @ stack.floats(expert, x.dtype, chosen.dequantize)
    elif len(choices):
        chosen.project_experts(x, stack, choices, out)
    return out


def _new_output(
    x: Tensor, choices: Tensor, _: object, sizes: Sequence[int], transposes: bool, __: object
) -> Tensor:
    return x.new_zeros(choices.shape[0], sizes[1] if transposes else sizes[0] // sizes[3])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, choices, tensors, ctx.sizes, ctx.transposes, ctx.backend = inputs
    ctx.save_for_backward(choices, *tensors)
    ctx.tokens = x.shape[0]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    choices, *tensors = ctx.saved_tensors
    by_pair = _grouped(grad, choices, tensors, ctx.sizes, not ctx.transposes, ctx.backend)
    top_k = by_pair.shape[0] // max(ctx.tokens, 1)
    x_grad = by_pair.view(ctx.tokens, top_k, by_pair.shape[1]).sum(1)
    return x_grad, None, [None] * len(tensors), None, None, None


_grouped.register_fake(_new_output)
_grouped.register_autograd(_backward, setup_context=_keep)
