"""llama.cpp as a peer. It needs `gguf`, and `llama-cpp-python` built for this CPU:

    CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python gguf

On a CPU with AMX, a build by GCC 12.2 crashes: that compiler drops llama.cpp's setup of the tiles.
"""

import contextlib
import copy
import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
from torch import Tensor

from . import gguf_files
from .prompts import Prompts

_QUIET = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(_QUIET, None)
llama_cpp.llama_backend_init()


def write_files(folder: Path, config: Any, checkpoint: str | None = None) -> dict[str, Path]:
    """A file in each of llama.cpp's fast 4-bit formats, by its contender's name.

    A Llama `checkpoint` goes through llama.cpp's own quantizer. Without one the weights are random.
    """
    formats = ["Q4_0", "IQ4_NL"] + ["MXFP4"] * (config.model_type == "gpt_oss")
    paths = {format: folder / f"{format}.gguf" for format in formats}
    if checkpoint:
        gguf_files.write_llama(floats := folder / "F16.gguf", config, checkpoint)
    for format, path in paths.items():
        if checkpoint:
            _quantize(floats, path, format, gguf_files.table_format(config.hidden_size))
        else:
            gguf_files.write_random(path, config, format)
    return {f"llama.cpp {format}": path for format, path in paths.items()}


def _quantize(source: Path, target: Path, format: str, table_format: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
    options.pure = True  # or some matrices would get wider formats, which are slower
    options.token_embedding_type = getattr(llama_cpp, f"GGML_TYPE_{table_format}")
    options.output_tensor_type = options.token_embedding_type
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise OSError(f"llama.cpp cannot quantize this model to {format}")


class Model:
    def __init__(self, path: Path, maps_file: bool = True) -> None:
        options = llama_cpp.llama_model_default_params()
        if not maps_file:
            options.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self.handle = llama_cpp.llama_model_load_from_file(bytes(path), options)
        if not self.handle:
            raise OSError(f"llama.cpp cannot load {path}")
        vocabulary = llama_cpp.llama_model_get_vocab(self.handle)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(vocabulary)

    def close(self) -> None:
        llama_cpp.llama_model_free(self.handle)


class Context:
    """A batch of sequences of one length, with a cache for `tokens` of each."""

    def __init__(self, model: Model, tokens: int, batch_size: int = 1) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = tokens * batch_size
        options.n_seq_max = batch_size
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.swa_full = False  # as in llama.cpp's own programs
        self._model = model
        self._length = 0
        self._handle = llama_cpp.llama_init_from_model(model.handle, options)
        self._batch = llama_cpp.llama_batch_init(tokens * batch_size, 0, 1)

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._handle), False)
        self._length = 0

    def step(self, ids: Prompts, all_logits: bool = False) -> list[int]:
        """Runs further tokens of each sequence, and gives the likeliest token after each.

        For tokens whose logits are not wanted, llama.cpp skips the last block's MLP, and
        Gemma 4's blocks that share keys.
        """
        batch = self._batch
        length = len(ids[0])
        batch.n_tokens = length * len(ids)
        for i in range(batch.n_tokens):
            sequence, place = divmod(i, length)
            batch.token[i] = ids[sequence][place]
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = sequence
            batch.pos[i] = self._length + place
            batch.logits[i] = all_logits or place == length - 1
        if llama_cpp.llama_decode(self._handle, batch):
            raise OSError("llama.cpp could not decode")
        self._length += length
        shape = len(ids), length if all_logits else 1, self._model.vocabulary
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._handle), shape)[:, -1]
        tokens = logits.argmax(1).tolist()
        if not np.isfinite(logits[0, tokens[0]]):
            raise ArithmeticError("llama.cpp's logits are not finite")
        return tokens

    def generate(self, prompts: Prompts, new_tokens: int) -> Tensor:
        self.clear()
        steps = [self.step(prompts)]
        for _ in range(new_tokens - 1):
            steps.append(self.step([[token] for token in steps[-1]]))
        return torch.tensor(steps).T

    def restore(self, tokens: int, state: bytes) -> None:
        """Takes what `random_cache` gave."""
        source = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        if not llama_cpp.llama_state_seq_set_data(self._handle, source, len(state), 0):
            raise OSError("llama.cpp could not restore a cache")
        self._length = tokens

    def state(self) -> bytes:
        size = llama_cpp.llama_state_seq_get_size(self._handle, 0)
        out = (ctypes.c_uint8 * size)()
        llama_cpp.llama_state_seq_get_data(self._handle, out, size, 0)
        return bytes(out)


@contextlib.contextmanager
def opened(path: Path, tokens: int, batch_size: int = 1) -> Iterator[Context]:
    with (
        contextlib.closing(Model(path)) as model,
        contextlib.closing(Context(model, tokens, batch_size)) as context,
    ):
        yield context


def random_cache(folder: Path, config: Any, tokens: int) -> bytes:
    """One sequence's keys and values. A thin model with the same cache makes them far sooner."""
    thin = copy.deepcopy(config)
    thin.hidden_size = thin.intermediate_size = thin.vocab_size = 32
    thin.num_attention_heads = thin.num_key_value_heads
    gguf_files.write_random(path := folder / "thin.gguf", thin, "Q8_0")
    with opened(path, tokens) as context:
        context.step([[place % 32 for place in range(tokens)]])
        return context.state()
