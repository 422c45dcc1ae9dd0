"""A Llama-like decoder block, with its norms, gating and residuals inside the projections."""

from typing import Any

import torch
from torch import Tensor

from .. import backends, cpu
from ..autograd import project
from ..eager import is_traced
from ..errors import FLOAT_DTYPES
from ..nf4 import NF4Weight
from ..ops.projection import beside, describe_linear, describe_prologue
from ..projection import Block, Prologue, Rotary, Segment, qkv_segments, whole_segment
from . import attention, children, direct
from .block_parts import Parts
from .caches import ModelCache
from .families import Arguments


def may_fuse(x: Tensor) -> bool:
    """Whether nothing needs to see the steps, or to change their dtypes."""
    if torch.is_grad_enabled() or is_traced() or torch._C._is_any_autocast_enabled():
        return False
    return x.ndim == 3 and x.dtype in FLOAT_DTYPES


def forward(parts: Parts, arguments: Arguments, cache: Any) -> Tensor:
    x = arguments["hidden_states"]
    if backends.choose(None, x) is cpu:
        out = _in_one_call(parts, arguments, cache)
        if out is not None:
            return out
    return _step_by_step(parts, arguments, cache)


def _in_one_call(parts: Parts, arguments: Arguments, cache: Any) -> Tensor | None:
    """None if Python has work between the steps: an odd cache, mask or attention function."""
    module, family, x = parts.attention, parts.attention.family, arguments["hidden_states"]
    function, eager = attention.function_of(module, family)
    mask = arguments.get("attention_mask")
    if not attention.is_ours(module, family, function, eager, arguments, (x,)):
        return None
    if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 4):
        return None

    weights = [*map(direct.borrow, parts.layers)]
    biases = [*map(direct.bias_of, parts.layers)]
    count = len(family.qkv)
    H, G, D = attention.count_heads(module, family, weights[:count])
    B, T, _ = x.shape
    if cache is None:
        start, (keys, values) = 0, x.new_empty((2, B, G, T, D))
    else:
        cache = ModelCache(cache, module.layer_idx, x.dtype, arguments)
        if (start := cache.make_room((B, G, T, D), x)) is None:
            return None
        keys, values, _ = cache.cached

    tables = family.tables(module, arguments)
    q, k, v = qkv_segments(weights[:count], biases, H, G, D, family.layout, tables is not None)
    if family.norms:
        q_norm, k_norm = (children.read_norm(module._modules[name]) for name in family.norms)
        q, k = q._replace(norm=q_norm), k._replace(norm=k_norm)
    out, *gate_up, down = map(whole_segment, weights[count:], biases[count:])
    first, second = map(_prologue, parts.norms)
    gate, up = _gate_and_up(gate_up)
    block = Block(first, q, k, v, out, second, gate, up, down)
    scoring = attention.scoring_of(module, family, arguments, T, keys.shape[2], eager)
    rotary = tables and Rotary(tables[0], tables[1], family.interleaved)
    y = cpu.run_block(x, block, rotary, keys, values, start, scoring)
    if cache is not None:
        cache._advance(T)
    return y


def _step_by_step(parts: Parts, arguments: Arguments, cache: Any) -> Tensor:
    """The same five calls, on any back end. On a CPU they give the same bits."""
    module, x = parts.attention, arguments["hidden_states"]
    out, *gate_up, down = parts.layers[len(module.family.qkv) :]
    first, second = (describe_prologue(x, _prologue(norm)) for norm in parts.norms)
    heads, _ = attention.heads_of(module, module.family, arguments, cache, first)
    (h,) = _project(heads, [_describe(heads, out, x)], None)
    gate, up = _project(h, _gate_and_up([_describe(h, layer, None) for layer in gate_up]), second)
    gating = describe_prologue(up, Prologue(gate=gate))
    return _project(up, [_describe(up, down, h)], gating)[0]


def _describe(x: Tensor, layer: Any, residual: Tensor | None) -> Segment:
    return describe_linear(x, NF4Weight.from_bitsandbytes(layer), beside(x, layer.bias), residual)


def _project(x: Tensor, segments: list[Segment], prologue: Prologue | None) -> list[Tensor]:
    return [y[:, 0] for y in project(x, segments, None, None, (), prologue)]


def _prologue(norm: Any) -> Prologue:
    return Prologue(norm._parameters["weight"], norm.variance_epsilon)


def _gate_and_up(segments: list[Segment]) -> list[Segment]:
    """Phi3 has them in one weight."""
    if len(segments) == 2:
        return segments
    gate = segments[0]._replace(head_dim=segments[0].head_dim // 2)
    return [gate, gate._replace(first_row=gate.head_dim)]
