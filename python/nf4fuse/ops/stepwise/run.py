"""Gives each op its values, its dtype and its dropout seeds."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ...allocation import allocate_tokens
from ...backends import Backend
from ...backends.delta_net import DeltaNet
from ...backends.program import (
    Attention,
    Gather,
    Mixture,
    Normalize,
    Op,
    PagedState,
    Projection,
    Scale,
    Slice,
    Softcap,
)
from ...backends.projection import LoRA, Prologue, Segment
from ...torch_compat import without_autocast
from .attention import AttentionCall, FlatKeys
from .delta_net import DeltaNetCall
from .experts import run_mixture
from .node import apply
from .projection import ProjectionCall
from .rowwise import GateCall, NormalizeCall, SoftcapCall


def key_names(op: Projection | Attention) -> tuple[str, str]:
    """The values that stand in for the keys and the values of the op's cache."""
    assert isinstance(op.cache, PagedState)
    return f"keys of {op.cache.name}", f"values of {op.cache.name}"


def with_keys_as_outputs(op: Projection) -> Projection:
    """The projection, with keys and values as its last two outputs in place of a cache."""
    return op._replace(outs=(*op.outs, *key_names(op)), cache=None) if op.cache else op


class Stepwise:
    """Runs ops on values of the model's dtype.

    Args:
        narrow: a dtype of 16 bits for NF4 products, LoRAs and attention, as autocast would have
            it. The residual stream keeps the model's dtype.
        keys: of a flat batch, for ops with attention or a DeltaNet.
    """

    def __init__(
        self,
        backend: Backend,
        like: Tensor,
        narrow: torch.dtype | None = None,
        keys: FlatKeys | None = None,
    ) -> None:
        self.backend = backend
        self.narrow = narrow
        self._dtype = like.dtype
        self._device = like.device
        self._keys = keys

    def run(self, ops: Sequence[Op], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inputs, and the last value of each name that the ops write."""
        values = dict(inputs)
        with without_autocast(self._device):
            for op in ops:
                if isinstance(op, Projection):
                    op = with_keys_as_outputs(op)
                    values.update(zip(op.outs, self._project(op, values), strict=True))
                else:
                    values[op.out] = self._run_other(op, values)
        return values

    def _project(self, op: Projection, values: dict[str, Tensor]) -> Sequence[Tensor]:
        dense = [each.weight for each in op.segments if isinstance(each.weight, Tensor)]
        dtype = dense[0].dtype if dense else self.narrow or self._dtype
        x = values[op.x].to(dtype)
        gate = None if op.gate is None else values[op.gate].to(dtype)
        residual = None if op.residual is None else values[op.residual]
        segments = self._for_this_run(op.segments)
        fills_raw = torch.is_grad_enabled() and any([s.norm or s.clip for s in segments])
        if fills_raw:
            segments = tuple([_with_raw(segment, x) for segment in segments])
        prologue = Prologue(op.norm, op.activation, gate)
        rotary = op.rotary.read(values) if op.rotary else None
        return apply(
            ProjectionCall(x, segments, prologue, residual, rotary), self.backend, fills_raw
        )

    def _for_this_run(self, segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
        found: dict[int, tuple[LoRA, ...]] = {}  # the segments of one weight share their LoRAs
        for segment in segments:
            if id(segment.loras) not in found:
                found[id(segment.loras)] = tuple(map(self._lora_for_this_run, segment.loras))
        return tuple([segment._replace(loras=found[id(segment.loras)]) for segment in segments])

    def _lora_for_this_run(self, lora: LoRA) -> LoRA:
        if lora.dropout:  # from torch's generator, which checkpointing and resuming restore
            seed = torch.randint(2**31, (1,), dtype=torch.int32, device=self._device)
            lora = lora._replace(seed=seed)
        if self.narrow:
            lora = lora._replace(down=lora.down.to(self.narrow), up=lora.up.to(self.narrow))
        return lora

    def _run_other(self, op: Op, values: dict[str, Tensor]) -> Tensor:
        if isinstance(op, Gather):
            assert isinstance(op.x, Tensor)
            rows = torch.nn.functional.embedding(values[op.rows], op.x, op.padding_row)[None]
            return rows if op.scale == 1 else rows * op.scale
        if isinstance(op, Attention):
            assert self._keys
            q, k, v = (values[name] for name in (op.q, *key_names(op)))
            return apply(AttentionCall(q, k, v, op, self._keys), self.backend)[0]
        if isinstance(op, DeltaNet):  # a sequence computes a start that it shares again
            assert self._keys
            inputs = tuple([self._keys.gather(values[name]) for name in op.inputs])
            (out,) = apply(DeltaNetCall(inputs, op.rule, self._keys.sequences), self.backend)
            return self._keys.own(out)
        if isinstance(op, Slice):
            return values[op.x].narrow(2, op.first, op.width)
        if isinstance(op, Softcap):
            return apply(SoftcapCall(values[op.x], op.cap), self.backend)[0]
        if isinstance(op, Mixture):
            return run_mixture(op, values, self.backend, self.narrow)
        assert isinstance(op, Normalize | Scale), "a split model does not train"
        x = values[op.x]
        residual = None if op.residual is None else values[op.residual]
        if isinstance(op, Normalize):
            return apply(NormalizeCall(x.to(self._dtype), op.norm, residual), self.backend)[0]
        factors = values[op.factors] if isinstance(op.factors, str) else op.factors
        if factors is not None and op.takes_sigmoid:
            (x,) = apply(GateCall(x, factors), self.backend)
        elif factors is not None:
            x = (x * factors).to(x.dtype)
        y = x if op.scale == 1 else x * op.scale
        return y if residual is None else y + residual


def _with_raw(segment: Segment, x: Tensor) -> Segment:
    """Has a segment keep the input of its norm or its clip, which the backward pass needs."""
    if not (segment.norm or segment.clip):
        return segment
    return segment._replace(raw=allocate_tokens(x, segment.heads * segment.head_dim))
