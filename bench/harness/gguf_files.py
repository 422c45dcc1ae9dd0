"""Writes GGUF files for llama.cpp: a trained Llama, or random weights for a transformers config.

In a random file the blocks' matrices all have the one format, which is the fastest that a user
could choose. Other tensors have the types that llama.cpp's own quantizer picks. The names are those
of the llama.cpp in llama-cpp-python 0.3.38: older ones lack Qwen3.5's joined projections.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from nf4fuse.hf.weights.synthetic import shares_keys

# The RMS of a block's random values, at a scale of 1.
_SPREADS = {"Q4_0": 4.6, "IQ4_NL": 68.0, "MXFP4": 5.9, "Q8_0": 74.0, "Q6_K": 1370.0}
# The blocks add little to the embedding, so tokens stay unlike, and spread over the experts.
_GAIN = 0.3


def table_format(columns: int) -> str:
    """What llama.cpp's quantizer picks for an output head."""
    return "Q8_0" if columns % 256 else "Q6_K"


class _File:
    """Shapes are torch's, [out, in]. Keys and tensors have llama.cpp's names."""

    def __init__(self, path: Path, config: Any, format: str) -> None:
        self.writer = gguf.GGUFWriter(path, ARCHITECTURES[config.model_type][0])
        self.set(
            tokenizer_model="no_vocab",
            vocab_size=config.vocab_size,
            context_length=config.max_position_embeddings,
            embedding_length=config.hidden_size,
            block_count=config.num_hidden_layers,
            head_count=config.num_attention_heads,
            layer_norm_rms_eps=config.rms_norm_eps,
        )
        self._experts_format = format
        self._format = "Q4_0" if format == "MXFP4" else format  # which is only for experts
        self._random = np.random.default_rng(0)

    def finish(self) -> None:
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()
        self.writer.close()

    def set(self, **settings: Any) -> None:
        for name, value in settings.items():
            getattr(self.writer, f"add_{name}")(value)

    def matrix(self, name: str, *shape: int) -> None:
        format = self._experts_format if len(shape) == 3 else self._format
        self._quantized(name, shape, format, _GAIN / shape[-1] ** 0.5)

    def table(self, name: str, rows: int, columns: int) -> None:
        """A head, or an embedding of a model whose head is tied."""
        self._quantized(name, (rows, columns), table_format(columns), 1.0)

    def floats(self, name: str, *shape: int, dtype: type = np.float32) -> None:
        values = self._random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        self.writer.add_tensor(f"{name}.weight", values.astype(dtype))

    def constant(self, key: str, value: float, *shape: int) -> None:
        self.writer.add_tensor(key, np.full(shape, value, np.float32))

    def norms(self, prefix: str, names: str, size: int) -> None:
        for name in names.split():
            self.constant(f"{prefix}{name}.weight", 1, size)

    def mlp(self, prefix: str, hidden: int, inner: int) -> None:
        self.matrix(f"{prefix}ffn_gate", inner, hidden)
        self.matrix(f"{prefix}ffn_up", inner, hidden)
        self.matrix(f"{prefix}ffn_down", hidden, inner)

    def experts(self, prefix: str, count: int, hidden: int, inner: int) -> None:
        self.floats(f"{prefix}ffn_gate_inp", count, hidden)
        self.matrix(f"{prefix}ffn_gate_exps", count, inner, hidden)
        self.matrix(f"{prefix}ffn_up_exps", count, inner, hidden)
        self.matrix(f"{prefix}ffn_down_exps", count, hidden, inner)

    def _quantized(self, name: str, shape: tuple[int, ...], format: str, spread: float) -> None:
        kind = gguf.GGMLQuantizationType[format]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        *rows, columns = shape
        blocks = self._random.integers(256, size=(*rows, columns // weights, size), dtype="B")
        scale = spread / _SPREADS[format]
        if format == "MXFP4":
            blocks[..., 0] = 128 + round(math.log2(scale))
        else:
            blocks.view(np.float16)[..., -1 if format == "Q6_K" else 0] = scale
        self.writer.add_tensor(f"{name}.weight", blocks.reshape(*rows, -1), raw_dtype=kind)


def _set_heads(file: _File, config: Any) -> tuple[int, int]:
    """Gives the widths of the queries and of the keys."""
    D = config.head_dim
    file.set(head_count_kv=config.num_key_value_heads, key_length=D, value_length=D)
    return D * config.num_attention_heads, D * config.num_key_value_heads


def _llama(file: _File, config: Any) -> None:
    """Also Qwen3-MoE."""
    hidden = config.hidden_size
    q, kv = _set_heads(file, config)
    file.set(feed_forward_length=config.intermediate_size)
    if is_mixture := config.model_type == "qwen3_moe":
        file.set(expert_count=config.num_experts, expert_used_count=config.num_experts_per_tok)
        file.set(expert_feed_forward_length=config.moe_intermediate_size)
    for index in range(config.num_hidden_layers):
        block = f"blk.{index}."
        file.norms(block, "attn_norm ffn_norm", hidden)
        for name, rows in (("attn_q", q), ("attn_k", kv), ("attn_v", kv)):
            file.matrix(block + name, rows, hidden)
        file.matrix(f"{block}attn_output", hidden, q)
        if is_mixture:
            file.norms(block, "attn_q_norm attn_k_norm", config.head_dim)
            file.experts(block, config.num_experts, hidden, config.moe_intermediate_size)
        else:
            file.mlp(block, hidden, config.intermediate_size)


def _qwen3_5(file: _File, config: Any) -> None:
    hidden = config.hidden_size
    q, kv = _set_heads(file, config)
    heads = config.linear_num_value_heads
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = heads * config.linear_value_head_dim
    rope = config.rope_parameters
    file.set(
        feed_forward_length=config.intermediate_size,
        full_attention_interval=config.layer_types.index("full_attention") + 1,
        rope_freq_base=rope["rope_theta"],
        rope_dimension_count=int(config.head_dim * rope["partial_rotary_factor"]),
        rope_dimension_sections=[*rope["mrope_section"], 0],
        ssm_conv_kernel=config.linear_conv_kernel_dim,
        ssm_inner_size=values,
        ssm_state_size=config.linear_key_head_dim,
        ssm_time_step_rank=heads,
        ssm_group_count=config.linear_num_key_heads,
    )
    for index, kind in enumerate(config.layer_types):
        block = f"blk.{index}."
        file.norms(block, "attn_norm post_attention_norm", hidden)
        if kind == "full_attention":
            file.matrix(f"{block}attn_qkv", 2 * q + 2 * kv, hidden)  # with the gates
            file.norms(block, "attn_q_norm attn_k_norm", config.head_dim)
            file.matrix(f"{block}attn_output", hidden, q)
        else:
            file.matrix(f"{block}attn_qkv_gate", 2 * keys + 2 * values, hidden)
            file.matrix(f"{block}ssm_beta_alpha", 2 * heads, hidden)
            file.floats(f"{block}ssm_conv1d", 2 * keys + values, config.linear_conv_kernel_dim)
            file.constant(f"{block}ssm_dt.bias", -4, heads)
            file.constant(f"{block}ssm_a", -4, heads)  # -exp(A_log)
            file.norms(block, "ssm_norm", config.linear_value_head_dim)
            file.matrix(f"{block}ssm_out", hidden, values)
        file.mlp(block, hidden, config.intermediate_size)


def _gemma4(file: _File, config: Any) -> None:
    if config.enable_moe_block or config.attention_k_eq_v:
        raise ValueError("of Gemma 4, only the shapes of E2B and E4B can be written")
    hidden = config.hidden_size
    extra = config.hidden_size_per_layer_input
    layers = list(config.per_layer_config)
    full = config.per_layer_config["full_attention"].head_dim
    sliding = config.per_layer_config["sliding_attention"].head_dim
    shares = [shares_keys(config, index) for index in range(len(layers))]
    widths = [config.intermediate_size * (1 + (config.use_double_wide_mlp and s)) for s in shares]
    file.set(
        feed_forward_length=widths,
        head_count_kv=[layer.num_key_value_heads for layer in layers],
        key_length=full,
        value_length=full,
        key_length_swa=sliding,
        value_length_swa=sliding,
        rope_dimension_count=full,
        rope_dimension_count_swa=sliding,
        rope_freq_base=config.rope_parameters["full_attention"]["rope_theta"],
        rope_freq_base_swa=config.rope_parameters["sliding_attention"]["rope_theta"],
        sliding_window=config.sliding_window,
        sliding_window_pattern=[kind == "sliding_attention" for kind in config.layer_types],
        shared_kv_layers=config.num_kv_shared_layers,
        embedding_length_per_layer_input=extra,
        final_logit_softcapping=config.final_logit_softcapping,
    )
    file.table("per_layer_token_embd", config.vocab_size, extra * len(layers))
    file.floats("per_layer_model_proj", extra * len(layers), hidden, dtype=np.float16)
    file.norms("", "per_layer_proj_norm", extra)
    divisors = np.ones(full // 2, np.float32)
    divisors[full // 8 :] = 1e30  # three quarters of the pairs do not turn
    file.writer.add_tensor("rope_freqs.weight", divisors)
    for index, layer in enumerate(layers):
        block = f"blk.{index}."
        D = layer.head_dim
        q = D * layer.num_attention_heads
        file.norms(block, "attn_norm post_attention_norm ffn_norm post_ffw_norm post_norm", hidden)
        file.constant(f"{block}attn_q_norm.weight", D**-0.5, D)  # nothing else scales the scores
        if shares[index]:
            file.matrix(f"{block}attn_q", q, hidden)
        else:
            file.matrix(f"{block}attn_qkv", q + 2 * D * layer.num_key_value_heads, hidden)
            file.norms(block, "attn_k_norm", D)
        file.matrix(f"{block}attn_output", hidden, q)
        file.mlp(block, hidden, widths[index])
        file.matrix(f"{block}inp_gate", extra, hidden)
        file.matrix(f"{block}proj", hidden, extra)
        file.constant(f"{block}layer_output_scale.weight", 1, 1)


def _gpt_oss(file: _File, config: Any) -> None:
    hidden = config.hidden_size
    inner = config.intermediate_size
    experts = config.num_local_experts
    q, kv = _set_heads(file, config)
    rope = config.rope_parameters
    file.set(
        feed_forward_length=inner,
        expert_feed_forward_length=inner,
        expert_count=experts,
        expert_used_count=config.num_experts_per_tok,
        sliding_window=config.sliding_window,
        rope_freq_base=rope["rope_theta"],
        rope_scaling_type=gguf.RopeScalingType.YARN,
        rope_scaling_factor=rope["factor"],
        rope_scaling_orig_ctx_len=rope["original_max_position_embeddings"],
    )
    file.table("output", config.vocab_size, hidden)
    biases = {
        "attn_qkv": (q + 2 * kv,),
        "attn_output": (hidden,),
        "ffn_gate_inp": (experts,),
        "ffn_gate_exps": (experts, inner),
        "ffn_up_exps": (experts, inner),
        "ffn_down_exps": (experts, hidden),
    }
    for index in range(config.num_hidden_layers):
        block = f"blk.{index}."
        file.norms(block, "attn_norm post_attention_norm", hidden)
        file.matrix(f"{block}attn_qkv", q + 2 * kv, hidden)
        file.matrix(f"{block}attn_output", hidden, q)
        file.constant(f"{block}attn_sinks.weight", 1, config.num_attention_heads)
        file.experts(block, experts, hidden, inner)
        for name, shape in biases.items():
            file.constant(f"{block}{name}.bias", 0.01, *shape)


# By transformers' model type: llama.cpp's name, and what writes the rest of the file.
ARCHITECTURES: dict[str, tuple[str, Callable[[_File, Any], None]]] = {
    "llama": ("llama", _llama),
    "qwen3_moe": ("qwen3moe", _llama),
    "qwen3_5_text": ("qwen35", _qwen3_5),
    "gemma4_text": ("gemma4", _gemma4),
    "gpt_oss": ("gpt-oss", _gpt_oss),
}


def write_random(path: Path, config: Any, format: str) -> None:
    file = _File(path, config, format)
    file.table("token_embd", config.vocab_size, config.hidden_size)
    file.norms("", "output_norm", config.hidden_size)
    ARCHITECTURES[config.model_type][1](file, config)
    file.finish()


def write_llama(path: Path, config: Any, checkpoint: str) -> None:
    """In float16, for llama.cpp's quantizer."""
    from transformers import AutoModelForCausalLM

    file = _File(path, config, "F16")
    _set_heads(file, config)
    file.set(feed_forward_length=config.intermediate_size)
    file.set(rope_freq_base=config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    for name, weight in model.named_parameters():  # which leaves out a tied head
        values = weight.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours
            halves = values.unflatten(0, (-1, 2, config.head_dim // 2))
            values = halves.transpose(1, 2).flatten(0, 2)
        values = values.half() if values.ndim == 2 else values.float()
        file.writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.numpy())
    file.finish()
