"""The product, bias, addend and rotary have a backward pass of their own. The rest is PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...allocation import allocate_tokens
from ...backends.backward import Gradients, Linear
from ...backends.projection import Prologue, Rotary, Segment, new_outputs
from ...backends.reference.projection import finish
from ...nf4 import NF4Weight
from ...torch_compat import (
    active_transform,
    is_traced,
    needs_grad,
    without_autocast,
)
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
    if rotary and needs_grad(rotary[:2]):
        unsupported = "a gradient for cos and sin"
    backend = choose(backend_name, x, unsupported)
    if unsupported or not needs_grad(_inputs(x, segments)):
        return _forward(backend, x, segments, rotary, last_outs)

    has_one_addend = (
        not segments[0].shares_its_weight or len(_distinct([s.addend for s in segments])) == 1
    )
    if has_one_addend and all(not s.clip and s.norm is None for s in segments):
        return _linear_part(backend, x, segments, rotary)
    bare = [s._replace(rotates=False, addend=None, clip=None, norm=None) for s in segments]
    outs = []
    is_eager = not torch.compiler.is_compiling()  # torch 2.11 miscompiles _Rotation
    for y, segment in zip(_linear_part(backend, x, bare, None), segments, strict=True):
        if is_eager and rotary and segment.rotates and segment.norm:
            outs.append(_Rotation.apply(finish(y, segment, None), *rotary))
        else:
            outs.append(finish(y, segment, rotary))
    return outs


def can_write_in_place(x: Tensor, segments: Sequence[Segment], rotary: Rotary | None) -> bool:
    """Whether nothing needs to see the projection's stores."""
    if is_traced():
        return False
    return not torch.is_grad_enabled() or not needs_grad(
        (*_inputs(x, segments), *(rotary or ())[:2])
    )


def _inputs(x: Tensor, segments: Sequence[Segment]) -> list[Tensor | None]:
    """A list, since torch 2.16 cannot compile a generator that is left halfway."""
    inputs: list[Tensor | None] = [x]
    for segment in segments:
        inputs += [segment.bias, segment.addend, *(segment.norm or ())[:2]]
    return inputs


def _distinct(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [tensor for i, tensor in enumerate(tensors) if _place(tensors, tensor) == i]


def _place(tensors: Sequence[Tensor | None], tensor: Tensor | None) -> int:
    return [other is tensor for other in tensors].index(True)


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
    if x.numel() or backend.TRAITS.is_plain_torch:
        backend.project(x, segments, rotary, outs)
    return outs


def _linear_part(
    backend: Chosen, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None
) -> Sequence[Tensor]:
    # Segments may share a bias or an addend, which torch.compile wants listed once.
    terms = _distinct([term for s in segments for term in (s.bias, s.addend)])
    outs: Sequence[Tensor] = _Projection.apply(backend, segments, rotary, x, *terms)
    return outs


class _Projection(torch.autograd.Function):
    """The op is linear in x and in its terms, so nothing is saved but the rotary tables."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Chosen,
        segments: Sequence[Segment],
        rotary: Rotary | None,
        x: Tensor,
        *terms: Tensor | None,  # the segments' biases and addends, listed for autograd to see
    ) -> tuple[Tensor, ...]:
        ctx.backend = backend
        ctx.segments = [s if s.addend is None else s._replace(addend=None) for s in segments]
        ctx.places = [(_place(terms, s.bias), _place(terms, s.addend)) for s in segments]
        if rotary:
            ctx.save_for_backward(rotary.cos, rotary.sin)
            ctx.interleaved = rotary.interleaved
        return tuple(_forward(backend, x, segments, rotary))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tables = ctx.saved_tensors  # checkpointing allows one look
        dtype = grads[0].dtype
        rotary = Rotary(tables[0], tables[1], ctx.interleaved) if tables else None
        needs_x, *needs_terms = ctx.needs_input_grad[3:]
        linears = []
        term_grads = [None] * len(needs_terms)
        # Autograd casts each gradient to its input's dtype.
        for segment, (bias, addend), grad in zip(
            ctx.segments, ctx.places, _by_weight(grads, ctx.segments, rotary), strict=False
        ):
            if needs_terms[bias]:
                term_grads[bias] = _add(term_grads[bias], grad.sum((0, 1), dtype=torch.float32))
            if needs_terms[addend]:
                term_grads[addend] = _add(term_grads[addend], grad)
            if needs_x:
                linears.append((segment.weight, grad.to(dtype)))
        x_grad = _transposed_product(linears, ctx.backend) if needs_x else None
        return None, None, None, x_grad, *term_grads


class _Rotation(torch.autograd.Function):
    """Rotary after a norm. Without one, the reference's has the bits of the kernels."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _rotate(y, Rotary(cos, sin, interleaved), 1).to(y.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, Rotary(cos, sin, ctx.interleaved), -1), None, None, None


def _by_weight(
    grads: Sequence[Tensor], segments: Sequence[Segment], rotary: Rotary | None
) -> list[Tensor]:
    """The gradient of each weight's product, [B, T, the weight's rows]."""
    grads = [
        (_rotate(grad, rotary, -1) if rotary and segment.rotates else grad).transpose(1, 2)
        for grad, segment in zip(grads, segments, strict=True)
    ]
    return join_segments(grads, segments)


def join_segments(grads: Sequence[Tensor], segments: Sequence[Segment]) -> list[Tensor]:
    """From each segment's [B, T, ...] to each weight's [B, T, its rows]."""
    if not segments[0].shares_its_weight:
        return [grad.flatten(2) for grad in grads]
    # The weight's rows have a run of each segment in turn.
    runs = [
        grad.reshape(*grad.shape[:2], s.heads // s.run, s.run * s.head_dim).to(grads[0].dtype)
        for grad, s in zip(grads, segments, strict=True)
    ]
    with without_autocast(grads[0].device):
        return [torch.cat(runs, 3).flatten(2)]


def _rotate(y: Tensor, rotary: Rotary, sign: int) -> Tensor:
    """Rotary, or with -1 its inverse, in float32.

    It takes under half of the reference's launches, and keeps y's layout, which SDPA passes on.
    """
    cos = rotary.cos[:, None]
    sin = rotary.sin[:, None]
    pairs = rotary.cos.shape[-1]
    first = slice(0, pairs)
    second = slice(pairs, 2 * pairs)
    if rotary.interleaved:
        first = slice(0, 2 * pairs, 2)
        second = slice(1, 2 * pairs, 2)
    out = y.to(torch.float32, copy=True)
    out[..., first].mul_(cos).addcmul_(y[..., second], sin, value=-sign)
    out[..., second].mul_(cos).addcmul_(y[..., first], sin, value=sign)
    return out


def _add(total: Any, part: Tensor) -> Any:
    return part if total is None else total + part


def _transposed_product(pairs: Sequence[tuple[NF4Weight, Tensor]], backend: Chosen) -> Tensor:
    """The sum of grad @ weight, for pairs of the two."""
    for weight, _ in pairs:
        weight._check_intact()
    weight, grad = pairs[0]
    is_followed = torch.is_grad_enabled() or is_traced()
    if not (is_followed or isinstance(backend, Deferred)) and grad.numel():
        out = allocate_tokens(grad, weight.shape[1])
        linears = [Linear(weight, (), grad) for weight, grad in pairs]
        backend.project_backward(out, Prologue(), linears, Gradients(out))
        return out
    total: Any = None
    with without_autocast(grad.device):
        for weight, grad in pairs:
            total = _add(total, grad @ backend.dequantize(weight, grad.dtype))
    summed: Tensor = total
    return summed
