"""With gradients, attention is torch's fused kernel (SDPA), which has a fast backward pass.

Where that does not suit, our kernel computes the result, and the backward pass computes it again in
PyTorch, a few queries at a time. So does a backward pass that must itself be differentiable.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.attention import AttentionOptions, new_output
from ...backends.reference import attention as twin
from ...torch_compat import active_transform, needs_grad, without_autocast
from ..compiled import Deferred
from .choice import Chosen, choose

_MOST_FLASH_HEAD_DIM = 256


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    backend_name: str | None,
    stands_for_sdpa: bool = False,
) -> Tensor:
    """Attention with gradients.

    With `stands_for_sdpa`, SDPA gets a mask as it is, unguarded against NaN in the padding.
    """
    transform = active_transform()
    backend = choose(backend_name, q, transform)
    inputs = q, k, v, options.mask, options.bias, options.slopes
    if transform or not q.numel() or not needs_grad(inputs):
        return _forward(backend, q, k, v, options)
    if _suits_sdpa(k, options):
        is_direct = stands_for_sdpa or _needs_no_mask(q, options)
        return (_sdpa if is_direct else _guarded_sdpa)(q, k, v, options)
    if torch.compiler.is_compiling():  # it cannot trace a backward pass that calls autograd
        return torch.cat([part for _, part in _in_slices(q, k, v, options)], 2)
    out: Tensor = _Attention.apply(backend, options, *inputs)
    return out


def _forward(backend: Chosen, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    if isinstance(backend, Deferred):
        return backend.attend(q, k, v, options)
    out = new_output(q)
    backend.attend(q, k, v, options, out)
    return out


def _suits_sdpa(k: Tensor, options: AttentionOptions) -> bool:
    """Whether torch's SDPA can stand in for these options.

    Its kernels round what is added to q's dtype, and mishandle large offsets in gradients.
    """
    if options.bias is not None or options.slopes is not None or options.softcap:
        return False
    plain_mask = options.mask is None or not (
        options.mask.is_floating_point() or options.masked_rows_attend_uniformly
    )
    return plain_mask and options.scale > 0 and k.shape[2] > 0


def _needs_no_mask(q: Tensor, options: AttentionOptions) -> bool:
    """Whether SDPA can do without a mask.

    SDPA's own causal order starts at the first key, where ours ends at the last.
    """
    if options.mask is not None or options.window or isinstance(options.length, Tensor):
        return False
    return options.length == q.shape[2] if options.causal else options.length > 0


def _sdpa(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    """The options must have no window, and either a mask or a causal order that SDPA shares."""
    mask = options.mask
    _, H, _, D = q.shape
    if options.length != k.shape[2]:
        k = k[:, :, : options.length]
        v = v[:, :, : options.length]
    # Only its flash kernels take grouped queries. It would fall back to a whole score matrix.
    is_flash = mask is None and (q.is_cpu or (q.itemsize == 2 and D <= _MOST_FLASH_HEAD_DIM))
    if k.shape[1] != H and not is_flash:
        k, v = (x.repeat_interleave(H // x.shape[1], 1) for x in (k, v))
    is_eager = not torch.compiler.is_compiling()
    inputs: tuple[Tensor, Tensor, Tensor] = _FirstOrder.apply(q, k, v) if is_eager else (q, k, v)
    with without_autocast(q.device):
        out = torch.nn.functional.scaled_dot_product_attention(
            *inputs, mask, is_causal=options.causal, scale=options.scale, enable_gqa=k.shape[1] != H
        )
    if is_eager:
        out = _SecondOrder.apply(out, options, q, k, v, mask, None, None)
    return out


def _guarded_sdpa(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    """SDPA with our guarantees.

    Padding may hold anything, and a query that sees no key must give zeros on every kernel.
    """
    added = twin.offsets(q, k, options)
    hidden = added == -math.inf
    blind = hidden.all(-1, keepdim=True)
    unseen = hidden.all(-2)[..., None]
    if unseen.shape[1] > 1:  # the heads of a group may see different keys
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q = q.masked_fill(blind, 0)
    k = k.masked_fill(unseen, 0)
    v = v.masked_fill(unseen, 0)
    mask = added.masked_fill(blind, 0).to(q.dtype)
    out = _sdpa(q, k, v, AttentionOptions(options.scale, k.shape[2], False, mask))
    return out.masked_fill(blind, 0)


def _in_slices(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> Iterator[tuple[slice, Tensor]]:
    for queries in twin.query_slices(q, k):
        yield queries, twin.weigh(twin.weights(q, k, options, queries), v).to(q.dtype)


def _save(ctx: Any, options: AttentionOptions, inputs: Sequence[Tensor]) -> None:
    """The inputs are q, k, v, the mask, the bias and the slopes."""
    ctx.save_for_backward(*inputs)
    # A cache moves its length on in place. The tensors are autograd's alone to keep.
    length = options.length.clone() if isinstance(options.length, Tensor) else options.length
    ctx.options = options._replace(length=length, mask=None, bias=None, slopes=None)


def _gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """The gradients of the saved inputs, which follow two other arguments."""
    wanted = [i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
    twice = torch.is_grad_enabled()
    totals: dict[int, Tensor] = {}
    with torch.enable_grad():
        # Views, so that a tensor that was passed twice gets each of its gradients once.
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
        q, k, v, mask, bias, slopes = inputs
        options = ctx.options._replace(mask=mask, bias=bias, slopes=slopes)
        for queries, out in _in_slices(q, k, v, options):
            sources = [inputs[i] for i in wanted]
            parts = torch.autograd.grad(out, sources, grad[:, :, queries], create_graph=twice)
            for i, part in zip(wanted, parts, strict=True):
                totals[i] = totals[i] + part.float() if i in totals else part
    return [totals.get(i) for i in range(len(inputs))]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Chosen, options: AttentionOptions, *inputs: Tensor) -> Tensor:
        _save(ctx, options, inputs)
        return _forward(backend, inputs[0], inputs[1], inputs[2], options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, grad)


class _FirstOrder(torch.autograd.Function):
    """Passes on SDPA's inputs. With `create_graph`, it drops what SDPA sends back."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (None, None, None) if torch.is_grad_enabled() else grads


class _SecondOrder(torch.autograd.Function):
    """Passes on SDPA's result. That has no second derivative, so `create_graph` goes around it.

    It saves the tensors that SDPA has saved, which takes no memory.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, options: AttentionOptions, *inputs: Tensor) -> Tensor:
        _save(ctx, options, inputs)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # SDPA's backward runs all the same, and cuDNN's takes no None
            return grad.detach(), None, *_gradients(ctx, grad)
        return grad, *[None] * 7
