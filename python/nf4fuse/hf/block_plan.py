"""A block's arguments for the CPU kernels, kept for as long as nothing that they came from changes.

Finding and describing the parts takes longer than a small model's block does.
"""

from typing import Any

import torch
from torch.nn.modules import module as hooks

from .. import _C
from ..projection import Block, Prologue, Segment, qkv_segments, whole_segment
from . import attention, children, direct
from .block_parts import Parts
from .plain import why_watched

KEY = "_nf4fuse_plan"  # in the block's __dict__
_TABLES = ("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")


class Plan:
    def __init__(self, parts: Parts) -> None:
        self.parts, self.block = parts, _describe(parts)

    def keep_in(self, block: Any) -> None:
        """Notes all that it came from, for `holds`."""
        self._modules = block._modules
        watched = [block._modules, hooks._global_forward_hooks, hooks._global_forward_pre_hooks]
        for part in list(block.modules())[1:]:
            state = vars(part)
            watched += [part, state, *(state[name] for name in _TABLES)]
        for layer in self.parts.layers:
            state = layer.weight.quant_state
            watched += map(vars, filter(None, (state, state.state2)))
            watched.append(vars(layer.weight))
        self._watched = tuple(watched)
        self._snapshot = _C.snapshot(self._watched)
        vars(block)[KEY] = self

    def holds(self, block: Any, dtype: torch.dtype) -> bool:
        """Tensors may have new contents, since the binding reads each one on every call."""
        first, second = self.block.first_norm.weight, self.block.second_norm.weight
        assert first is not None and second is not None
        return (
            first.dtype is second.dtype is dtype
            and block._modules is self._modules  # a shallow copy shares the plan
            and _C.matches(self._watched, self._snapshot)
        )

    def may_be_kept(self, block: Any) -> bool:
        """Not if it holds converted copies, or weights that a hook may want to free."""
        if why_watched(block, ignore_idle=True):
            return False
        if any("_hf_hook" in vars(part) for part in block.modules()):
            return False
        segments = [field for field in self.block if isinstance(field, Segment)]
        own = {id(tensor) for tensor in (None, *block.parameters())}
        return all({id(s.weight.packed), id(s.bias)} <= own for s in segments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the block makes its own


def prologue_of(norm: Any) -> Prologue:
    return Prologue(norm._parameters["weight"], norm.variance_epsilon)


def gate_and_up(segments: list[Segment]) -> list[Segment]:
    """Phi3 has them in one weight."""
    if len(segments) == 2:
        return segments
    gate = segments[0]._replace(head_dim=segments[0].head_dim // 2)
    return [gate, gate._replace(first_row=gate.head_dim)]


def _describe(parts: Parts) -> Block:
    module, family = parts.attention, parts.attention.family
    weights = [*map(direct.borrow, parts.layers)]
    biases = [*map(direct.bias_of, parts.layers)]
    count = len(family.qkv)
    H, G, D = attention.count_heads(module, family, weights[:count])
    q, k, v = qkv_segments(weights[:count], biases, H, G, D, family.layout, True)
    if family.norms:
        q_norm, k_norm = (children.read_norm(module._modules[name]) for name in family.norms)
        q, k = q._replace(norm=q_norm), k._replace(norm=k_norm)
    out, *gate_up, down = map(whole_segment, weights[count:], biases[count:])
    first, second = map(prologue_of, parts.norms)
    gate, up = gate_and_up(gate_up)
    return Block(first, q, k, v, out, second, gate, up, down)
