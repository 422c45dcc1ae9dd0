"""What `score` and `generate` share: their files, their ranks, and the way through both."""

import argparse
import contextlib
import functools
import itertools
import os
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..distributed.world import rank_and_count
from ..engine.choice import open_runner
from ..engine.model import Model
from ..engine.prompts import PromptReader
from ..engine.runner import Limits
from ..hf.loading.fingerprint import fingerprint
from ..jobs import records, replicas, tasks
from ..jobs.computing import Batch, Computation, compute
from ..jobs.fields import Record
from ..jobs.journal import Journal
from ..jobs.outputs import Item, JsonLines, Output
from . import chat, ranks
from . import model as model_arguments
from .progress import Progress


class Setup(NamedTuple):
    settings: dict[str, Any]  # the command's own, as far as they change the rows
    computation: Computation


class Command(NamedTuple):
    set_up: Callable[[PromptReader], Setup]  # once the model is loaded
    new_tokens: int = 0
    seed: int | None = None
    prompts: Sequence[Record] | None = None  # in place of --input
    screen: Output | None = None  # in place of JSON Lines on standard output


def run(args: argparse.Namespace, command: Command) -> None:
    model_arguments.check_sizes(args)
    with ranks.connected(args):
        rank, count = rank_and_count()
        size = args.tensor_parallel
        if rank % size:
            ranks.follow(Model(model_arguments.load_model(args), args.max_length))
        elif rank:
            _replicate(args, command)
        else:
            with _output(args, command) as output:
                _lead(args, command, output, peers=range(size, count, size))


def _lead(args: argparse.Namespace, command: Command, output: Output, peers: range) -> None:
    """Reads, runs and writes the job on rank 0. `peers` lead the other replicas."""
    progress = Progress(command.new_tokens > 0, args.micro_batch_size)
    source = command.prompts or records.read_records(
        args.input, args.format, args.field, args.encoding, progress.note_share_read, args.chat
    )
    windows = tasks.windows(source, args.micro_batch_size)
    first, notes = _first_window(windows)  # a bad file fails before the loading
    windows = itertools.chain([first], windows)
    reader = _load(args, command)
    for note in notes:
        warnings.warn(note, stacklevel=1)
    setup = command.set_up(reader)
    settings = _settings(args, setup, reader) if peers or type(output) is Journal else {}
    tuning: dict[str, Any] = {"--micro-batch-size": reader.size, "--token-budget": reader.budget}
    tuning |= {"--max-cache-bytes": args.max_cache_bytes, "device": reader.model.device.type}
    tuning |= {"--draft-tokens": args.draft_tokens, "--tensor-parallel": args.tensor_parallel}
    tuning["--draft-model"] = args.draft_model
    seed = secrets.randbits(53) if command.seed is None else command.seed  # JSON holds 53 bits
    seed = output.begin(settings, tuning, seed)

    def request(task: tasks.Task) -> Batch:
        indices = [i.index for i in task.items]
        names = [i.record.name for i in task.items]
        return {"prompts": task.prompts, "indices": indices, "names": names, "seed": seed} | {
            "ends_window": task.ends_window
        }

    def record(task: tasks.Task, results: list[dict[str, Any]]) -> None:
        items = []
        rows = []
        for item, result in zip(task.items, results, strict=True):
            if item.index not in task.done:
                others = {"input": item.record.others} if item.record.others else {}
                items.append(item)
                rows.append({"index": item.index, **result, **others})
        output.add(items, rows)
        progress.note_batch(task.prompts if reader.runner.pads else (), rows)

    template = chat.template_of(reader.tokenizer) if args.chat else None
    encode = functools.partial(chat.encode, reader, template)
    left = tasks.tasks(windows, reader, encode, output, progress.note_window)
    work = replicas.Work(_shared(settings, reader), left, request, record)
    with progress.shown(bar=args.output is not None or not (command.screen or sys.stdout.isatty())):
        replicas.lead(peers, work, functools.partial(compute, setup.computation, reader))
    output.finish(progress.rows_read)
    ranks.dismiss(reader.model)
    print(f"{progress}; {model_arguments.describe(reader.runner)}", file=sys.stderr)


def _first_window(windows: Iterator[list[Item]]) -> tuple[list[Item], list[str]]:
    """Reads it and holds its warnings back, so that a job which cannot start says one line."""
    with warnings.catch_warnings(record=True) as notes:
        try:
            return next(windows, []), [str(note.message) for note in notes]
        except ValueError as error:
            held = "".join(f" ({note.message})" for note in notes[:1])
            raise ValueError(f"{error}{held}") from error


def _replicate(args: argparse.Namespace, command: Command) -> None:
    reader = _load(args, command)
    setup = command.set_up(reader)
    settings = _shared(_settings(args, setup, reader), reader)
    replicas.serve(settings, functools.partial(compute, setup.computation, reader))
    ranks.dismiss(reader.model)


def _load(args: argparse.Namespace, command: Command) -> PromptReader:
    tokenizer = model_arguments.load_tokenizer(args)
    if args.chat:
        chat.check_template(tokenizer)
    draft = model_arguments.load_draft_model(args, tokenizer)
    model = Model(model_arguments.load_model(args), args.max_length)
    limits = Limits(
        args.micro_batch_size, args.token_budget, args.max_cache_bytes, args.draft_tokens
    )
    runner = open_runner(model, limits, draft)
    return PromptReader(runner, tokenizer, command.new_tokens, args.chat)


def _settings(args: argparse.Namespace, setup: Setup, reader: PromptReader) -> dict[str, Any]:
    """What decides the rows. Working files hold these, so a key keeps its name and its meaning."""
    return setup.settings | {
        "the model's files": fingerprint(filter(None, model_arguments.sources(args))),
        "--dtype": str(reader.model.inner.dtype).removeprefix("torch."),
        "--no-quantize": args.no_quantize,
        "--quantize-experts": args.quantize_experts,
        "--chat": args.chat,
    }


def _shared(settings: dict[str, Any], reader: PromptReader) -> replicas.Settings:
    return settings | {"--micro-batch-size": reader.size, "--max-length": reader.model.context}


@contextlib.contextmanager
def _output(args: argparse.Namespace, command: Command) -> Iterator[Output]:
    if args.output in (None, "-"):
        screen = command.screen if args.output is None else None
        yield screen or JsonLines(sys.stdout.buffer, "standard output")
        return
    path = Path(args.output)
    if path.is_dir() or args.output.endswith(os.sep) or not path.parent.is_dir():
        raise ValueError(f"--output must be a file in a folder that exists, got {args.output!r}")
    if path.exists() and args.input not in (None, "-") and path.samefile(args.input):
        raise ValueError(f"--output is the input, {args.input}")
    # A pipe or a device takes rows as they come. /dev/stdout may lead to a file, and is one too.
    if (path.exists() and not path.is_file()) or args.output.startswith(("/dev/std", "/dev/fd/")):
        with path.open("ab") as file:
            yield JsonLines(file, args.output)
    else:
        target = Path(os.path.realpath(path)) if path.is_symlink() else path
        with contextlib.closing(Journal(target, args.overwrite)) as journal:
            yield journal
