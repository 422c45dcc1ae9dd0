"""The one autograd node that serves every op. It keeps the op's inputs, and never its outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ...backends import Backend
from ...torch_compat import active_transform, needs_grad, without_autocast

Found = list[tuple[Tensor, Tensor]]  # some of a call's tensors, each with a gradient


class Call(Protocol):
    """An op with its values: a named tuple, with tensors at any depth of tuples."""

    def new_outputs(self) -> list[Tensor]: ...

    def forward(self, backend: Backend, outs: Sequence[Tensor]) -> None: ...

    def composed(self) -> Sequence[Tensor]:
        """The outputs, from steps that autograd can follow to any order."""


@runtime_checkable
class HasBackward(Protocol):
    """A call with kernels for its backward pass. For all else, autograd follows `composed`."""

    def served(self) -> Sequence[Tensor | None]:
        """The tensors whose gradients `backward` can give."""

    def backward(
        self, backend: Backend, grads: Sequence[Tensor], wants: Callable[[Tensor | None], bool]
    ) -> Found: ...


@dataclass(frozen=True)
class _Saved:
    """Stands for a tensor, which is autograd's alone to keep."""

    index: int


def apply(call: Call, backend: Backend, fills_inputs: bool = False) -> Sequence[Tensor]:
    """The call's outputs. With `fills_inputs`, its forward pass writes some of its own tensors."""
    outs = call.new_outputs()
    tensors: dict[int, tuple[_Saved, Tensor]] = {}  # by id

    def save(tensor: Tensor) -> _Saved:
        return tensors.setdefault(id(tensor), (_Saved(len(tensors)), tensor))[0]

    template = _mapped(call, Tensor, save) if torch.is_grad_enabled() else None
    inputs = [tensor for _, tensor in tensors.values()]
    # A checkpoint's recomputation ends as soon as the last tensor is saved. So the node comes
    # before the kernel, which spares a block its last product.
    if fills_inputs:
        _forward(call, backend, outs)
    if needs_grad(inputs):
        outs = _Node.apply(template, backend, outs, *inputs)
    if not fills_inputs:
        _forward(call, backend, outs)
    return outs


@torch.no_grad()
def _forward(call: Call, backend: Backend, outs: Sequence[Tensor]) -> None:
    call.forward(backend, outs)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, template: Any, backend: Backend, outs: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.template = template
        ctx.backend = backend
        ctx.save_for_backward(*inputs)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors  # checkpointing allows one look
        needs = ctx.needs_input_grad[3:]
        call = _mapped(ctx.template, _Saved, lambda saved: inputs[saved.index])
        wanted = {id(tensor) for tensor, need in zip(inputs, needs, strict=True) if need}
        with without_autocast(grads[0].device):
            served = call.served() if isinstance(call, HasBackward) else ()
            is_followed = torch.is_grad_enabled() or active_transform()
            if is_followed or not wanted <= set(map(id, served)):
                return None, None, None, *_composed_gradients(ctx.template, inputs, needs, grads)
            totals: dict[int, Tensor] = {}
            for tensor, part in call.backward(ctx.backend, grads, lambda x: id(x) in wanted):
                totals[id(tensor)] = totals[id(tensor)] + part if id(tensor) in totals else part
        return None, None, None, *[totals.get(id(tensor)) for tensor in inputs]


def _composed_gradients(
    template: Any, inputs: Sequence[Tensor], needs: Sequence[bool], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    twice = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that an input which comes from another gets each of its gradients once.
        views = [tensor.view_as(tensor) for tensor in inputs]
        outs = _mapped(template, _Saved, lambda saved: views[saved.index]).composed()
        pairs = [pair for pair in zip(outs, grads, strict=True) if pair[0].requires_grad]
        outs, grads = zip(*pairs, strict=True)
        sources = [view for view, need in zip(views, needs, strict=True) if need]
        found = iter(torch.autograd.grad(outs, sources, grads, create_graph=twice))
    return [next(found) if need else None for need in needs]


def _mapped(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested tuples, with each leaf of that kind replaced."""
    items = [
        _mapped(item, kind, replace)
        if isinstance(item, tuple)
        else (replace(item) if isinstance(item, kind) else item)
        for item in tree
    ]
    return tuple(items) if type(tree) is tuple else tree._make(items)
