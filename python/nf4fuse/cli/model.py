"""The arguments that name a model, for every command that loads one."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import require_extra
from ..hf.loading import adapter_base, load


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


def load_model(args: argparse.Namespace) -> Any:
    options = {"device_map": {"": args.device}} if args.device else {}
    with _naming(args.model):
        return load(args.model, adapter=args.adapter, dtype=args.dtype, **options)


def load_tokenizer(args: argparse.Namespace) -> Any:
    """An adapter's own if it has one, since it may add tokens or a chat template."""
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    from transformers import AutoTokenizer
    from transformers.utils.hub import cached_file

    with _naming(args.model):
        base = adapter_base(args.model)
        adapter = args.model if base else args.adapter
        own = adapter and cached_file(
            adapter, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False
        )
        return AutoTokenizer.from_pretrained(adapter if own else base or args.model)


def check_vocabulary(model: Any, largest: int) -> None:
    if largest >= (known := model.get_input_embeddings().weight.shape[0]):
        raise ValueError(f"the tokenizer gives token {largest}, and the model has only {known}")


@contextlib.contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each library has its own kinds for a damaged checkpoint
        raise ValueError(f"cannot load {model}: {' '.join(str(error).split())}") from error


def _device(text: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=text)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot use device {text!r}: {reason}") from error
    return probe.device
