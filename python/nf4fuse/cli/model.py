"""The arguments that name a model, for every command that loads one."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .. import backends
from ..errors import require_extra
from ..hf.loading import adapter_base, load
from ..hf.patching import is_patched
from ..inference.model import Model
from ..packing.packer import checked_size


def add_arguments(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if optional else None,
        help="a hub name or a folder, or an adapter's",
    )
    parser.add_argument("--adapter", help="a LoRA adapter to put on the model")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="default: the checkpoint's"
    )
    parser.add_argument("--device", type=_device, help="default: the GPU, if there is one")
    parser.add_argument(
        "--max-length", type=int, metavar="N", help="in tokens; default: the model's context length"
    )
    parser.add_argument(
        "--no-quantize", action="store_true", help="run a float checkpoint as it is"
    )


def add_batch_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--micro-batch-size", type=int, metavar="M", help="the model sees exactly this many rows")
    add("--token-budget", type=int, metavar="N", help="the most rows x tokens in a batch")


def check_sizes(args: argparse.Namespace, *others: str) -> None:
    for flag in ("micro_batch_size", "token_budget", "max_length", *others):
        if getattr(args, flag) is not None:
            checked_size(f"--{flag.replace('_', '-')}", getattr(args, flag))


def load_model(args: argparse.Namespace) -> Any:
    device = args.device or _gpu_of_this_rank()
    options = {"adapter": args.adapter, "dtype": args.dtype, "quantize": not args.no_quantize}
    if device:
        options["device_map"] = {"": device}
    with _naming(args.model):
        return load(args.model, **options)


def sources(args: argparse.Namespace) -> list[str]:
    """The names of the base model and of any adapter."""
    return list(filter(None, [adapter_base(args.model), args.model, args.adapter]))


def kernels(model: Model) -> str:
    probe = torch.zeros(1, dtype=model.inner.dtype, device=model.device)
    return backends.describe(probe) if is_patched(model.module) else "stock"


def load_tokenizer(args: argparse.Namespace) -> Any:
    """An adapter's own if it has one, since it may add tokens or a chat template."""
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    from transformers import AutoTokenizer
    from transformers.utils import logging
    from transformers.utils.hub import cached_file

    if not sys.stderr.isatty():  # a log would get every state of the loading bar
        logging.disable_progress_bar()
    with _naming(args.model):
        base = adapter_base(args.model)
        adapter = args.model if base else args.adapter
        own = adapter and cached_file(
            adapter, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False
        )
        return AutoTokenizer.from_pretrained(adapter if own else base or args.model)


@contextlib.contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own kinds for a damaged checkpoint
        raise ValueError(f"cannot load {model}: {' '.join(str(error).split())}") from error


def _gpu_of_this_rank() -> torch.device | None:
    if "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        return None
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _device(text: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=(text == "cuda" and _gpu_of_this_rank()) or text)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot use device {text!r}: {reason}") from error
    return probe.device
