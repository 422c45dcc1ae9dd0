"""The one attention layer behind every family: it computes what the stock module would."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .. import backends
from ..autograd import attend
from ..cache import project_through
from ..eager import learns
from ..errors import FLOAT_DTYPES, FallbackWarning
from ..nf4 import NF4Weight
from ..ops.attention import describe_scoring
from ..ops.projection import beside, describe_rotary, describe_segments, extend_epilogue
from ..projection import Prologue, Rotary, qkv_segments
from ..reference import attention as reference
from ..scoring import Scoring
from . import children, direct
from .caches import ModelCache
from .children import cast
from .families import Arguments, Family
from .plain import has_live_hook

_OWN = ("hidden_states", "position_embeddings", "attention_mask")


def why_stock(module: Any, family: Family) -> str | None:
    found = module._modules
    for name in family.qkv:
        if reason := children.why_projection_is_called(found[name]):
            return f"{name} {reason}"
    for name in family.norms:
        if name in found and (reason := children.why_norm_is_called(found[name])):
            return f"{name} {reason}"
    if family.keywords is None and family.dropout(module):
        return "it is training with attention dropout"
    return family.why_not(module) if family.why_not else None


def forward(
    module: Any, family: Family, arguments: Arguments, cache: Any
) -> tuple[Tensor, Tensor | None]:
    heads, weights = heads_of(module, family, arguments, cache, None)
    out = module._modules[family.out](heads)
    return family.after(module, arguments, out) if family.after else out, weights


def heads_of(
    module: Any, family: Family, arguments: Arguments, cache: Any, prologue: Prologue | None
) -> tuple[Tensor, Tensor | None]:
    """The input of the output projection, and any attention weights."""
    hidden = arguments["hidden_states"]
    # What stock hands on to its attention function, after a paged cache has edited it.
    keywords = {name: value for name, value in arguments.items() if name not in _OWN}
    if cache is not None:
        cache = ModelCache(cache, module.layer_idx, hidden.dtype, keywords)
    is_direct = backends.is_direct(hidden)
    q, k, v = _project(module, family, arguments, cache, is_direct, prologue)

    function, eager = function_of(module, family)
    if is_ours(module, family, function, eager, arguments, (q, k, v)):
        heads, weights = _attend(module, family, arguments, q, k, v, eager, is_direct)
    else:
        heads, weights = _delegate(
            module, family, function, keywords, q, k, v, arguments.get("attention_mask")
        )
    return heads.flatten(2), weights


def _project(
    module: Any,
    family: Family,
    arguments: Arguments,
    cache: ModelCache | None,
    is_direct: bool,
    prologue: Prologue | None,
) -> tuple[Tensor, Tensor, Tensor]:
    hidden, found = arguments["hidden_states"], module._modules
    read = direct.borrow if is_direct else NF4Weight.from_bitsandbytes
    weights, biases, addends = [], [], []
    for name in family.qkv:
        layer, addend = children.read_projection(found[name], hidden)
        weights.append(read(layer))
        biases.append(direct.bias_of(layer))
        addends.append(addend)
    x = children.for_compute(hidden, layer)
    H, G, D = count_heads(module, family, weights)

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
    clip = getattr(module, family.clip) if family.clip else None
    clip = min(clip, 1e30) if clip else None
    if clip or family.norms or any([addend is not None for addend in addends]):
        norms = [*(children.read_norm(found.get(name)) for name in family.norms), None, None, None]
        segments = [
            extend_epilogue(x, segment, addends[i % len(addends)], clip, norms[i])
            for i, segment in enumerate(segments)
        ]

    q, (k, v, _) = project_through(cache, x, segments, rotary, None, prologue)
    if x is hidden:
        return q, k, v
    return q.to(hidden.dtype), k.to(hidden.dtype), v.to(hidden.dtype)


def count_heads(module: Any, family: Family, weights: list[NF4Weight]) -> tuple[int, int, int]:
    """How many query heads and kv heads there are, and their size."""
    D = getattr(module, family.head_dim)
    if len(weights) == 3:
        return weights[0].shape[0] // D, weights[1].shape[0] // D, D
    group = module.__dict__.get("num_key_value_groups", 1)
    G = weights[0].shape[0] // (D * (group + 2))
    return G * group, G, D


def function_of(module: Any, family: Family) -> tuple[Any, bool]:
    """The one that stock would call, and whether that is its own eager code."""
    if family.keywords is None:
        return None, True
    eager = module.home.eager_attention_forward
    function = ALL_ATTENTION_FUNCTIONS.get_interface(module.config._attn_implementation, eager)
    if function is not eager or hasattr(eager, "__wrapped__"):  # people replace it
        return function, False
    return function, eager.__module__ == module.home.__name__


def is_ours(
    module: Any,
    family: Family,
    function: Any,
    eager: bool,
    arguments: Arguments,
    qkv: tuple[Tensor, ...],
) -> bool:
    """Our kernel stands in for eager and sdpa. Whoever chose another function gets that one."""
    if function is None:
        return True
    if family.dropout(module) or qkv[0].dtype not in FLOAT_DTYPES:
        return False
    if function is not sdpa_attention_forward:
        return eager
    if _SDPA_REFUSES_SOFTCAP and family.softcap and getattr(module, family.softcap):
        return False
    # Under a float mask, SDPA has gradients of its own for a query that sees no key.
    mask = arguments.get("attention_mask")
    if mask is not None and mask.is_floating_point() and learns(qkv):
        return False
    return arguments.get("position_bias") is None


def scoring_of(
    module: Any, family: Family, arguments: Arguments, queries: int, keys: int, eager: bool
) -> Scoring:
    """Not yet validated."""
    mask, causal, length, softcap = arguments.get("attention_mask"), False, keys, None
    if mask is None:
        if not eager and queries > 1:
            asked = arguments.get("is_causal")
            causal = bool(module.is_causal if asked is None else asked)
            length = queries if causal else length  # a static cache has more keys than that
    elif family.mask_hides:
        mask = ~mask
    elif eager and mask.dtype not in FLOAT_DTYPES:  # it is added, whatever it is
        mask = mask.float()
    if eager and family.softcap:  # the sdpa of older transformers drops it
        softcap = getattr(module, family.softcap)
    bias = family.bias(module, arguments, keys) if family.bias else None
    # The last padding token predicts the first real one, so a loss can tell.
    averages = mask is not None and (eager or mask.is_floating_point())
    scale = getattr(module, family.scale)
    return Scoring(scale, length, causal, mask, bias, None, None, softcap, averages)


def _attend(
    module: Any,
    family: Family,
    arguments: Arguments,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eager: bool,
    is_direct: bool,
) -> tuple[Tensor, Tensor | None]:
    """[B, T, heads, D], and the weights if the stock module's would be looked at."""
    scale, length, causal, mask, bias, _, _, softcap, averages = scoring = scoring_of(
        module, family, arguments, q.shape[2], k.shape[2], eager
    )
    dtype, device = q.dtype, "cpu" if is_direct else q.device.type
    if dtype is torch.float64:
        q, k, v, bias = q.float(), k.float(), v.float(), None if bias is None else bias.float()
    elif torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    if not is_direct or mask is not None or bias is not None:
        scoring = describe_scoring(q, k, v, mask, bias, causal, None, None, softcap, scale, length)
        scoring = scoring._replace(averages=averages)

    weights = None
    if eager and wants_weights(module, arguments):
        weights = cast(reference.weights(q, k, scoring), dtype)
        if weights.requires_grad:  # then they must lie on the output's path
            return cast(reference.weigh(weights.float(), v), dtype).transpose(1, 2), weights
    return cast(attend(q, k, v, scoring, None), dtype).transpose(1, 2), weights


def wants_weights(module: Any, arguments: Arguments) -> bool:
    config = vars(module).get("config")
    if arguments.get("output_attentions", config is not None and config.output_attentions):
        return True
    if hasattr(arguments.get("position_bias"), "_nf4fuse_output_attentions"):
        return True
    return has_live_hook(module)  # which may look at them


def _delegate(
    module: Any, family: Family, function: Any, keywords: Arguments, q: Tensor, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    """`rest` is k, v and the mask."""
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
