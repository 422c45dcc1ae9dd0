"""How each family wires its decoder block and its model, as one row of data."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# What a whole model calls its cache. Not RWKV's "state": its cached step mixes the rows of a batch.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Wiring(NamedTuple):
    """Where a block has its norms, by their names."""

    before_attention: str | None = "input_layernorm"
    before_mlp: str | None = "post_attention_layernorm"
    after_attention: str | None = None  # before the residual is added, like the next
    after_mlp: str | None = None
    is_parallel: bool = False  # the MLP reads the block's input, and not attention's output
    residual_is_normed: bool = False
    branch_scale: float = 1.0  # of attention's output and the MLP's


class Alibi(NamedTuple):
    """A model's ALiBi, in the fields of backends.program.Attention."""

    slopes: Tensor | None = None
    bias: Tensor | None = None


class Decoder(NamedTuple):
    """Strings name children, unless it says otherwise. families.py has the attention module."""

    prefix: str  # of its classes' names
    block: str = "DecoderLayer"  # the rest of that class's name

    # Of the block.
    wiring: Callable[[Any], Wiring] = lambda block: Wiring()
    attention: str = "self_attn"
    mlp: str = "mlp"
    returns_pair: bool = False  # the attention weights follow its output

    # Of the MLP. A gated one has a gate and an up projection, perhaps as halves of one weight.
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    down: str = "down_proj"
    is_gated: bool = True
    # If the MLP may be a mixture of experts: given its router, whether a token's weights add to 1.
    renormalizes: Callable[[Any], bool] | None = None

    # Of the base model.
    embedding_scale: str | None = None  # its attribute
    embedding_norm: str | None = None
    blocks: str = "layers"
    norm: str = "norm"
    # Given the config and a block's index.
    window: Callable[[Any, int], int | None] | None = None
    rotary_by_layer_type: bool = False
    # Given the base model, a count of positions and a tensor of its dtype and device.
    alibi: Callable[[Any, int, Tensor], Alibi] = lambda *_: Alibi()
    logit_softcap: str | None = None  # the config's attribute, like the next
    logit_divisor: str | None = None


def _window_of_model(config: Any, index: int) -> int | None:
    return config.sliding_window or None


def _window_by_type(config: Any, index: int) -> int | None:
    return config.sliding_window if config.layer_types[index] == "sliding_attention" else None


def _falcon_wiring(block: Any) -> Wiring:
    config = block.config
    if config.new_decoder_architecture and config.num_ln_in_parallel_attn == 2:
        return Wiring("ln_attn", "ln_mlp", is_parallel=True)
    if config.new_decoder_architecture or config.parallel_attn:
        return _ONE_NORM
    return Wiring()


def _bloom_alibi(model: Any, positions: int, like: Tensor) -> Alibi:
    """The model's own table, since it rounds that to its dtype."""
    mask = like.new_ones((1, positions), dtype=torch.int64)
    return Alibi(bias=model.build_alibi_tensor(mask, model.num_heads, like.dtype)[:, 0])


def _falcon_alibi(model: Any, positions: int, like: Tensor) -> Alibi:
    """The model's own table: it rounds that to bfloat16 in any dtype, and was trained so."""
    from transformers.models.falcon.modeling_falcon import build_alibi_tensor

    if not model.use_alibi:
        return Alibi()
    mask = like.new_ones((1, positions), dtype=torch.int64)
    table = build_alibi_tensor(mask, model.num_heads, like.dtype)[:, 0]
    return Alibi(bias=table / math.sqrt(model.config.hidden_size // model.num_heads))


def _mpt_alibi(model: Any, positions: int, like: Tensor) -> Alibi:
    """Its table counts back from the last key, so one step of it is the slope."""
    table = model.build_mpt_alibi_tensor(model.num_heads, 2, device=like.device)
    return Alibi(slopes=-table[:, 0, 0].float())


_ONE_NORM = Wiring("input_layernorm", "input_layernorm", is_parallel=True)
_GEMMA = Decoder(
    "",
    wiring=lambda _: Wiring(
        before_mlp="pre_feedforward_layernorm",
        after_attention="post_attention_layernorm",
        after_mlp="post_feedforward_layernorm",
    ),
    window=_window_by_type,
    logit_softcap="final_logit_softcapping",
)
_OLMO = Decoder(
    "",
    wiring=lambda _: Wiring(None, None, "post_attention_layernorm", "post_feedforward_layernorm"),
)
_MEGATRON = Decoder(
    "",
    attention="self_attention",
    up=("dense_h_to_4h",),
    activation="act",
    down="dense_4h_to_h",
    is_gated=False,
    returns_pair=True,
    blocks="h",
    norm="ln_f",
)

# By the name of the model's folder in transformers.
DECODERS = {
    "llama": Decoder("Llama"),
    "mistral": Decoder("Mistral", window=_window_of_model),
    "mixtral": Decoder("Mixtral", window=_window_of_model, renormalizes=lambda _: True),
    "ministral3": Decoder("Ministral3", window=_window_of_model),
    "smollm3": Decoder("SmolLM3", window=_window_by_type),
    "granite": Decoder(
        "Granite",
        wiring=lambda block: Wiring(branch_scale=block.residual_multiplier),
        embedding_scale="embedding_multiplier",
        logit_divisor="logits_scaling",
    ),
    "olmo2": _OLMO._replace(prefix="Olmo2"),
    "olmo3": _OLMO._replace(prefix="Olmo3", window=_window_by_type, rotary_by_layer_type=True),
    "olmoe": Decoder("Olmoe", renormalizes=lambda router: router.norm_topk_prob),
    "qwen2": Decoder("Qwen2", window=_window_by_type),
    "qwen3": Decoder("Qwen3", window=_window_by_type),
    "qwen3_moe": Decoder(
        "Qwen3Moe", window=_window_of_model, renormalizes=lambda router: router.norm_topk_prob
    ),
    "gemma2": _GEMMA._replace(prefix="Gemma2"),
    "gemma3": _GEMMA._replace(prefix="Gemma3", rotary_by_layer_type=True),
    "phi": Decoder(
        "Phi",
        wiring=lambda _: _ONE_NORM,
        up=("fc1",),
        activation="activation_fn",
        down="fc2",
        is_gated=False,
        norm="final_layernorm",
    ),
    "phi3": Decoder(
        "Phi3", up=("gate_up_proj",), activation="activation_fn", window=_window_of_model
    ),
    "gptj": Decoder(
        "GPTJ",
        "Block",
        wiring=lambda _: Wiring("ln_1", "ln_1", is_parallel=True),
        attention="attn",
        up=("fc_in",),
        activation="act",
        down="fc_out",
        is_gated=False,
        blocks="h",
        norm="ln_f",
    ),
    "gpt_neox": _MEGATRON._replace(
        prefix="GPTNeoX",
        block="Layer",
        wiring=lambda block: Wiring(is_parallel=block.use_parallel_residual),
        attention="attention",
        returns_pair=False,
        blocks="layers",
        norm="final_layer_norm",
    ),
    "falcon": _MEGATRON._replace(prefix="Falcon", wiring=_falcon_wiring, alibi=_falcon_alibi),
    "bloom": _MEGATRON._replace(
        prefix="Bloom",
        block="Block",
        wiring=lambda b: Wiring(residual_is_normed=b.apply_residual_connection_post_layernorm),
        activation="gelu_impl",
        embedding_norm="word_embeddings_layernorm",
        alibi=_bloom_alibi,
    ),
    "mpt": Decoder(
        "Mpt",
        "Block",
        wiring=lambda _: Wiring("norm_1", "norm_2"),
        attention="attn",
        mlp="ffn",
        returns_pair=True,
        up=("up_proj",),
        activation="act",
        is_gated=False,
        blocks="blocks",
        norm="norm_f",
        alibi=_mpt_alibi,
    ),
}


def home_of(folder: str) -> str:
    """The name of the module that has a family's code."""
    return f"transformers.models.{folder}.modeling_{folder}"


def folder_of(kind: type) -> str | None:
    """The family whose code has that class, if it is one of ours."""
    folder = kind.__module__.rpartition(".modeling_")[2]
    return folder if folder in DECODERS and kind.__module__ == home_of(folder) else None
