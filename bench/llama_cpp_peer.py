"""llama.cpp on a Llama or a Qwen3-MoE of any shape. Its weights are random: only its speed counts.

It needs `gguf`, and `llama-cpp-python` built for this CPU:
    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf

On a CPU with AMX, a build by GCC 12.2 crashes: that compiler drops llama.cpp's setup of the tiles.
"""

import copy
import ctypes
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def _add_random(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], format: str) -> None:
    kind, (*rows, columns) = gguf.GGMLQuantizationType[format], shape
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(
        256, size=(*rows, columns // weights, size), dtype="B"
    )
    blocks.view(np.float16)[..., -1 if format == "Q6_K" else 0] = 2e-4  # each block's scale
    writer.add_tensor(f"{name}.weight", blocks.reshape(*rows, -1), raw_dtype=kind)


def _write(path: Path, config: Any, format: str, context: int) -> None:
    hidden, inner, D = config.hidden_size, config.intermediate_size, config.head_dim
    experts = config.num_experts if config.model_type == "qwen3_moe" else 0
    writer = gguf.GGUFWriter(path, "qwen3moe" if experts else "llama")
    writer.add_tokenizer_model("no_vocab")
    settings = {
        "context_length": context, "embedding_length": hidden, "feed_forward_length": inner,
        "block_count": config.num_hidden_layers, "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads, "key_length": D, "value_length": D,
        "layer_norm_rms_eps": config.rms_norm_eps, "vocab_size": config.vocab_size,
    }  # fmt: skip
    if experts:
        inner = settings["expert_feed_forward_length"] = config.moe_intermediate_size
        settings |= {"expert_count": experts, "expert_used_count": config.num_experts_per_tok}
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    # The head is tied to it, in the format that llama.cpp's own quantizer picks.
    _add_random(
        writer, "token_embd", (config.vocab_size, hidden), "Q8_0" if hidden % 256 else "Q6_K"
    )
    writer.add_tensor("output_norm.weight", ones := np.ones(hidden, np.float32))
    q, kv = D * config.num_attention_heads, D * config.num_key_value_heads
    shapes = {
        "attn_q": (q, hidden), "attn_k": (kv, hidden), "attn_v": (kv, hidden),
        "attn_output": (hidden, q), "ffn_gate": (inner, hidden), "ffn_up": (inner, hidden),
        "ffn_down": (hidden, inner),
    }  # fmt: skip
    for block in range(config.num_hidden_layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{block}.{name}.weight", ones)
        for name, shape in shapes.items():
            if experts and name.startswith("ffn"):
                name, shape = f"{name}_exps", (experts, *shape)
            _add_random(writer, f"blk.{block}.{name}", shape, format)
        if experts:
            router = np.random.default_rng(block).standard_normal((experts, hidden), np.float32)
            writer.add_tensor(f"blk.{block}.ffn_gate_inp.weight", router / np.float32(hidden**0.5))
            for name in ("attn_q_norm", "attn_k_norm"):
                writer.add_tensor(f"blk.{block}.{name}.weight", np.ones(D, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """A model of that shape, in a file in `folder`."""

    def __init__(self, config: Any, format: str, context: int, threads: int, folder: Path) -> None:
        _write(path := folder / f"{format}.gguf", config, format, context)
        self.config, self.threads, self.bytes = config, threads, path.stat().st_size
        llama_cpp.llama_log_set(_QUIET, None)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        self.handle = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        if not self.handle:
            raise OSError(f"llama.cpp cannot load a model of this shape in {format}")

    def context(self, tokens: int, rows: int = 1) -> "Context":
        return Context(self, tokens, rows)

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)


class Context:
    """Sequences of one length, with a cache for `tokens` of each."""

    def __init__(self, model: LlamaCpp, tokens: int, rows: int = 1) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch = tokens * rows, rows, tokens * rows
        options.n_threads = options.n_threads_batch = model.threads
        self._model, self._rows, self.length = model, rows, 0
        self._handle = llama_cpp.llama_init_from_model(model.handle, options)
        self._batch = llama_cpp.llama_batch_init(tokens * rows, 0, 1)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def crop(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._handle), -1, length, -1)
        self.length = length

    def step(self, tokens: int, all_logits: bool = False) -> None:
        """Runs so many tokens of each row.

        For tokens whose logits are not wanted, llama.cpp skips the last block's MLP.
        """
        batch = self._batch
        batch.n_tokens = tokens * self._rows
        for i in range(batch.n_tokens):
            row, place = divmod(i, tokens)
            # Tokens differ, or all would go to the same experts.
            batch.token[i] = (self.length + i) % self._model.config.vocab_size
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
            batch.pos[i], batch.logits[i] = self.length + place, all_logits or place == tokens - 1
        if llama_cpp.llama_decode(self._handle, batch):
            raise OSError("llama.cpp could not decode")
        shape = self._rows, self._model.config.vocab_size
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._handle), shape)
        if not np.isfinite(logits[0, logits.argmax(1)[0]]):
            raise ArithmeticError("llama.cpp's logits are not finite")
        self.length += tokens

    def generate(self, prompt_tokens: int, new_tokens: int) -> None:
        self.crop(0)
        for tokens in [prompt_tokens] + [1] * (new_tokens - 1):
            self.step(tokens)

    def restore(self, tokens: int, state: bytes) -> None:
        """Takes what `random_cache` gave."""
        source = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        if not llama_cpp.llama_state_seq_set_data(self._handle, source, len(state), 0):
            raise OSError("llama.cpp could not restore a cache")
        self.length = tokens

    def state(self) -> bytes:
        size = llama_cpp.llama_state_seq_get_size(self._handle, 0)
        llama_cpp.llama_state_seq_get_data(self._handle, out := (ctypes.c_uint8 * size)(), size, 0)
        return bytes(out)


def random_cache(config: Any, tokens: int, threads: int, folder: Path) -> bytes:
    """One sequence's keys and values. A thin model with the same cache makes them far sooner."""
    thin = copy.deepcopy(config)
    thin.hidden_size = thin.intermediate_size = thin.vocab_size = 32
    thin.num_attention_heads = thin.num_key_value_heads
    context = (model := LlamaCpp(thin, "Q8_0", tokens, threads, folder)).context(tokens)
    context.step(tokens)
    state = context.state()
    context.close()
    model.close()
    return state
