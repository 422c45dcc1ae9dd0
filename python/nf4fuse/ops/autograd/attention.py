"""Attention with gradients: our kernel computes the result, and another one the gradients.

Where no kernel serves, the backward pass computes the result again in PyTorch, a few queries at a
time: for a mask, a bias, slopes or sinks that are trained, and for a second derivative. Under
torch.compile, attention with gradients is all torch's own.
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

    With `stands_for_sdpa`, torch.compile's SDPA gets a mask as it is, unguarded against NaN in the
    padding.
    """
    transform = active_transform()
    backend = choose(backend_name, q, transform)
    inputs = q, k, v, options.mask, options.bias, options.slopes, options.sinks
    if transform or not q.numel() or not needs_grad(inputs):
        return _forward(backend, q, k, v, options)
    if not torch.compiler.is_compiling():
        out: Tensor = _Attention.apply(backend, options, *inputs)
        return out
    if _suits_sdpa(k, options):
        is_direct = stands_for_sdpa or _needs_no_mask(q, options)
        return (_sdpa if is_direct else _guarded_sdpa)(q, k, v, options)
    return torch.cat([part for _, part in _in_slices(q, k, v, options)], 2)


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
    terms = options.bias, options.slopes, options.sinks
    if options.softcap or any([term is not None for term in terms]):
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
    with without_autocast(q.device):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=options.causal, scale=options.scale, enable_gqa=k.shape[1] != H
        )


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


class _Attention(torch.autograd.Function):
    """Its inputs are q, k, v, the mask, the bias, the slopes and the sinks."""

    @staticmethod
    def forward(ctx: Any, backend: Chosen, options: AttentionOptions, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.backend = backend
        # A cache moves its length on in place. The tensors are autograd's alone to keep.
        length = options.length.clone() if isinstance(options.length, Tensor) else options.length
        ctx.options = options._replace(length=length, mask=None, bias=None, slopes=None, sinks=None)
        return _forward(backend, inputs[0], inputs[1], inputs[2], options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors  # checkpointing allows one look
        q, k, v, mask, bias, slopes, sinks = inputs
        needs = ctx.needs_input_grad[2:]
        length = ctx.options.length
        has_kernel = isinstance(length, int) and length > 0 and not any(needs[3:])
        if torch.is_grad_enabled() or active_transform() or not has_kernel:
            return None, None, *_composed_gradients(inputs, needs, ctx.options, grad)
        k, v = (x[:, :, :length] for x in (k, v))
        mask, bias = (x if x is None else x[..., :length] for x in (mask, bias))
        options = ctx.options._replace(mask=mask, bias=bias, slopes=slopes, sinks=sinks)
        q_grad, *others = ctx.backend.attend_backward(q, k, v, options, grad)
        if unread := inputs[1].shape[2] - length:
            others = [torch.nn.functional.pad(each, (0, 0, 0, unread)) for each in others]
        return None, None, q_grad, *others, None, None, None, None


def _composed_gradients(
    saved: Sequence[Tensor | None], needs: Sequence[bool], options: AttentionOptions, grad: Tensor
) -> list[Tensor | None]:
    wanted = [i for i, needed in enumerate(needs) if needed]
    twice = torch.is_grad_enabled()
    totals: dict[int, Tensor] = {}
    with torch.enable_grad():
        # Views, so that a tensor that was passed twice gets each of its gradients once.
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in saved]
        q, k, v, mask, bias, slopes, sinks = inputs
        options = options._replace(mask=mask, bias=bias, slopes=slopes, sinks=sinks)
        for queries, out in _in_slices(q, k, v, options):
            sources = [inputs[i] for i in wanted]
            parts = torch.autograd.grad(out, sources, grad[:, :, queries], create_graph=twice)
            for i, part in zip(wanted, parts, strict=True):
                totals[i] = totals[i] + part.float() if i in totals else part
    return [totals.get(i) for i in range(len(inputs))]
