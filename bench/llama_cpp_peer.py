"""llama.cpp on a Llama of any shape. Its weights are random, since only its speed is wanted.

It needs `gguf`, and `llama-cpp-python` built for this CPU:
    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf
"""

from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


def _add_random(writer: gguf.GGUFWriter, name: str, rows: int, columns: int, format: str) -> None:
    kind = gguf.GGMLQuantizationType[format]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(
        256, size=(rows, columns // weights, size), dtype="B"
    )
    blocks.view(np.float16)[..., -1 if format == "Q6_K" else 0] = 2e-4  # each block's scale
    writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)


def _write(path: Path, config: Any, format: str, context: int) -> None:
    hidden, inner, D = config.hidden_size, config.intermediate_size, config.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    settings = {
        "context_length": context, "embedding_length": hidden, "feed_forward_length": inner,
        "block_count": config.num_hidden_layers, "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads, "key_length": D, "value_length": D,
        "layer_norm_rms_eps": config.rms_norm_eps, "vocab_size": config.vocab_size,
    }  # fmt: skip
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    # The head is tied to it, in the format that llama.cpp's own quantizer picks.
    _add_random(writer, "token_embd", config.vocab_size, hidden, "Q8_0" if hidden % 256 else "Q6_K")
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
            _add_random(writer, f"blk.{block}.{name}", *shape, format)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """One sequence with a cache."""

    def __init__(self, config: Any, format: str, context: int, threads: int, folder: Path) -> None:
        _write(path := folder / f"{format}.gguf", config, format, context)
        self.bytes, self.length = path.stat().st_size, 0
        llama_cpp.llama_log_set(_QUIET, None)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        if not (model := llama_cpp.llama_model_load_from_file(bytes(path), defaults)):
            raise OSError(f"llama.cpp cannot load a model of this shape in {format}")
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = context, threads, threads
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._batch = llama_cpp.llama_batch_init(context, 0, 1)
        for i in range(context):
            self._batch.token[i], self._batch.n_seq_id[i], self._batch.seq_id[i][0] = i % 32, 1, 0

    def crop(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, length, -1)
        self.length = length

    def step(self, tokens: int, all_logits: bool = False) -> None:
        """For tokens whose logits are not wanted, llama.cpp skips the last block's MLP."""
        batch = self._batch
        batch.n_tokens = tokens
        for i in range(tokens):
            batch.pos[i], batch.logits[i] = self.length + i, all_logits or i == tokens - 1
        if llama_cpp.llama_decode(self._context, batch):
            raise OSError("llama.cpp could not decode")
        if not np.isfinite(llama_cpp.llama_get_logits_ith(self._context, -1)[0]):
            raise ArithmeticError("llama.cpp's logits are not finite")
        self.length += tokens
