"""The kernel computes the result. The backward pass computes it again in PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...backends.attention import AttentionOptions, new_output
from ...backends.reference import attention as twin
from ...torch_compat import active_transform, learns
from ..compiled import Deferred
from .choice import Chosen, choose


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, backend_name: str | None
) -> Tensor:
    transform = active_transform()
    backend = choose(backend_name, q, transform)
    inputs = q, k, v, options.mask, options.bias, options.slopes
    if transform or not q.numel() or not learns(inputs):
        return _forward(backend, q, k, v, options)
    if torch.compiler.is_compiling():  # it cannot trace a backward pass that calls autograd
        return torch.cat([part for _, part in _in_pytorch(q, k, v, options)], 2)
    out: Tensor = _Attention.apply(backend, options, *inputs)
    return out


def _forward(backend: Chosen, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
    if isinstance(backend, Deferred):
        return backend.attend(q, k, v, options)
    out = new_output(q)
    backend.attend(q, k, v, options, out)
    return out


def _in_pytorch(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, twice: bool = False
) -> Iterator[tuple[slice, Tensor]]:
    """The result of some queries at a time. SDPA cannot be differentiated twice."""
    if twin.suits_sdpa(k, options) and not twice:
        yield slice(None), twin.through_sdpa(q, k, v, options)
    else:
        for queries in twin.query_slices(q, k):
            yield queries, twin.weigh(twin.weights(q, k, options, queries), v).to(q.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: Chosen, options: AttentionOptions, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        # A cache moves its length on in place. The tensors are autograd's alone to keep.
        length = options.length.clone() if isinstance(options.length, Tensor) else options.length
        ctx.options = options._replace(length=length, mask=None, bias=None, slopes=None)
        return _forward(backend, inputs[0], inputs[1], inputs[2], options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        twice = torch.is_grad_enabled()
        totals: dict[int, Tensor] = {}
        with torch.enable_grad():
            # Views, so that a tensor that was passed twice gets each of its gradients once.
            inputs: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
            q, k, v, mask, bias, slopes = inputs
            options = ctx.options._replace(mask=mask, bias=bias, slopes=slopes)
            for queries, out in _in_pytorch(q, k, v, options, twice):
                sources = [inputs[i] for i in wanted]
                parts = torch.autograd.grad(out, sources, grad[:, :, queries], create_graph=twice)
                for i, part in zip(wanted, parts, strict=True):
                    totals[i] = totals[i] + part.float() if i in totals else part
        return None, None, *(totals.get(i) for i in range(len(inputs)))
