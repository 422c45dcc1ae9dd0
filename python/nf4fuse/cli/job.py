"""What `score` and `generate` share: their files, their ranks, and the way through both."""

import argparse
import contextlib
import functools
import itertools
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import is_out_of_memory
from ..inference.batcher import Batcher
from ..inference.model import Model
from ..jobs import link, ranks, records, tasks
from ..jobs.fields import Record
from ..jobs.fingerprint import fingerprint
from ..jobs.journal import Journal
from ..jobs.outputs import JsonLines, Output
from . import chat
from . import model as model_arguments
from .progress import Progress

Request = dict[str, Any]  # a batch's "prompts", their "indices" and "names", and the "seed"


class Command(NamedTuple):
    settings: dict[str, Any]  # of its own, as far as they change the rows
    compute: Callable[[Batcher, Request], list[dict[str, Any]]]
    new_tokens: int = 0
    seed: int | None = None
    prompts: Sequence[Record] | None = None  # in place of --input
    screen: Output | None = None  # in place of JSON Lines on standard output


def run(args: argparse.Namespace, command: Command) -> None:
    model_arguments.check_sizes(args)
    rank, count = link.rank_and_count()
    if count > 1:
        link.connect()
    if rank:
        ranks.follow(functools.partial(_prepare_to_follow, args, command))
    else:
        with contextlib.closing(ranks.Leader(count)) as leader, _output(args, command) as output:
            _lead(args, command, leader, output, count)
    if count > 1:
        link.disconnect()


def _lead(
    args: argparse.Namespace, command: Command, leader: ranks.Leader, output: Output, count: int
) -> None:
    progress = Progress(command.new_tokens > 0, args.micro_batch_size)
    source = command.prompts or records.read_records(
        args.input, args.format, args.field, args.encoding, progress.note_share_read
    )
    windows = tasks.windows(source, args.micro_batch_size)
    windows = itertools.chain([next(windows, [])], windows)  # a bad file fails before the loading
    batcher = _load(args, command)
    settings = _settings(args, command, batcher) if count > 1 or type(output) is Journal else {}
    tuning = {"--micro-batch-size": batcher.size, "--token-budget": batcher.budget}
    tuning |= {"device": batcher.model.device.type}  # type: ignore[dict-item]
    seed = secrets.randbits(53) if command.seed is None else command.seed  # JSON holds 53 bits
    seed = output.begin(settings, tuning, seed)

    def request(task: tasks.Task) -> Request:
        indices, names = [i.index for i in task.items], [i.record.name for i in task.items]
        return {"prompts": task.prompts, "indices": indices, "names": names, "seed": seed}

    def record(task: tasks.Task, results: list[dict[str, Any]]) -> None:
        items, rows = [], []
        for item, result in zip(task.items, results, strict=True):
            if item.index not in task.done:
                others = {"input": item.record.others} if item.record.others else {}
                items.append(item)
                rows.append({"index": item.index, **result, **others})
        output.add(items, rows)
        progress.note_batch(task.prompts, rows)

    encode = functools.partial(chat.encode, batcher, args.chat)
    left = tasks.tasks(windows, batcher, encode, output, progress.note_window)
    work = ranks.Work(_shared(settings, batcher), left, request, record)
    with progress.shown(bar=args.output is not None or not (command.screen or sys.stdout.isatty())):
        leader.run(work, functools.partial(_compute, command, batcher))
    output.finish(progress.rows_read)
    print(f"{progress}; kernels: {model_arguments.kernels(batcher.model)}", file=sys.stderr)


def _prepare_to_follow(
    args: argparse.Namespace, command: Command
) -> tuple[ranks.Settings, ranks.Compute]:
    batcher = _load(args, command)
    settings = _shared(_settings(args, command, batcher), batcher)
    return settings, functools.partial(_compute, command, batcher)


def _load(args: argparse.Namespace, command: Command) -> Batcher:
    tokenizer = model_arguments.load_tokenizer(args)
    if args.chat:
        chat.check_template(tokenizer)
    model = Model(model_arguments.load_model(args), args.max_length)
    return Batcher(model, tokenizer, args.micro_batch_size, args.token_budget, command.new_tokens)


def _compute(command: Command, batcher: Batcher, request: Request) -> list[dict[str, Any]]:
    try:
        with torch.inference_mode():
            return command.compute(batcher, request)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OSError(
            f"out of memory in the batch of {request['names'][0]}; run the job again with a "
            "smaller --token-budget or --micro-batch-size"
        ) from error


def _settings(args: argparse.Namespace, command: Command, batcher: Batcher) -> dict[str, Any]:
    """Working files hold these, so a key keeps its name and its meaning."""
    return command.settings | {
        "the model's files": fingerprint(model_arguments.sources(args)),
        "--dtype": str(batcher.model.inner.dtype).removeprefix("torch."),
        "--no-quantize": args.no_quantize,
        "--chat": args.chat,
    }


def _shared(settings: dict[str, Any], batcher: Batcher) -> ranks.Settings:
    return settings | {"--micro-batch-size": batcher.size, "--max-length": batcher.model.context}


@contextlib.contextmanager
def _output(args: argparse.Namespace, command: Command) -> Iterator[Output]:
    if args.output in (None, "-"):
        screen = command.screen if args.output is None else None
        yield screen or JsonLines(sys.stdout.buffer)
        return
    path = Path(args.output)
    if path.is_dir() or args.output.endswith(os.sep) or not path.parent.is_dir():
        raise ValueError(f"--output must be a file in a folder that exists, got {args.output!r}")
    if path.exists() and args.input not in (None, "-") and path.samefile(args.input):
        raise ValueError(f"--output is the input, {args.input}")
    # A pipe or a device takes rows as they come. /dev/stdout may lead to a file, and is one too.
    if (path.exists() and not path.is_file()) or args.output.startswith(("/dev/std", "/dev/fd/")):
        with path.open("ab") as file:
            yield JsonLines(file)
    else:
        target = Path(os.path.realpath(path)) if path.is_symlink() else path
        with contextlib.closing(Journal(target, args.overwrite)) as journal:
            yield journal
