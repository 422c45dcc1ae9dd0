"""The one attention layer behind every family: it computes what the stock module would."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import backends
from ..autograd import attend
from ..cache import Cached, project_through
from ..errors import FLOAT_DTYPES, FallbackWarning
from ..nf4 import NF4Weight
from ..ops.attention import describe_scoring
from ..ops.projection import beside, describe_rotary, describe_segments, extend_epilogue
from ..projection import Rotary, qkv_segments
from ..reference import attention as reference
from ..scoring import Scoring
from . import children, direct
from .caches import ModelCache
from .children import cast
from .families import Arguments, Family, other_keywords


def why_stock(module: Any, family: Family) -> str | None:
    found = module._modules
    for name in family.qkv:
        if reason := children.why_projection_is_called(found[name]):
            return f"{name} {reason}"
    for name in family.norms:
        if name in found and (reason := children.why_norm_is_called(found[name])):
            return f"{name} {reason}"
    if module.training and family.keywords is None and family.dropout(module):
        return "it is training with attention dropout"
    return family.why_not(module) if family.why_not else None


def forward(module: Any, family: Family, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
    hidden, cache = arguments["hidden_states"], arguments.get("cache")
    if cache is not None:
        cache = ModelCache(cache, module.layer_idx, hidden.dtype, arguments)
    is_direct = backends.is_direct(hidden)
    q, cached = _project(module, family, arguments, cache, is_direct)

    function: Any = None  # eager
    if family.keywords is not None:
        function = ALL_ATTENTION_FUNCTIONS.get_interface(
            module.config._attn_implementation, function
        )
    if _is_ours(module, family, function, arguments, q):
        heads, weights = _attend(module, family, arguments, q, cached, function is None, is_direct)
    else:
        heads, weights = _delegate(module, family, function, arguments, q, cached)
    out = module._modules[family.out](heads.flatten(2))
    return family.after(module, arguments, out) if family.after else out, weights


def _project(
    module: Any, family: Family, arguments: Arguments, cache: ModelCache | None, is_direct: bool
) -> tuple[Tensor, Cached]:
    hidden, found = arguments["hidden_states"], module._modules
    read = direct.borrow if is_direct else NF4Weight.from_bitsandbytes
    weights, biases, addends = [], [], []
    for name in family.qkv:
        layer, addend = children.read_projection(found[name], hidden)
        weights.append(read(layer))
        biases.append(direct.bias_of(layer))
        addends.append(addend)
    x = children.for_compute(hidden, layer)
    H, G, D = _heads(module, family, weights)

    tables, rotary = family.tables(module, arguments), None
    rotates = tables is not None
    if is_direct:
        segments = qkv_segments(weights, biases, H, G, D, family.layout, rotates)
    else:
        biases = [beside(x, bias) for bias in biases]
        weight, bias = (weights[0], biases[0]) if len(weights) == 1 else (weights, biases)
        segments = describe_segments(x, weight, bias, H, G, family.layout, rotates)
    if tables is not None:
        cos, sin = beside(x, tables[0]), beside(x, tables[1])
        if is_direct:
            rotary = Rotary(cos, sin, family.interleaved)
        else:
            rotary = describe_rotary(x, D, cos, sin, 2 * cos.shape[-1], family.interleaved)
    clip = (getattr(module, family.clip) or None) if family.clip else None
    if clip or family.norms or any([addend is not None for addend in addends]):
        norms = [*(children.read_norm(found.get(name)) for name in family.norms), None, None, None]
        segments = [
            extend_epilogue(x, segment, addends[i % len(addends)], clip, norms[i])
            for i, segment in enumerate(segments)
        ]

    q, cached = project_through(cache, x, segments, rotary, None)
    if x is hidden:
        return q, cached
    k, v = cached.keys.to(hidden.dtype), cached.values.to(hidden.dtype)
    return q.to(hidden.dtype), Cached(k, v, cached.length)


def _heads(module: Any, family: Family, weights: list[NF4Weight]) -> tuple[int, int, int]:
    """How many query heads and kv heads there are, and their size."""
    D = getattr(module, family.head_dim)
    if len(weights) == 3:
        return weights[0].shape[0] // D, weights[1].shape[0] // D, D
    group = module.__dict__.get("num_key_value_groups", 1)
    G = weights[0].shape[0] // (D * (group + 2))
    return G * group, G, D


def _is_ours(module: Any, family: Family, function: Any, arguments: Arguments, q: Tensor) -> bool:
    """Our kernel stands in for eager and sdpa. Whoever chose another function gets that one."""
    if family.keywords is None:
        return True
    if (module.training and family.dropout(module)) or q.dtype not in FLOAT_DTYPES:
        return False
    if function is sdpa_attention_forward:
        refused = _SDPA_REFUSES_SOFTCAP and family.softcap and getattr(module, family.softcap)
        return not refused and arguments.get("position_bias") is None
    return function is None


def _attend(
    module: Any,
    family: Family,
    arguments: Arguments,
    q: Tensor,
    cached: Cached,
    eager: bool,
    is_direct: bool,
) -> tuple[Tensor, Tensor | None]:
    """[B, T, heads, D], and the weights if the stock module's would be looked at."""
    (k, v, length), mask = cached, arguments.get("attention_mask")
    causal, softcap = False, None
    if mask is None:
        length = None
        if not eager and q.shape[2] > 1:
            asked = arguments.get("is_causal")
            causal = bool(module.is_causal if asked is None else asked)
            length = q.shape[2] if causal else None  # a static cache has more keys than that
    elif family.mask_hides:
        mask = ~mask
    elif eager and mask.dtype not in FLOAT_DTYPES:  # it is added, whatever it is
        mask = mask.float()
    if eager and family.softcap:  # the sdpa of older transformers drops it
        softcap = getattr(module, family.softcap)
    bias = family.bias(module, arguments, k.shape[2]) if family.bias else None

    dtype, device = q.dtype, "cpu" if is_direct else q.device.type
    if dtype is torch.float64:
        q, k, v, bias = q.float(), k.float(), v.float(), None if bias is None else bias.float()
    elif torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    scale = getattr(module, family.scale)
    if is_direct and mask is None and bias is None:
        scoring = Scoring(scale, k.shape[2] if length is None else length, causal, softcap=softcap)
    else:
        scoring = describe_scoring(q, k, v, mask, bias, causal, None, None, softcap, scale, length)

    weights = None
    if eager and _wants_weights(module, arguments):
        weights = cast(reference.weights(q, k, scoring), dtype)
        if weights.requires_grad:  # then they must lie on the output's path
            return cast(reference.weigh(weights.float(), v), dtype).transpose(1, 2), weights
    return cast(attend(q, k, v, scoring, None), dtype).transpose(1, 2), weights


def _wants_weights(module: Any, arguments: Arguments) -> bool:
    """A hook may look at them, but for the idle ones that transformers leaves behind."""
    config = vars(module).get("config")
    if arguments.get("output_attentions", config is not None and config.output_attentions):
        return True
    if hasattr(arguments.get("position_bias"), "_nf4fuse_output_attentions"):
        return True
    names = [getattr(hook, "__name__", None) for hook in module._forward_hooks.values()]
    return any(name != "output_capturing_hook" for name in names)


def _delegate(
    module: Any,
    family: Family,
    function: Any,
    arguments: Arguments,
    q: Tensor,
    cached: Cached,
) -> tuple[Tensor, Tensor | None]:
    assert family.keywords is not None
    function = function or module._eager_attention
    dropout = family.dropout(module) if module.training else 0.0
    if dropout and not torch.compiler.is_compiling():
        message = (
            "nf4fuse leaves the softmax to transformers: it is training with attention dropout"
        )
        warnings.warn(message, FallbackWarning, stacklevel=1)
    keywords = other_keywords(arguments) | family.keywords(module)
    keywords |= {"dropout": dropout, "scaling": module.scaling}
    mask = arguments.get("attention_mask")
    heads, weights = function(module, q, cached.keys, cached.values, mask, **keywords)
    return heads.reshape(q.shape[0], q.shape[2], -1, q.shape[3]), weights


def _sdpa_refuses_softcap() -> bool:
    one = torch.ones(1, 1, 1, 1, device="cpu")
    try:
        sdpa_attention_forward(torch.nn.Module(), one, one, one, None, softcap=1.0)
    except ValueError:
        return True
    return False


_SDPA_REFUSES_SOFTCAP = _sdpa_refuses_softcap()
