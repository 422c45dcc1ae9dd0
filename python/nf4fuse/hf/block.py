"""A Llama-like decoder block, with its norms, gating and residuals inside the projections."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .. import backends, cpu
from ..autograd import project
from ..eager import is_traced
from ..errors import FLOAT_DTYPES
from ..nf4 import NF4Weight
from ..ops.projection import beside, describe_linear, describe_prologue
from ..projection import Prologue, Rotary, Segment
from . import attention, block_parts
from .block_parts import Parts
from .block_plan import KEY, Plan, gate_and_up, prologue_of
from .caches import ModelCache
from .families import Arguments


def may_fuse(x: Tensor) -> bool:
    """Whether nothing needs to see the steps, or to change their dtypes."""
    if torch.is_grad_enabled() or is_traced() or torch._C._is_any_autocast_enabled():
        return False
    return x.ndim == 3 and x.dtype in FLOAT_DTYPES


def forward(block: Any, arguments: Arguments, cache: Any) -> Tensor | None:
    """None if the block's parts must be called one by one."""
    x, state = arguments["hidden_states"], block.__dict__
    if not may_fuse(x):
        if not torch.compiler.is_compiling():  # which would guard on it
            state.pop(KEY, None)
        return None
    on_cpu, plan = backends.choose(None, x) is cpu, state.get(KEY)
    if on_cpu and plan is not None and plan.holds(block, x.dtype):
        parts = plan.parts
    else:
        state.pop(KEY, None)
        if not (parts := block_parts.find(block, block.family, block.kinds, x.dtype)):
            return None
        if on_cpu and (plan := Plan(parts)).may_be_kept(block):
            plan.keep_in(block)

    module = parts.attention
    function, eager = attention.function_of(module, module.family)
    if function is not sdpa_attention_forward and attention.wants_weights(module, arguments):
        return None
    if on_cpu and attention.is_ours(module, module.family, function, eager, arguments, (x,)):
        out = _in_one_call(plan, arguments, cache, eager)
        if out is not None:
            return out
    return _step_by_step(parts, arguments, cache)


def _in_one_call(plan: Plan, arguments: Arguments, cache: Any, eager: bool) -> Tensor | None:
    """None if Python has work between the steps: an odd cache or mask."""
    module, x = plan.parts.attention, arguments["hidden_states"]
    mask, (cos, sin) = arguments.get("attention_mask"), arguments["position_embeddings"]
    if mask is not None and (not isinstance(mask, Tensor) or mask.ndim != 4):
        return None
    (B, T, _), G, D = x.shape, plan.block.k.heads, plan.block.k.head_dim
    if cache is None:
        start, (keys, values) = 0, x.new_empty((2, B, G, T, D))
    else:
        cache = ModelCache(cache, module.layer_idx, x.dtype, arguments)
        if (start := cache.make_room((B, G, T, D), x)) is None:
            return None
        keys, values, _ = cache.cached
    scoring = attention.scoring_of(module, module.family, arguments, T, keys.shape[2], eager)
    y = cpu.run_block(x, plan.block, Rotary(cos, sin, False), keys, values, start, scoring)
    if cache is not None:
        cache._advance(T)
    return y


def _step_by_step(parts: Parts, arguments: Arguments, cache: Any) -> Tensor:
    """The same five calls, on any back end. On a CPU they give the same bits."""
    module, x = parts.attention, arguments["hidden_states"]
    out, *gate_up, down = parts.layers[len(module.family.qkv) :]
    first, second = (describe_prologue(x, prologue_of(norm)) for norm in parts.norms)
    heads, _ = attention.heads_of(module, module.family, arguments, cache, first)
    (h,) = _project(heads, [_describe(heads, out, x)], None)
    gate, up = _project(h, gate_and_up([_describe(h, layer, None) for layer in gate_up]), second)
    gating = describe_prologue(up, Prologue(gate=gate))
    return _project(up, [_describe(up, down, h)], gating)[0]


def _describe(x: Tensor, layer: Any, residual: Tensor | None) -> Segment:
    return describe_linear(x, NF4Weight.from_bitsandbytes(layer), beside(x, layer.bias), residual)


def _project(x: Tensor, segments: list[Segment], prologue: Prologue | None) -> list[Tensor]:
    return [y[:, 0] for y in project(x, segments, None, None, (), prologue)]
