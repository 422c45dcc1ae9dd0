"""A patched decoder block: its prepared ops, with transformers' cache and attention among them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..backends import Backend, cpu
from ..backends.program import Program
from ..backends.projection import new_outputs
from ..errors import allocate
from ..torch_compat import children_of, is_any_autocast_on
from . import attention, qkv
from .caches import ModelCache
from .describe import Block, check_unwatched, describe_block
from .families import Arguments
from .layers import Layers, UnsupportedError, refuse_if
from .prepared import may_prepare, prepared
from .reasons import why_random


class _Prepared(NamedTuple):
    qkv: qkv.Prepared
    rest: Program
    whole: cpu.Program | None  # both, with attention between them
    implementation: str | None  # of attention


def forward(block: Any, arguments: Arguments, cache: Any) -> Tensor | None:
    """The block's output, or None if its parts must be called one by one."""
    x = arguments["hidden_states"]
    if not may_prepare(block, x) or is_any_autocast_on():
        return None
    module: Any = children_of(block).get(block.decoder.attention)
    if (family := getattr(type(module), "family", None)) is None or not module.has_known_signature:
        return None
    if block.decoder.renormalizes and _wants_router_logits(module, arguments):
        return None
    tables = family.tables(module, arguments)
    if (ops := prepared(block, x, _prepare, tables is not None)) is None:
        return None
    function, eager = attention.function_of(module, family, ops.implementation)
    if function is not sdpa_attention_forward and attention.wants_weights(module, arguments):
        return None
    _, T, K = x.shape
    out = allocate(x, x.shape, (T * K, K, 1))
    is_plain = ops.whole and attention.is_ours(module, family, function, eager, arguments, (x,))
    if not (is_plain and _run_whole(ops, module, arguments, cache, tables, eager, out)):
        heads, _ = attention.heads_of(module, arguments, cache, tables, ops.qkv, function, eager)
        ops.rest.run((x, heads), (out,))
    return out


def _wants_router_logits(module: Any, arguments: Arguments) -> bool:
    """Whether the call asks for them. transformers takes them from a hook on the router."""
    return bool(arguments.get("output_router_logits") or module.config.output_router_logits)


def _run_whole(
    ops: _Prepared, module: Any, arguments: Arguments, cache: Any, tables: qkv.Tables, eager: bool,
    out: Tensor,
) -> bool:  # fmt: skip
    """Runs the block as one call; or gives False, for an unusual cache or mask."""
    assert ops.whole
    x = arguments["hidden_states"]
    (B, T, _), (G, D) = x.shape, ops.qkv.shapes[1]
    places: Sequence[Tensor]
    if cache is None:
        k, v = places = new_outputs(x, ops.qkv.shapes[1:])
    else:
        cache = ModelCache(cache, module.layer_idx, x.dtype, {})
        if not (places := cache.extend((B, G, T, D), x)):
            return False
        k, v, _ = cache.cached
    options = attention.options_of(module, module.family, arguments, T, k.shape[2], eager)
    if attention.needs_checks(ops.qkv, options, False):
        return False
    ops.whole.run((x, *(tables or ())), (*places, out), (k, v, options))
    if cache is not None:
        cache._advance(T)
    return True


def is_fusable(block: Any) -> bool:
    """Whether ops can compute it, for input of the dtype and the device of its first norm."""
    wiring = block.decoder.wiring(block)
    norm = children_of(block).get(wiring.before_attention or wiring.after_attention)
    if (weight := getattr(norm, "weight", None)) is None:
        return False
    try:
        _describe(block, Layers(weight.dtype, weight.device), False)
    except UnsupportedError:
        return False
    return True


def _describe(block: Any, layers: Layers, rotates: bool) -> Block:
    check_unwatched(list(block.modules())[1:])  # the block itself has been called
    refuse_if(block, block.why_code_differs() or why_random(block))
    return describe_block(block, layers, qkv.TABLES if rotates else None)


def _prepare(block: Any, layers: Layers, backend: Backend, rotates: bool) -> _Prepared:
    ops = _describe(block, layers, rotates)
    rest = backend.prepare(ops.rest, ["x", "heads"], ["x"])
    implementation = getattr(vars(ops.attention).get("config"), "_attn_implementation", None)
    whole, q = None, ops.qkv.segments[0]
    if backend is cpu and not ops.attention.family.query_factors:
        steps = ops.qkv, cpu.GivenAttention("q", "heads", q.heads, q.head_dim), *ops.rest
        whole = cpu.Program(steps, ["x", *(qkv.TABLES if rotates else ())], ["k", "v", "x"])
    return _Prepared(qkv.Prepared(ops.qkv, backend), rest, whole, implementation)
