"""The one attention layer behind every family: it computes what the stock module would."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends import Backend
from ...backends.attention import WIDEST_GPU_HEAD, AttentionOptions, new_output
from ...backends.reference import attention as reference
from ...checks import FLOAT_DTYPES
from ...errors import FallbackWarning
from ...ops.attention import describe_options
from ...ops.autograd import attend
from ...torch_compat import children_of, needs_grad
from .. import reasons
from ..description.attention import AttentionFunction, function_of, has_kernel, softcap_of
from ..description.layers import autocast_dtype, cast, is_known_norm
from ..families.record import Arguments, AttentionModule, Family
from ..gate import has_kernels
from . import qkv
from .caches import ModelCache
from .programs import QKV, QKVProgram

# Arguments that no attention function gets.
_OWN = (
    "hidden_states",
    "position_embeddings",
    "attention_mask",
    "shared_kv_states",
    "per_layer_input",
)


class Heads(NamedTuple):
    heads: Tensor  # [B, T, heads * head_dim]
    weights: Tensor | None
    gate: Tensor | None


def why_stock(module: Any, parts: AttentionModule) -> str | None:
    """Why no call of the module can use our kernels."""
    found = children_of(module)
    for name in parts.layers(module):
        if reason := reasons.why_projection_is_called(found[name]):
            return f"{name} {reason}"
    for name in parts.norms:
        if (norm := found.get(name)) is not None:
            reason = reasons.why_watched(norm) if is_known_norm(norm) else reasons.unknown(norm)
            if reason:
                return f"{name} {reason}"
    is_wide = getattr(module, parts.head_dim) > WIDEST_GPU_HEAD
    if is_wide and next(module.parameters()).is_cuda:
        return f"its heads are wider than the GPU kernel's {WIDEST_GPU_HEAD}"
    if parts.is_always_eager and parts.dropout(module):
        return "it is training with attention dropout"
    return parts.why_not(module)


def has_kernels_for(module: Any, x: Tensor) -> bool:
    """Whether there are kernels for its projection and its attention, whose dtypes may differ."""
    product = qkv.product_dtype(x, qkv.nf4_layer(module))
    attention = autocast_dtype(x.device) or x.dtype
    if not has_kernels(x.device, product):
        return False
    return attention is product or has_kernels(x.device, attention)


def rotary_tables(module: Any, arguments: Arguments) -> tuple[Tensor, Tensor] | None:
    rotary = module.family.rotary
    return rotary.tables(module, arguments["position_embeddings"]) if rotary else None


def wants_weights(module: Any, arguments: Arguments) -> bool:
    config = vars(module).get("config")
    if arguments.get("output_attentions", config is not None and config.output_attentions):
        return True
    if hasattr(arguments.get("position_bias"), "_nf4fuse_output_attentions"):
        return True
    return reasons.has_live_hook(module)  # which may look at them


def heads_of(
    module: Any,
    arguments: Arguments,
    cache: Any,
    tables: Sequence[Tensor] | None,
    program: QKVProgram | None,
) -> Heads:
    """All that comes before the output projection.

    Without a program, Q, K and V take the checked route.
    """
    x = arguments["hidden_states"]
    # What stock hands on to its attention function, after a paged cache has edited it.
    keywords = {name: value for name, value in arguments.items() if name not in _OWN}
    factors = _query_factors(module, x, keywords)
    if cache is not None:
        cache = ModelCache(cache, module.layer_idx, x.dtype, keywords)
    if not program:
        q, k, v = qkv.project_checked(module, x, tables, cache)
        found = QKV(q * factors[0][:, None] if factors else q, k, v, True)
    elif sharing := module.family.attention.shared_keys:
        groups = arguments.get(sharing.argument)
        group = getattr(module, sharing.group)
        shared = groups[group] if getattr(module, sharing.reads) else None  # type: ignore[index]
        found = program.run(x, (*(tables or ()), *factors), cache, shared)
        if getattr(module, sharing.stores):
            groups[group] = found.k, found.v  # type: ignore[index]
    else:
        found = program.run(x, (*(tables or ()), *factors), cache)
    return Heads(*_attend(module, arguments, keywords, found, program), found.gate)


def _attend(
    module: Any, arguments: Arguments, keywords: Arguments, found: QKV, program: QKVProgram | None
) -> tuple[Tensor, Tensor | None]:
    q, k, v, is_foreign, _ = found
    function = function_of(module, program.implementation if program else None)
    if not _takes_our_kernel(module, function, arguments, (q, k, v)):
        mask = arguments.get("attention_mask")
        heads, weights = _delegate(module, function, keywords, q, k, v, mask)
        return heads.flatten(2), weights
    B, H, T, D = q.shape
    options = _options(module, function, arguments, T, k.shape[2])
    with_weights = function.is_eager and wants_weights(module, arguments)
    is_direct = program and not (program.is_stepwise or with_weights)
    if not (program and is_direct) or _needs_checks(program.backend, options, is_foreign):
        # A program has already given q, k and v the dtype to attend in.
        dtype = (
            q.dtype if program or q.dtype is torch.float64 else autocast_dtype(q.device) or q.dtype
        )
        heads, weights = _attend_checked(q, k, v, options, dtype, function.is_eager, with_weights)
        return heads.transpose(1, 2).flatten(2), weights
    heads = new_output(q)
    program.backend.attend(q, k, v, options, heads)
    return heads.as_strided((B, T, H * D), (T * H * D, H * D, 1)), None


def _query_factors(module: Any, x: Tensor, keywords: Arguments) -> tuple[Tensor, ...]:
    """Their table of [B, T, 1], if the family has any. Its forward then keeps the positions."""
    rotary = module.family.rotary
    if not (rotary and rotary.query_factors):
        return ()
    factors = rotary.query_factors(module, keywords.pop("position_ids"))
    return (factors.to(x.dtype).expand(len(x), -1, -1).contiguous(),)


def _takes_our_kernel(
    module: Any, function: AttentionFunction, arguments: Arguments, tensors: tuple[Tensor, ...]
) -> bool:
    parts: AttentionModule = module.family.attention
    if parts.is_always_eager:
        return True
    if parts.dropout(module) or tensors[0].dtype not in FLOAT_DTYPES:
        return False
    if not has_kernel(module, function):
        return False
    is_compiling = torch.compiler.is_compiling()  # then attention's gradients are torch's anyway
    if function.is_eager:
        return not (is_compiling and needs_grad(tensors))
    # Under a float mask, SDPA has gradients of its own for a query that sees no key.
    mask = arguments.get("attention_mask")
    has_float_mask = mask is not None and mask.is_floating_point()
    if has_float_mask and needs_grad(tensors) and (is_compiling or _hides_a_row(mask)):
        return False
    return arguments.get("position_bias") is None


def _hides_a_row(mask: Any) -> bool:
    return bool((mask.amax(-1) <= torch.finfo(mask.dtype).min).any())


def _options(
    module: Any, function: AttentionFunction, arguments: Arguments, queries: int, keys: int
) -> AttentionOptions:
    """What the stock module's mask and settings mean, with its tensors still unchecked."""
    family: Family = module.family
    mask = arguments.get("attention_mask")
    causal = False
    if mask is None:
        if not function.is_eager and queries > 1:
            asked = arguments.get("is_causal")
            causal = bool(module.is_causal if asked is None else asked)
    elif family.attention.mask_hides:
        mask = ~mask
    elif function.is_eager and mask.dtype not in FLOAT_DTYPES:  # it is added, whatever it is
        mask = mask.float()
    # Match eager attention on fully masked rows: with left padding, they reach the loss.
    is_added = mask is not None and (function.is_eager or mask.is_floating_point())
    sinks = getattr(module, family.attention.sinks) if family.attention.sinks else None
    return AttentionOptions(
        scale=getattr(module, family.attention.scale),
        length=queries if causal else keys,  # a static cache has more keys than queries
        causal=causal,
        mask=mask,
        bias=family.alibi.of_call(module, arguments, keys) if family.alibi else None,
        softcap=softcap_of(module, function),
        masked_rows_attend_uniformly=is_added and sinks is None,
        sinks=sinks,
    )


def _needs_checks(backend: Backend, options: AttentionOptions, is_foreign: bool) -> bool:
    """Whether attention has operands that neither we made nor the back end checks."""
    given = [tensor for tensor in (options.mask, options.bias) if tensor is not None]
    if backend.TRAITS.checks_attention:
        return any([tensor.ndim != 4 for tensor in given])
    return is_foreign or bool(given)


def _attend_checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    dtype: torch.dtype,
    eager: bool,
    with_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    bias = options.bias
    if dtype is torch.float64:
        q, k, v = (tensor.float() for tensor in (q, k, v))
        bias = None if bias is None else bias.float()
    else:
        q, k, v = (cast(tensor, dtype) for tensor in (q, k, v))
    settings = options.causal, None, None, options.softcap, options.scale, options.length
    checked = describe_options(q, k, v, options.mask, bias, *settings)
    checked = checked._replace(
        masked_rows_attend_uniformly=options.masked_rows_attend_uniformly, sinks=options.sinks
    )
    weights = None
    if with_weights:
        weights = cast(reference.weights(q, k, checked), dtype)
        if weights.requires_grad:  # then they must lie on the output's path
            return cast(reference.weigh(weights.float(), v), dtype), weights
    return cast(attend(q, k, v, checked, None, stands_for_sdpa=not eager), dtype), weights


def _delegate(
    module: Any, function: AttentionFunction, keywords: Arguments, q: Tensor, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    """Calls transformers' attention function. `rest` is k, v and the mask."""
    family: Family = module.family
    dropout = family.attention.dropout(module)
    if dropout and not torch.compiler.is_compiling():
        message = "nf4fuse leaves the softmax to transformers: it is training with dropout"
        warnings.warn(message, FallbackWarning, stacklevel=1)
    keywords = keywords | {"dropout": dropout, "scaling": module.scaling}
    if family.window:
        of_config = family.window(module.config, module.layer_idx)
        keywords["sliding_window"] = getattr(module, "sliding_window", of_config)
    if family.attention.softcap:
        keywords["softcap"] = getattr(module, family.attention.softcap)
    if family.attention.sinks:
        keywords["s_aux"] = getattr(module, family.attention.sinks)
    heads, weights = function.function(module, q, *rest, **keywords)
    return heads.reshape(q.shape[0], q.shape[2], -1, q.shape[3]), weights
