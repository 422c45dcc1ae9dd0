"""Writes a checkpoint's folder for a command: all of it, or nothing."""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..hf.experts import NF4Experts
from ..hf.loading.sources import Source

# What a multimodal checkpoint needs beside its tokenizer. Reading them would need more libraries.
_PROCESSOR_FILES = (
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "chat_template.json",
)  # fmt: skip
# They end a process without unwinding it. Ctrl-C is an exception already.
_ENDING_SIGNALS = signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2
_LOG_SECONDS = 10  # between two states of a progress bar, where that goes to a file


def new_folder(name: str) -> Path:
    folder = Path(name)
    if os.path.lexists(folder):
        raise FileExistsError(f"{folder} exists; name a new folder")
    return folder


def copy_processor_files(source: Source, draft: Path) -> None:
    for path in filter(None, map(source.file, _PROCESSOR_FILES)):
        shutil.copyfile(path, draft / path.name)


def loader_note(model: Any) -> str:
    """Ends the report on an NF4 model that transformers alone cannot load."""
    has_experts = any(isinstance(module, NF4Experts) for module in model.modules())
    return "; it needs nf4fuse to load" * (has_experts or model.config.model_type == "falcon")


@contextlib.contextmanager
def appearing_whole(folder: Path) -> Iterator[Path]:
    """Gives a folder beside it to fill, which gets its name at the end, or else is deleted."""
    # Missing folders above it are made at the end, so that a failure leaves none.
    nearest = next(each for each in folder.absolute().parents if os.path.lexists(each))
    with _unwinding_when_terminated(), _draft_holder(folder, nearest) as holder:
        draft = Path(holder, "model")  # the holder is private to its owner
        yield draft
        with writing(folder):
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                shutil.copymode(draft / "config.json", path)  # safetensors' files are private
            folder.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder)


def _draft_holder(folder: Path, within: Path) -> tempfile.TemporaryDirectory[str]:
    with writing(folder):
        return tempfile.TemporaryDirectory(".partial", ".nf4fuse-", within)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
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
def progress() -> Iterator[None]:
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


def weights_size(source: Source) -> int:
    """The size of the files that transformers reads the weights from."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if path := source.file(name):
            return path.stat().st_size
        if index := source.file(f"{name}.index.json"):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return sum(path.stat().st_size for path in map(source.file, shards) if path)
    return 0
