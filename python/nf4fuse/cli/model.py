"""Loads what a command's flags name."""

import argparse
import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..engine.runner import Runner, checked_drafts
from ..errors import is_out_of_memory, positive_int, require_extra
from ..hf.loading import adapter_base, load
from ..packing.packer import checked_size
from .devices import gpu_of_this_rank


def check_sizes(args: argparse.Namespace, *others: str) -> None:
    check_flags(args, "micro_batch_size", "token_budget", "max_length", *others)
    if args.max_cache_bytes is not None:
        positive_int("--max-cache-bytes", args.max_cache_bytes)
    checked_drafts("--draft-tokens", args.draft_tokens)


def check_flags(args: argparse.Namespace, *sizes: str) -> None:
    for flag in sizes:
        if getattr(args, flag) is not None:
            checked_size(f"--{flag.replace('_', '-')}", getattr(args, flag))


def load_model(args: argparse.Namespace) -> Any:
    device = args.device or gpu_of_this_rank()
    options = {"adapter": args.adapter, "dtype": args.dtype, "quantize": not args.no_quantize}
    if device:
        options["device_map"] = {"": device}
    with naming(args.model), _raising_out_of_memory():
        return load(args.model, **options)


@contextlib.contextmanager
def _raising_out_of_memory() -> Iterator[None]:
    """If that happens while it quantizes, transformers logs it and then raises another error."""

    def check(record: logging.LogRecord) -> bool:
        if found := re.search(r"OutOfMemoryError: (.*)", record.getMessage()):
            raise torch.OutOfMemoryError(found[1])
        return record.levelno >= shown

    logger = logging.getLogger("transformers.modeling_utils")
    own, shown = logger.level, logger.getEffectiveLevel()
    logger.setLevel(min(shown, logging.WARNING))  # the user may have turned the log down
    logger.addFilter(check)
    try:
        yield
    finally:
        logger.removeFilter(check)
        logger.setLevel(own)


def load_config(args: argparse.Namespace) -> Any:
    """Of the language model, if the checkpoint has other parts too."""
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    from transformers import AutoConfig

    with naming(args.model):
        name = adapter_base(args.model) or args.model
        if Path(name).is_dir() and not Path(name, "config.json").exists():
            raise FileNotFoundError(f"{name} holds no config.json")
        whole = AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = whole.get_text_config()
    config.dtype = config.dtype or whole.dtype
    return config


def sources(args: argparse.Namespace) -> list[str]:
    """The names of the base model and of any adapter."""
    return list(filter(None, [adapter_base(args.model), args.model, args.adapter]))


def describe(runner: Runner) -> str:
    """What computes the model's steps, for people to read."""
    model = runner.model
    probe = torch.zeros(1, dtype=model.inner.dtype, device=model.device)
    kernels = backends.describe(probe) if model.is_patched else "stock"
    return f"kernels: {kernels}; runner: {runner.name}"


def load_tokenizer(args: argparse.Namespace) -> Any:
    """An adapter's own if it has one, since it may add tokens or a chat template."""
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    from transformers import AutoTokenizer
    from transformers.utils.hub import cached_file
    from transformers.utils.logging import disable_progress_bar

    if not sys.stderr.isatty():  # a log would get every state of the loading bar
        disable_progress_bar()
    with naming(args.model):
        base = adapter_base(args.model)
        adapter = args.model if base else args.adapter
        own = adapter and cached_file(
            adapter, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False
        )
        return AutoTokenizer.from_pretrained(adapter if own else base or args.model)


@contextlib.contextmanager
def naming(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own kinds for a damaged checkpoint
        reason = " ".join(str(error).split())
        if is_out_of_memory(error):
            reason = (
                f"it does not fit in memory; try a smaller model or another --device ({reason})"
            )
        if "not a valid JSON" in reason:
            reason += " It must be UTF-8, with no byte-order mark."
        raise ValueError(f"cannot load {model}: {reason}") from error
