"""A Projection op as an autograd node."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...allocation import allocate_tokens
from ...backends import Backend
from ...backends.backward import Gradients, Linear
from ...backends.program import Angles, Projection
from ...backends.projection import Prologue, Rotary, Segment, whole_segment
from ...backends.reference.projection import apply_prologue, by_head, finish, lora_term
from ..autograd.projection import join_segments, project
from .node import Found


class ProjectionCall(NamedTuple):
    x: Tensor
    segments: tuple[Segment, ...]  # those of one weight are neighbours, and cover it
    prologue: Prologue
    residual: Tensor | None = None  # its dtype is the output's
    rotary: Rotary | None = None

    def new_outputs(self) -> list[Tensor]:
        like = self.x if self.residual is None else self.residual
        return [allocate_tokens(like, each.heads * each.head_dim) for each in self.segments]

    def forward(self, backend: Backend, outs: Sequence[Tensor]) -> None:
        norm, activation, gate = self.prologue
        cos, sin, interleaved = self.rotary or (None, None, False)
        values = {"x": self.x, "gate": gate, "residual": self.residual, "cos": cos, "sin": sin}
        inputs = {name: value for name, value in values.items() if value is not None}
        outputs = {f"out {index}": out for index, out in enumerate(outs)}
        op = Projection(
            "x",
            self.segments,
            tuple(outputs),
            norm,
            activation,
            gate=None if gate is None else "gate",
            residual=None if self.residual is None else "residual",
            rotary=Angles("cos", "sin", interleaved) if self.rotary else None,
            is_partial=outs[0].dtype is not self.x.dtype,
        )
        backend.run([op], inputs, outputs)

    def composed(self) -> list[Tensor]:
        x = apply_prologue(self.x, self.prologue)
        products = {id(s.weight): _composed_product(x, s) for s in self._of_each_weight()}
        outs = []
        for segment in self.segments:
            y = products[id(segment.weight)]
            y = y[..., segment.rows()] if segment.shares_its_weight else y
            y = finish(by_head(y, segment), segment._replace(raw=None), self.rotary)
            outs.append(y.transpose(1, 2).flatten(2))
        return outs if self.residual is None else [outs[0] + self.residual]

    def served(self) -> list[Tensor | None]:
        tensors = [self.x, self.prologue.gate, self.residual]
        for segment in self._of_each_weight():
            tensors += [segment.bias, _dense(segment)]
            tensors += [matrix for lora in segment.loras for matrix in (lora.down, lora.up)]
        return tensors

    def backward(
        self, backend: Backend, grads: Sequence[Tensor], wants: Callable[[Tensor | None], bool]
    ) -> Found:
        x = self.x
        gate = self.prologue.gate
        found: Found = [] if self.residual is None else [(self.residual, grads[0])]
        linears = []
        for segment, grad in zip(
            self._of_each_weight(), self._by_weight(backend, grads), strict=True
        ):
            linears.append(Linear(segment.weight, segment.loras, grad))
            if segment.bias is not None and wants(segment.bias):
                found.append((segment.bias, grad.sum((0, 1), dtype=torch.float32)))
            if (dense := _dense(segment)) is not None and wants(dense):
                inputs = apply_prologue(x, self.prologue)
                found.append((dense, grad.flatten(0, 1).T @ inputs.flatten(0, 1)))

        loras = [lora for linear in linears for lora in linear.loras]
        lora_grads = [(torch.empty_like(lora.down), torch.empty_like(lora.up)) for lora in loras]
        x_grad = allocate_tokens(x, x.shape[2]) if wants(x) or wants(gate) else None
        gate_grad = None if x_grad is None or gate is None else allocate_tokens(x, x.shape[2])
        if loras or x_grad is not None:
            out = Gradients(x_grad, gate_grad, lora_grads)
            backend.project_backward(x, self.prologue, linears, out)
        if x_grad is not None:
            found.append((x, x_grad))
        if gate is not None and gate_grad is not None:
            found.append((gate, gate_grad))
        for lora, pair in zip(loras, lora_grads, strict=True):
            found += zip((lora.down, lora.up), pair, strict=True)
        return [(tensor, grad) for tensor, grad in found if wants(tensor)]

    def _of_each_weight(self) -> Sequence[Segment]:
        return list({id(segment.weight): segment for segment in self.segments}.values())

    def _by_weight(self, backend: Backend, grads: Sequence[Tensor]) -> list[Tensor]:
        """The gradient of each weight's product, from those of the outputs."""
        grads = [
            self._before_epilogue(backend, segment, grad.to(self.x.dtype))
            for segment, grad in zip(self.segments, grads, strict=True)
        ]
        joined = []
        pairs = zip(self.segments, grads, strict=True)
        for _, group in itertools.groupby(pairs, lambda pair: id(pair[0].weight)):
            segments, parts = zip(*group, strict=True)
            joined.append(functools.reduce(torch.add, join_segments(parts, segments)))
        return joined

    def _before_epilogue(self, backend: Backend, segment: Segment, grad: Tensor) -> Tensor:
        """Takes a gradient back through rotary, the norm and the clip."""
        if self.rotary and segment.rotates:
            turned = allocate_tokens(grad, grad.shape[2])
            backend.rotary_backward(by_head(grad, segment), self.rotary, by_head(turned, segment))
            grad = turned
        if segment.raw is None:
            return grad
        if segment.norm:
            shape = (1, -1, len(segment.norm.weight))
            out = allocate_tokens(grad, grad.shape[2])
            raw = segment.raw.reshape(shape)
            backend.norm_backward(raw, segment.norm, grad.reshape(shape), out.view(shape))
            grad = out
        return grad.masked_fill(segment.raw.abs() >= segment.clip, 0) if segment.clip else grad


def _dense(segment: Segment) -> Tensor | None:
    return segment.weight if isinstance(segment.weight, Tensor) else None


def _composed_product(x: Tensor, segment: Segment) -> Tensor:
    """The product with the segment's whole weight. It keeps no float copy of an NF4 one."""
    if isinstance(segment.weight, Tensor):
        y = x @ segment.weight.T
    else:
        y = project(x, [whole_segment(segment.weight, None)], None, None)[0][:, 0]
    terms = [lora_term(x, lora) for lora in segment.loras]
    return sum(terms, y if segment.bias is None else y + segment.bias).to(x.dtype)
