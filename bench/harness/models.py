"""One NF4 model, trained or random, as each contender takes it."""

import argparse
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import nf4fuse
from nf4fuse.checks import require_extra
from nf4fuse.hf.experts import stack_names
from nf4fuse.hf.weights.synthetic import decode_experts, random_causal_lm, sharing_weights

from .command import SMALL_MODEL, count

DTYPES = ["bfloat16", "float16", "float32"]


class Source(NamedTuple):
    """Where a model comes from. Another process can build the same one from it."""

    name: str  # a hub name or a folder
    is_random: bool  # then only its config is read
    blocks: int | None = None  # of a random model; None is all
    vocabulary: int | None = None  # likewise

    @property
    def title(self) -> str:
        title = title_of(self.name)
        if self.blocks:
            title += f", {self.blocks} block{'s' * (self.blocks > 1)}"
        return title + ", random weights" * self.is_random

    def config(self) -> Any:
        require_extra("hf", "transformers", "accelerate", "bitsandbytes")
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(self.name).get_text_config(decoder=True)
        if self.vocabulary:
            config.vocab_size = self.vocabulary
            config.bos_token_id = None
        return config

    def stock(self, dtype: str, device: torch.device) -> Any:
        """Not patched, and with no end token, so that every contender does the same work."""
        config = self.config()
        quieten()
        if self.is_random:
            blocks = min(self.blocks or config.num_hidden_layers, config.num_hidden_layers)
            return random_causal_lm(config, blocks, getattr(torch, dtype), device)
        model = nf4fuse.load(self.name, dtype=getattr(torch, dtype), device_map={"": device})
        nf4fuse.unpatch(model)
        model.generation_config.eos_token_id = None
        return model


def title_of(name: str) -> str:
    return Path(name).name.removesuffix("-Instruct")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", default=SMALL_MODEL)
    add("--random", action="store_true", help="read only its config, as from bench/configs")
    add("--blocks", type=count, help="with --random; default: all")
    add("--dtypes", nargs="+", choices=DTYPES, default=["bfloat16"], help="default: bfloat16")


def source_of(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Source:
    if args.blocks and not args.random:
        parser.error("--blocks needs --random")
    return Source(args.model, args.random, args.blocks)


def quieten() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)


def patched(stock: Any) -> Any:
    model = sharing_weights(stock)
    nf4fuse.patch(model, strict=True)
    return model


def bitsandbytes(stock: Any) -> Any:
    """All that bitsandbytes can run: NF4 linear layers, and any experts in floats."""
    return decode_experts(sharing_weights(stock))


def dense(stock: Any) -> Any:
    """The same values with no NF4 at all."""
    model = bitsandbytes(stock)
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "compute_dtype"):
            weight = nf4fuse.NF4Weight.from_bitsandbytes(layer).dequantize(layer.compute_dtype)
            linear = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            linear.weight = nn.Parameter(weight, requires_grad=False)
            linear.bias = layer.bias
            model.set_submodule(name, linear)
    return model


def bytes_read(model: Any) -> int:
    """What a forward pass reads: all weights and scales, less the embeddings, with the head.

    For a mixture that depends on the routing, so it gives 0, which shows as no figure.
    """
    if any(map(stack_names, model.modules())):
        return 0
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    tables.discard(id(model.get_output_embeddings().weight))
    weights = [each for each in model.parameters() if id(each) not in tables]
    scales = [each.quant_state.absmax for each in weights if hasattr(each, "quant_state")]
    return sum(tensor.nbytes for tensor in (*weights, *scales))
