"""The one attention layer behind every family: it computes what the stock module would."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import bnb
from ..backends import cpu
from ..backends.attention import WIDEST_GPU_HEAD, AttentionOptions, new_output
from ..backends.reference import attention as reference
from ..errors import FLOAT_DTYPES, FallbackWarning
from ..ops.attention import describe_options
from ..ops.autograd import attend
from ..torch_compat import children_of, is_any_autocast_on, learns
from . import qkv, reasons
from .caches import ModelCache
from .families import Arguments, Family
from .gate import has_kernels
from .layers import NORMS, autocast_dtype, cast
from .prepared import may_prepare, prepared

_OWN = ("hidden_states", "position_embeddings", "attention_mask")


def why_stock(module: Any, family: Family) -> str | None:
    found = children_of(module)
    for name in family.qkv:
        if reason := reasons.why_projection_is_called(found[name]):
            return f"{name} {reason}"
    for name in family.norms:
        if (norm := found.get(name)) is not None:
            is_known = reasons.class_name(norm) in NORMS and norm.weight is not None
            if reason := reasons.why_watched(norm) if is_known else reasons.unknown(norm):
                return f"{name} {reason}"
    is_wide = getattr(module, family.head_dim) > WIDEST_GPU_HEAD
    if is_wide and next(module.parameters()).is_cuda:
        return f"its heads are wider than the GPU kernel's {WIDEST_GPU_HEAD}"
    if family.keywords is None and family.dropout(module):
        return "it is training with attention dropout"
    return family.why_not(module) if family.why_not else None


def has_kernels_for(module: Any, x: Tensor) -> bool:
    """Whether there are kernels for its projection and its attention, whose dtypes may differ."""
    layer, device = children_of(module)[module.family.qkv[0]], x.device
    product = qkv.product_dtype(x, layer.base_layer if bnb.is_adapter(layer) else layer)
    attention = autocast_dtype(device) or x.dtype
    return has_kernels(device, product) and (attention is product or has_kernels(device, attention))


def trains_as_stock(module: Any, arguments: Arguments) -> bool:
    """Whether gradients should take the stock code.

    Eager attention is the faster with gradients, and some families have it in their forward.
    """
    if module.family.keywords is not None or not torch.is_grad_enabled():
        return False
    return learns((arguments["hidden_states"], *module.parameters()))


def forward(module: Any, arguments: Arguments, cache: Any) -> tuple[Tensor, Tensor | None]:
    family, x, ops = module.family, arguments["hidden_states"], None
    tables = family.tables(module, arguments)
    if may_prepare(module, x):
        ops = prepared(module, x, qkv.prepare, tables is not None)
    heads, weights = heads_of(module, arguments, cache, tables, ops, *function_of(module, family))
    out = children_of(module)[family.out](heads)
    return family.after(module, arguments, out) if family.after else out, weights


def heads_of(
    module: Any, arguments: Arguments, cache: Any, tables: qkv.Tables, ops: qkv.Prepared | None,
    function: Any, eager: bool,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """The input of the output projection, and any attention weights. Without ops it is checked."""
    family, x = module.family, arguments["hidden_states"]
    # What stock hands on to its attention function, after a paged cache has edited it.
    keywords = {name: value for name, value in arguments.items() if name not in _OWN}
    if cache is not None:
        cache = ModelCache(cache, module.layer_idx, x.dtype, keywords)
    if ops is None:
        (q, k, v), is_foreign = qkv.project_checked(module, x, tables, cache), True
    else:
        q, k, v, is_foreign = ops.project(x, tables, cache)
    if family.query_factors:
        q = q * family.query_factors(module, keywords.pop("position_ids"))[:, None].to(q.dtype)

    if not is_ours(module, family, function, eager, arguments, (q, k, v)):
        mask = arguments.get("attention_mask")
        heads, weights = _delegate(module, family, function, keywords, q, k, v, mask)
        return heads.flatten(2), weights
    options = options_of(module, family, arguments, q.shape[2], k.shape[2], eager)
    with_weights = eager and wants_weights(module, arguments)
    if ops is None or with_weights or needs_checks(ops, options, is_foreign):
        heads, weights = _attend_checked(q, k, v, options, eager, with_weights)
        return heads.transpose(1, 2).flatten(2), weights
    (B, H, T, D), heads = q.shape, new_output(q)
    ops.backend.attend(q, k, v, options, heads)
    return heads.as_strided((B, T, H * D), (T * H * D, H * D, 1)), None


def function_of(module: Any, family: Family, name: str | None = None) -> tuple[Any, bool]:
    """The attention function that stock would call, and whether that is its own eager code.

    `name` is the config's name for it, if the caller knows that. A config is slow to read.
    """
    if family.keywords is None:
        return None, True
    eager = module.home.eager_attention_forward
    function = ALL_ATTENTION_FUNCTIONS.get_interface(
        name or module.config._attn_implementation, eager
    )
    if function is not eager or hasattr(eager, "__wrapped__"):  # people replace it
        return function, False
    return function, eager.__module__ == module.home.__name__


def is_ours(
    module: Any,
    family: Family,
    function: Any,
    eager: bool,
    arguments: Arguments,
    tensors: tuple[Tensor, ...],
) -> bool:
    """Whether our kernel runs attention.

    Our kernel stands in for eager and sdpa. Whoever chose another function gets that one.
    """
    if function is None:
        return True
    if family.dropout(module) or tensors[0].dtype not in FLOAT_DTYPES:
        return False
    if function is not sdpa_attention_forward:
        return eager and not learns(tensors)  # it keeps the softmax, which we would compute again
    if _SDPA_REFUSES_SOFTCAP and family.softcap and getattr(module, family.softcap):
        return False
    # Under a float mask, SDPA has gradients of its own for a query that sees no key.
    mask = arguments.get("attention_mask")
    if mask is not None and mask.is_floating_point() and learns(tensors):
        return False
    return arguments.get("position_bias") is None


def softcap_of(module: Any, family: Family, eager: bool) -> float | None:
    """The sdpa of older transformers drops it."""
    return getattr(module, family.softcap) if eager and family.softcap else None


def options_of(
    module: Any, family: Family, arguments: Arguments, queries: int, keys: int, eager: bool
) -> AttentionOptions:
    """What the stock module's mask and settings mean, with its tensors still unchecked."""
    mask, causal, length = arguments.get("attention_mask"), False, keys
    if mask is None:
        if not eager and queries > 1:
            asked = arguments.get("is_causal")
            causal = bool(module.is_causal if asked is None else asked)
            length = queries if causal else length  # a static cache has more keys than that
    elif family.mask_hides:
        mask = ~mask
    elif eager and mask.dtype not in FLOAT_DTYPES:  # it is added, whatever it is
        mask = mask.float()
    bias = family.bias(module, arguments, keys) if family.bias else None
    # The last padding token predicts the first real one, so a loss can tell.
    averages = mask is not None and (eager or mask.is_floating_point())
    scale, softcap = getattr(module, family.scale), softcap_of(module, family, eager)
    return AttentionOptions(scale, length, causal, mask, bias, None, None, softcap, averages)


def needs_checks(ops: qkv.Prepared, options: AttentionOptions, is_foreign: bool) -> bool:
    """The C++ binding checks any tensors of four dimensions. Other back ends trust their caller."""
    if is_any_autocast_on():
        return True
    mask, bias = options.mask, options.bias
    if ops.backend is not cpu:
        return is_foreign or mask is not None or bias is not None
    return (mask is not None and mask.ndim != 4) or (bias is not None and bias.ndim != 4)


def _attend_checked(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, eager: bool, with_weights: bool
) -> tuple[Tensor, Tensor | None]:
    dtype, bias = q.dtype, options.bias
    if dtype is torch.float64:
        q, k, v, bias = q.float(), k.float(), v.float(), None if bias is None else bias.float()
    elif torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    settings = options.causal, None, None, options.softcap, options.scale, options.length
    checked = describe_options(q, k, v, options.mask, bias, *settings)
    options, weights = checked._replace(averages=options.averages), None
    if with_weights:
        weights = cast(reference.weights(q, k, options), dtype)
        if weights.requires_grad:  # then they must lie on the output's path
            return cast(reference.weigh(weights.float(), v), dtype), weights
    return cast(attend(q, k, v, options, None, stands_for_sdpa=not eager), dtype), weights


def wants_weights(module: Any, arguments: Arguments) -> bool:
    config = vars(module).get("config")
    if arguments.get("output_attentions", config is not None and config.output_attentions):
        return True
    if hasattr(arguments.get("position_bias"), "_nf4fuse_output_attentions"):
        return True
    return reasons.has_live_hook(module)  # which may look at them


def _delegate(
    module: Any, family: Family, function: Any, keywords: Arguments, q: Tensor, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    """Calls transformers' attention function. `rest` is k, v and the mask."""
    assert family.keywords is not None
    if (dropout := family.dropout(module)) and not torch.compiler.is_compiling():
        message = "nf4fuse leaves the softmax to transformers: it is training with dropout"
        warnings.warn(message, FallbackWarning, stacklevel=1)
    keywords = keywords | family.keywords(module) | {"dropout": dropout, "scaling": module.scaling}
    heads, weights = function(module, q, *rest, **keywords)
    return heads.reshape(q.shape[0], q.shape[2], -1, q.shape[3]), weights


def _sdpa_refuses_softcap() -> bool:
    one = torch.ones(1, 1, 1, 1, device="cpu")
    try:
        sdpa_attention_forward(torch.nn.Module(), one, one, one, None, softcap=1.0)
    except ValueError:
        return True
    return False


_SDPA_REFUSES_SOFTCAP = _sdpa_refuses_softcap()
