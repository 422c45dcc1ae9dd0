"""Loads what a command's flags name."""

import argparse
import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .. import backends, bnb
from ..checks import positive_int, require_extra
from ..engine.api import generate
from ..engine.draft_model import checked_draft_model
from ..engine.model import Model
from ..engine.params import checked_count
from ..engine.runner import Runner
from ..errors import FallbackWarning, ModelTooLargeError, is_out_of_memory
from ..hf.gate import has_kernels
from ..hf.loading.api import load
from ..hf.loading.sources import Source, locate
from ..hf.tokenizer import is_made_up, read_tokenizer
from ..packing.packer import checked_size
from .devices import default_device

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def check_sizes(args: argparse.Namespace, *others: str) -> None:
    check_flags(args, "micro_batch_size", "token_budget", "max_length", *others)
    if args.max_cache_bytes is not None:
        positive_int("--max-cache-bytes", args.max_cache_bytes)
    if args.draft_tokens is not None:
        checked_count("--draft-tokens", args.draft_tokens)


def check_flags(args: argparse.Namespace, *sizes: str) -> None:
    for flag in sizes:
        if getattr(args, flag) is not None:
            checked_size(f"--{flag.replace('_', '-')}", getattr(args, flag))


def sources(args: argparse.Namespace) -> tuple[Source, Source | None]:
    """The base model, and any adapter."""
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    with naming(args.model):
        base, adapter = locate(args.model, getattr(args, "adapter", None))
        if Path(base.name).is_dir() and not Path(base.name, "config.json").exists():
            raise FileNotFoundError(f"{base.name} holds no config.json")
    return base, adapter


def load_model(args: argparse.Namespace, must_be_finite: bool = False, **options: Any) -> Any:
    """Loads the model and runs it once, since some faults of a config show only in a step."""
    options |= {"adapter": args.adapter, "dtype": args.dtype, "quantize": not args.no_quantize}
    options["tensor_parallel"] = getattr(args, "tensor_parallel", None)
    if args.no_quantize and args.quantize_experts:
        raise ValueError("--quantize-experts and --no-quantize exclude each other")
    options["device_map"] = {"": args.device or default_device()}
    with naming(args.model):
        model = load(args.model, quantize_experts=args.quantize_experts, **options)
        try:
            generate(model, None, [[Model(model).vocabulary // 2]], max_new_tokens=1)
        except Exception as error:
            # If the command's own steps meet these too, they name the prompt and the flag.
            is_overflow = isinstance(error, FloatingPointError) and not must_be_finite
            if not (is_overflow or is_out_of_memory(error)):
                raise
    return model


def load_draft_model(args: argparse.Namespace, tokenizer: Any) -> Model | None:
    """Loads and checks --draft-model. Call it before the model loads, so a wrong one fails soon."""
    if args.draft_model is None:
        return None
    with naming(args.draft_model):
        device_map = {"": args.device or default_device()}
        module = load(args.draft_model, dtype=args.dtype, device_map=device_map)
    return checked_draft_model(module, tokenizer)


def load_to_save(args: argparse.Namespace) -> Any:
    """Loads the model for a command that has --nested, and refuses one with nothing in NF4."""
    from transformers import BitsAndBytesConfig

    nested = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    settings = BitsAndBytesConfig(load_in_4bit=True, **nested) if args.nested else None
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # no matter to files
        model = load_model(args, quantization_config=settings)
    if all(map(bnb.why_not_nf4, model.parameters())):
        raise ValueError(f"{args.model} has no layer that can become NF4; is it in another format?")
    return model


def load_config(args: argparse.Namespace) -> Any:
    """Reads the language model's config, also where the checkpoint has other parts."""
    base, _ = sources(args)
    with naming(args.model):
        whole = _whole_config(base)
    config = whole.get_text_config()
    config.dtype = config.dtype or whole.dtype
    return config


def _whole_config(source: Source) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(source.name, trust_remote_code=False, **source.options)


def uses_kernels(model: Model) -> bool:
    return model.is_patched and has_kernels(model.device, model.inner.dtype)


def describe(runner: Runner[Any]) -> str:
    """What computes the model's steps, for people to read."""
    model = runner.model
    probe = torch.zeros(1, dtype=model.inner.dtype, device=model.device)
    kernels = backends.describe(probe) if model.share or uses_kernels(model) else "stock"
    split = f", split over {model.share.group.size} ranks" if model.share else ""
    return f"kernels: {kernels}; runner: {runner.name}{split}"


def load_tokenizer(args: argparse.Namespace, named: Source | None = None) -> Any:
    """Loads the tokenizer: an adapter's if it has one, since it may add tokens or a template."""
    base, adapter = sources(args)
    adapter = named or adapter
    from transformers.utils.logging import disable_progress_bar

    if not sys.stderr.isatty():  # a log would get every state of the loading bar
        disable_progress_bar()
    with naming(named.name if named else args.model):
        source = adapter if adapter and adapter.file("tokenizer_config.json") else base
        missing = FileNotFoundError(
            f"the tokenizer is missing: {source.name} has no tokenizer.json"
        )
        try:
            tokenizer = read_tokenizer(source.name, **source.options)
        except Exception as error:  # of any kind, and most name no file
            _whole_config(base)  # the fault may be there
            if any(map(source.file, _VOCABULARY_FILES)):
                raise ValueError(f"the tokenizer cannot be read: {error}") from error
            raise missing from error  # it would advise to install sentencepiece
        if is_made_up(tokenizer):
            raise missing
    return tokenizer


@contextlib.contextmanager
def naming(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own kinds for a damaged checkpoint
        reason = " ".join(str(error).split())
        if isinstance(error, KeyError):  # its text is the key alone
            reason = f"{reason} is unknown or missing"
        if is_out_of_memory(error) and not isinstance(error, ModelTooLargeError):
            reason = (
                f"it does not fit in memory; try a smaller model or another --device ({reason})"
            )
        if "not a valid JSON" in reason:
            reason += " It must be UTF-8, with no byte-order mark."
        raise ValueError(f"cannot load {model}: {reason}") from error
