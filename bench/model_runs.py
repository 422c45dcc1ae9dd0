"""The contenders of model.py: each can read a prompt, and step on from it through a cache."""

import importlib.util
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import nf4fuse
from nf4fuse.hf.weights.synthetic import random_decoder, with_blocks

KINDS = ("nf4fuse", "bitsandbytes", "dense")
DTYPES = (torch.bfloat16, torch.float32)
_STEPS = 64  # after which a cache is cut back to its prompt


def checkpoint(name: str, kind: str, dtype: torch.dtype, device: torch.device) -> Any:
    import transformers

    options: dict[str, Any] = {"dtype": dtype, "device_map": str(device)}
    if kind != "dense":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    if kind == "nf4fuse":
        nf4fuse.patch(model)
    return model


def blocks(config: Any, count: int, kind: str, dtype: torch.dtype, device: torch.device) -> Any:
    model = random_decoder(config, count, dtype, device)
    if kind == "nf4fuse":
        nf4fuse.patch(model)
    for name, layer in list(model.named_modules()):
        if kind == "dense" and isinstance(layer, nn.Linear):
            dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            dense.weight = nn.Parameter(
                nf4fuse.NF4Weight.from_bitsandbytes(layer).dequantize(dtype)
            )
            dense.bias = layer.bias
            model.set_submodule(name, dense)
    return model


class Torch:
    """Runs a torch model. `prompt` is ids for a whole model, and embeddings for blocks."""

    def __init__(self, model: Any, prompt: Tensor) -> None:
        warnings.filterwarnings("ignore", "`past_key_values`")  # the one name all versions know
        self._model, self._is_whole = model, not prompt.is_floating_point()
        self._prompt = prompt if self._is_whole else prompt.to(model.dtype)
        scales = [p.quant_state.absmax for p in model.parameters() if hasattr(p, "quant_state")]
        self.bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *scales))

    def outputs(self, tokens: int) -> Tensor:
        key = "input_ids" if self._is_whole else "inputs_embeds"
        return self._model(**{key: self._prompt[:, :tokens]})[0]

    def prefill(self) -> Any:
        return self._call(self._prompt, None)

    def decoder(self) -> Callable[[], Any]:
        cache, token = self.prefill().past_key_values, self._prompt[:, :1]
        end = cache.get_seq_length() + _STEPS

        def step() -> Any:
            if cache.get_seq_length() == end:
                cache.crop(-_STEPS)
            return self._call(token, cache)

        return step

    def _call(self, tokens: Tensor, cache: Any) -> Any:
        if self._is_whole:
            return self._model(tokens, past_key_values=cache, logits_to_keep=1)
        return self._model(inputs_embeds=tokens, past_key_values=cache, use_cache=True)


class Llama:
    """llama.cpp on that shape: all of it, or `count` blocks and next to no vocabulary."""

    def __init__(
        self, config: Any, count: int | None, format: str, tokens: int, folder: Path
    ) -> None:
        from llama_cpp_peer import LlamaCpp

        if count:
            config = with_blocks(config, range(count))
            config.vocab_size = 32
        model = LlamaCpp(config, format, tokens + _STEPS, torch.get_num_threads(), folder)
        self._peer = model.context(tokens + _STEPS)
        self._tokens, self._all_logits, self.bytes = tokens, bool(count), model.bytes

    def prefill(self) -> None:
        self._peer.crop(0)
        self._peer.step(self._tokens, self._all_logits)

    def decoder(self) -> Callable[[], Any]:
        self.prefill()

        def step() -> None:
            if self._peer.length == self._tokens + _STEPS:
                self._peer.crop(self._tokens)
            self._peer.step(1)

        return step


def llama_formats(config: Any, device: torch.device) -> tuple[str, ...]:
    """Says why, if there are none."""
    missing = [name for name in ("llama_cpp", "gguf") if not importlib.util.find_spec(name)]
    if missing:
        reason = f"{' and '.join(missing)} not found; bench/llama_cpp_peer.py has the command"
    else:
        from gguf_files import ARCHITECTURES

        if device.type == "cpu" and config.model_type in ARCHITECTURES:
            return "Q4_0", "IQ4_NL", *["MXFP4"] * (config.model_type == "gpt_oss")
        reason = f"it is compared on a CPU only, and on these types: {', '.join(ARCHITECTURES)}"
    print(f"\nllama.cpp is skipped: {reason}")
    return ()
