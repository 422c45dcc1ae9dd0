"""What each family's attention module does differently, as one row of data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .reasons import why_watched

Arguments = dict[str, Any]  # of one call of the module's forward, by name


def _tables(module: Any, arguments: Arguments) -> tuple[Tensor, Tensor] | None:
    """The call's cos and sin, which hold every kind of rope scaling."""
    cos, sin = arguments["position_embeddings"]
    return (cos, sin) if cos.shape[-1] > 1 else None


class Family(NamedTuple):
    """Strings name the module's children and attributes."""

    # Of its forward, with "cache" for any name of the cache. Other parameters mean other code.
    parameters: str = "hidden_states position_embeddings attention_mask cache"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    layout: str = "concat"
    out: str = "o_proj"
    head_dim: str = "head_dim"
    scale: str = "scaling"
    clip: str | None = None
    softcap: str | None = None
    norms: tuple[str, ...] = ()  # of q and k, where the module has them
    normalises_all_heads: bool = False  # and not each by itself
    tables: Callable[[Any, Arguments], tuple[Tensor, Tensor] | None] = _tables
    doubled: bool = True  # the tables hold every angle twice
    interleaved: bool = False
    # What the queries are multiplied by, [B, T, 1], given their positions.
    query_factors: Callable[[Any, Tensor], Tensor] | None = None
    bias: Callable[[Any, Arguments, int], Tensor | None] | None = None  # given the count of keys
    mask_hides: bool = False  # True in its mask means hidden
    dropout: Callable[[Any], float] = lambda m: m.attention_dropout if m.training else 0.0
    after: Callable[[Any, Arguments, Tensor], Tensor] | None = None  # on the output
    # What it adds to the keywords of an attention function such as flash attention's. None if it
    # takes no such function, and is always eager.
    keywords: Callable[[Any], Arguments] | None = lambda module: {}
    why_not: Callable[[Any], str | None] | None = None


def _window_of_config(module: Any) -> Arguments:
    return {"sliding_window": getattr(module.config, "sliding_window", None)}


def _window_of_layer(module: Any) -> Arguments:
    return {"sliding_window": module.sliding_window}


def _ministral_factors(module: Any, positions: Tensor) -> Tensor:
    settings = module.config.rope_parameters
    numbers = map(settings.get, ("llama_4_scaling_beta", "original_max_position_embeddings"))
    factors: Tensor = module.home.get_llama_4_attn_scale(positions, *numbers)
    return factors[:, 0]


def _bloom_bias(module: Any, arguments: Arguments, keys: int) -> Tensor:
    alibi: Tensor = arguments["alibi"].unflatten(0, (-1, module.num_heads))
    return alibi if module.beta == 1 else alibi * module.beta


def _bloom_residual(module: Any, arguments: Arguments, out: Tensor) -> Tensor:
    residual: Tensor = arguments["residual"]
    return residual + torch.nn.functional.dropout(out, module.hidden_dropout, module.training)


def _why_not_bloom(module: Any) -> str | None:
    if module.slow_but_exact and module.pretraining_tp > 1:
        return "slow_but_exact is set"
    if type(module.attention_dropout) is not torch.nn.Dropout:
        return f"attention_dropout is a {type(module.attention_dropout).__name__}"
    reason = why_watched(module.attention_dropout)
    return reason and f"attention_dropout {reason}"


def _mpt_bias(module: Any, arguments: Arguments, keys: int) -> Tensor | None:
    bias = arguments["position_bias"]
    return None if bias is None else bias[..., -keys:]


_OLMO = Family(norms=("q_norm", "k_norm"), normalises_all_heads=True)

# By the name of the model's folder in transformers, and of the exact class: a subclass or a
# look-alike may compute something else.
FAMILIES = {
    ("llama", "LlamaAttention"): Family(),
    ("mistral", "MistralAttention"): Family(keywords=_window_of_config),
    ("mixtral", "MixtralAttention"): Family(keywords=_window_of_config),
    ("ministral3", "Ministral3Attention"): Family(
        parameters="hidden_states position_embeddings attention_mask position_ids cache",
        query_factors=_ministral_factors,
        keywords=_window_of_config,
    ),
    ("smollm3", "SmolLM3Attention"): Family(
        tables=lambda m, arguments: _tables(m, arguments) if m.use_rope else None,
        keywords=_window_of_layer,
    ),
    ("granite", "GraniteAttention"): Family(),
    ("olmo2", "Olmo2Attention"): _OLMO,
    ("olmo3", "Olmo3Attention"): _OLMO._replace(keywords=_window_of_layer),
    ("olmoe", "OlmoeAttention"): _OLMO._replace(
        keywords=_window_of_config,
        # It clips after its norms, and the kernels before them.
        why_not=lambda m: None if m.config.clip_qkv is None else "clip_qkv is set",
    ),
    ("qwen2", "Qwen2Attention"): Family(keywords=_window_of_layer),
    ("qwen3", "Qwen3Attention"): Family(norms=("q_norm", "k_norm"), keywords=_window_of_layer),
    ("qwen3_moe", "Qwen3MoeAttention"): Family(
        norms=("q_norm", "k_norm"), keywords=_window_of_layer
    ),
    ("gemma2", "Gemma2Attention"): Family(
        softcap="attn_logit_softcapping",
        keywords=lambda m: _window_of_layer(m) | {"softcap": m.attn_logit_softcapping},
    ),
    # It has a softcap too, and never applies it.
    ("gemma3", "Gemma3Attention"): Family(norms=("q_norm", "k_norm"), keywords=_window_of_layer),
    ("phi", "PhiAttention"): Family(out="dense", norms=("q_layernorm", "k_layernorm")),
    ("phi3", "Phi3Attention"): Family(qkv=("qkv_proj",), keywords=_window_of_config),
    ("gptj", "GPTJAttention"): Family(
        out="out_proj",
        tables=lambda _, arguments: arguments["position_embeddings"][::-1],  # (sin, cos)
        doubled=False,
        interleaved=True,
        after=lambda m, _, out: m.resid_dropout(out),
    ),
    ("gpt_neox", "GPTNeoXAttention"): Family(
        parameters="hidden_states attention_mask cache position_embeddings",
        qkv=("query_key_value",),
        layout="grouped",
        out="dense",
        head_dim="head_size",
    ),
    ("falcon", "FalconAttention"): Family(
        parameters="hidden_states attention_mask position_ids cache use_cache output_attentions "
        "position_embeddings",
        qkv=("query_key_value",),
        layout="grouped",
        out="dense",
        # With ALiBi it still gets tables, and the model has put the bias into the mask.
        tables=lambda m, arguments: None if m.config.alibi else _tables(m, arguments),
    ),
    ("bloom", "BloomAttention"): Family(
        parameters="hidden_states residual alibi attention_mask cache use_cache output_attentions",
        qkv=("query_key_value",),
        layout="grouped",
        out="dense",
        scale="inv_norm_factor",
        tables=lambda *_: None,
        bias=_bloom_bias,
        dropout=lambda m: m.attention_dropout.p if m.attention_dropout.training else 0.0,
        after=_bloom_residual,
        keywords=None,
        why_not=_why_not_bloom,
    ),
    ("mpt", "MptAttention"): Family(
        parameters="hidden_states position_bias cache attention_mask",
        qkv=("Wqkv",),
        out="out_proj",
        scale="softmax_scale",
        clip="clip_qkv",
        tables=lambda *_: None,
        bias=_mpt_bias,
        mask_hides=True,
        dropout=lambda m: m.attn_dropout_p if m.training else 0.0,
        keywords=None,
    ),
}
