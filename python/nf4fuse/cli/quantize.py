"""`nf4fuse quantize`: saves a model in NF4, with its experts and its tokenizer."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import bnb
from ..errors import FallbackWarning
from ..hf.experts import NF4Experts
from ..hf.loading.api import compute_in_own_dtype
from ..hf.loading.sources import Source
from ..hf.weights.fitting import format_size
from . import model as model_arguments

# What a multimodal checkpoint needs beside its tokenizer. Reading them would need more libraries.
_PROCESSOR_FILES = (
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "chat_template.json",
)  # fmt: skip
# They end a process without unwinding it. Ctrl-C is an exception already.
_ENDING_SIGNALS = signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
_LOG_SECONDS = 10  # between two states of a progress bar, where that goes to a file


def run(args: argparse.Namespace) -> None:
    folder = Path(args.folder)
    if os.path.lexists(folder):
        raise FileExistsError(f"{folder} exists; name a new folder")
    source, adapter = model_arguments.sources(args)
    if adapter:
        raise ValueError(f"{args.model} is an adapter; quantize its base model, {source.name}")
    with _appearing_whole(folder) as draft:
        tokenizer = model_arguments.load_tokenizer(args)
        with _progress():
            model = _load(args)
            with _writing(folder):
                model.save_pretrained(draft)
                tokenizer.save_pretrained(draft)
                for path in filter(None, map(source.file, _PROCESSOR_FILES)):
                    shutil.copyfile(path, draft / path.name)
        before = _size(source)
        after = _size(Source(str(draft), {}))
    has_experts = any(isinstance(module, NF4Experts) for module in model.modules())
    needs = "; it needs nf4fuse to load" * (has_experts or model.config.model_type == "falcon")
    print(f"saved {folder}: {format_size(before)} before, {format_size(after)} after{needs}")


def _load(args: argparse.Namespace) -> Any:
    from transformers import BitsAndBytesConfig

    nested = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    settings = BitsAndBytesConfig(load_in_4bit=True, **nested) if args.nested else None
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # no matter to files
        model = model_arguments.load_model(args, quantization_config=settings)
    if all(map(bnb.why_not_nf4, model.parameters())):
        raise ValueError(f"{args.model} has no layer that can become NF4; is it in another format?")
    compute_in_own_dtype(model)
    return model


@contextlib.contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    """Gives a folder beside it to fill, which gets its name at the end, or else is deleted."""
    # Missing folders above it are made at the end, so that a failure leaves none.
    nearest = next(each for each in folder.absolute().parents if os.path.lexists(each))
    with _unwinding_when_terminated(), _draft_holder(folder, nearest) as holder:
        draft = Path(holder, "model")  # the holder is private to its owner
        yield draft
        with _writing(folder):
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                shutil.copymode(draft / "config.json", path)  # safetensors' files are private
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder)


def _draft_holder(folder: Path, within: Path) -> tempfile.TemporaryDirectory[str]:
    with _writing(folder):
        return tempfile.TemporaryDirectory(".partial", ".nf4fuse-", within)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and tokenizers have kinds of their own
        raise OSError(f"cannot write {folder}: {getattr(error, 'strerror', 0) or error}") from error


@contextlib.contextmanager
def _unwinding_when_terminated() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    # Not one that nohup has told it to ignore.
    numbers = [n for n in _ENDING_SIGNALS if is_main and signal.getsignal(n) is signal.SIG_DFL]

    def handle_with(handler: Any) -> None:
        for number in numbers:
            signal.signal(number, handler)

    def unwind(number: int, _frame: object) -> None:
        handle_with(signal.SIG_IGN)  # a closing terminal sends two, which would cut this short
        sys.exit(128 + number)

    handle_with(unwind)
    try:
        yield
    finally:
        handle_with(signal.SIG_DFL)


@contextlib.contextmanager
def _progress() -> Iterator[None]:
    """Shows transformers' bars, also in a log."""
    from tqdm import tqdm
    from transformers.utils.logging import set_tqdm_hook

    slow = {"delay": _LOG_SECONDS, "mininterval": _LOG_SECONDS, "maxinterval": 60}
    pace = {} if sys.stderr.isatty() else slow
    before = set_tqdm_hook(lambda _, args, options: tqdm(*args, **options | pace))
    try:
        yield
    finally:
        set_tqdm_hook(before)


def _size(source: Source) -> int:
    """The size of the files that transformers reads the weights from."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if path := source.file(name):
            return path.stat().st_size
        if index := source.file(f"{name}.index.json"):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return sum(path.stat().st_size for path in map(source.file, shards) if path)
    return 0
