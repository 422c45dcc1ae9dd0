"""The product, its bias and rotary have a backward pass of their own. The rest is PyTorch's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends import reference
from ...backends.projection import Rotary, Segment, new_outputs
from ...backends.reference.projection import finish, rotate
from ...torch_compat import active_transform, is_traced, learns, without_autocast
from ..compiled import Deferred
from .choice import Chosen, choose


def project(
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    backend_name: str | None,
    last_outs: Sequence[Tensor] = (),
) -> Sequence[Tensor]:
    """The last segments go to `last_outs`, such as a cache. That needs `can_write_in_place`."""
    unsupported = active_transform()
    if rotary and learns(rotary[:2]):
        unsupported = "a gradient for cos and sin"
    backend = choose(backend_name, x, unsupported)
    if unsupported or not learns(_inputs(x, segments)):
        return _forward(backend, x, segments, rotary, last_outs)

    # Segments of one weight share a bias, which torch.compile wants listed once.
    biases = [
        s.bias if _first_with_bias(segments, s) == i else None for i, s in enumerate(segments)
    ]
    if all(s.addend is None and not s.clip and not s.norm for s in segments):
        outs: Sequence[Tensor] = _Projection.apply(backend, segments, rotary, x, *biases)
        return outs
    bare = [s._replace(rotates=False, addend=None, clip=None, norm=None) for s in segments]
    outs = _Projection.apply(backend, bare, None, x, *biases)
    return [finish(y, segment, rotary) for y, segment in zip(outs, segments, strict=True)]


def can_write_in_place(x: Tensor, segments: Sequence[Segment], rotary: Rotary | None) -> bool:
    """Whether nothing needs to see the projection's stores."""
    if is_traced():
        return False
    return not torch.is_grad_enabled() or not learns((*_inputs(x, segments), *(rotary or ())[:2]))


def _inputs(x: Tensor, segments: Sequence[Segment]) -> Iterator[Tensor | None]:
    yield x
    for segment in segments:
        yield from (segment.bias, segment.addend, *(segment.norm or ())[:2])


def _first_with_bias(segments: Sequence[Segment], segment: Segment) -> int:
    return [other.bias is segment.bias for other in segments].index(True)


def _forward(
    backend: Chosen,
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    last_outs: Sequence[Tensor] = (),
) -> list[Tensor]:
    if isinstance(backend, Deferred):
        return backend.project(x, segments, rotary)
    outs = new_outputs(
        x, [(s.heads, s.head_dim) for s in segments[: len(segments) - len(last_outs)]]
    )
    outs += last_outs
    if x.numel() or backend is reference:
        backend.project(x, segments, rotary, outs)
    return outs


class _Projection(torch.autograd.Function):
    """The op is linear in x, so nothing is saved but the rotary tables."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Chosen,
        segments: Sequence[Segment],
        rotary: Rotary | None,
        x: Tensor,
        *biases: Tensor | None,  # those of the segments, listed for autograd to see
    ) -> tuple[Tensor, ...]:
        ctx.backend, ctx.segments = backend, segments
        if rotary:
            ctx.save_for_backward(rotary.cos, rotary.sin)
            ctx.interleaved = rotary.interleaved
        return tuple(_forward(backend, x, segments, rotary))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tables = ctx.saved_tensors  # checkpointing allows one look
        products = []
        bias_grads: list[Any] = [None] * len(grads)
        for segment, grad in zip(ctx.segments, grads, strict=True):
            if segment.rotates:
                cos, sin = tables
                grad = rotate(grad, Rotary(cos, -sin, ctx.interleaved))
            grad = grad.transpose(1, 2).flatten(2)  # [B, T, heads * head_dim]
            rows = segment.rows()
            if ctx.needs_input_grad[3]:
                segment.weight._check_intact()
                weight = ctx.backend.dequantize(segment.weight, grad.dtype)
                with without_autocast(grad.device):
                    products.append(grad @ (weight if len(rows) == len(weight) else weight[rows]))
            owner = _first_with_bias(ctx.segments, segment)
            if ctx.needs_input_grad[4 + owner]:
                sums = grad.sum((0, 1), dtype=torch.float32).to(segment.bias.dtype)
                so_far = bias_grads[owner]
                so_far = torch.zeros_like(segment.bias) if so_far is None else so_far
                bias_grads[owner] = so_far.index_add(0, rows, sums)
        x_grad = sum(products[1:], products[0]) if products else None
        return None, None, None, x_grad, *bias_grads
