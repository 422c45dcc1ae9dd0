"""A patched decoder block: two prepared programs, with the cache and attention between them."""

from typing import Any, NamedTuple

from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..backends import Backend
from ..backends.program import Program
from ..errors import allocate
from ..torch_compat import children_of, is_any_autocast_on
from . import attention, qkv
from .describe import Block, check_unwatched, describe_block
from .families import Arguments
from .layers import Layers, UnsupportedError, refuse_if
from .prepared import may_prepare, prepared
from .reasons import why_random


class _Prepared(NamedTuple):
    qkv: qkv.Prepared
    rest: Program
    implementation: str | None  # of attention


def forward(block: Any, arguments: Arguments, cache: Any) -> Tensor | None:
    """None if the block's parts must be called one by one."""
    x = arguments["hidden_states"]
    if not may_prepare(block, x) or is_any_autocast_on():
        return None
    module: Any = children_of(block).get(block.decoder.attention)
    if (family := getattr(type(module), "family", None)) is None or not module.has_known_signature:
        return None
    tables = family.tables(module, arguments)
    if (ops := prepared(block, x, _prepare, tables is not None)) is None:
        return None
    function, eager = attention.function_of(module, family, ops.implementation)
    if function is not sdpa_attention_forward and attention.wants_weights(module, arguments):
        return None
    heads, _ = attention.heads_of(module, arguments, cache, tables, ops.qkv, function, eager)
    _, T, K = x.shape
    out = allocate(x, x.shape, (T * K, K, 1))
    ops.rest.run((x, heads), (out,))
    return out


def is_fusable(block: Any) -> bool:
    """For input of the dtype and the device of its first norm."""
    norm = children_of(block).get(block.decoder.wiring(block).before_attention)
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
    return _Prepared(qkv.Prepared(ops.qkv, backend), rest, implementation)
