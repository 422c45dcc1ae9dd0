"""llama.cpp on a model of any shape. Its weights are random: only its speed counts.

It needs `gguf`, and `llama-cpp-python` built for this CPU:
    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf

On a CPU with AMX, a build by GCC 12.2 crashes: that compiler drops llama.cpp's setup of the tiles.
"""

import copy
import ctypes
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

import gguf_files

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)


class LlamaCpp:
    """A model of that shape, in a file in `folder`."""

    def __init__(self, config: Any, format: str, context: int, threads: int, folder: Path) -> None:
        path = folder / f"{format}.gguf"
        gguf_files.write(path, config, format, context)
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
        options.swa_full = False  # as in llama.cpp's own programs
        self._model, self._rows, self.length = model, rows, 0
        self._handle = llama_cpp.llama_init_from_model(model.handle, options)
        self._batch = llama_cpp.llama_batch_init(tokens * rows, 0, 1)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def crop(self, length: int) -> None:
        memory = llama_cpp.llama_get_memory(self._handle)
        for row in range(self._rows):
            if not llama_cpp.llama_memory_seq_rm(memory, row, length, -1):
                raise OSError("llama.cpp cannot take a recurrent state back, except to its start")
        self.length = length

    def step(self, tokens: int, all_logits: bool = False) -> None:
        """Runs so many tokens of each row.

        For tokens whose logits are not wanted, llama.cpp skips the last block's MLP, and
        Gemma 4's blocks that share keys.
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
