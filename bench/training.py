"""Times a QLoRA step of the real trainers, with `nf4fuse.patch(trainer)` and without.

A step is any sampling, both passes and the optimizer, with a rank-16 LoRA on every NF4 layer.
tokens/s counts a batch's real tokens. "error" is the RMS difference of the gradients from stock
bitsandbytes', over their RMS. The peak memory is what a step takes beyond the weights.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import torch

import nf4fuse
from harness import command, memory, models
from harness.command import count
from harness.results import Entry, Row, error_of, rows_of
from harness.timing import Timing
from harness.trainers import WORKS, Options, Step, lora_config, randomise_loras

_KINDS = "nf4fuse", "bitsandbytes"
_LIMITS = {"float32": 3e-3, "float16": 0.05, "bfloat16": 0.15}  # rounding adds up over the blocks
_UNSLOTHS_WORKS = "sft", "packed", "long"  # all that it has for a CPU


def step_of(kind: str, stock: Any, options: Options) -> Step:
    """On a second model that shares the weights of `stock`."""
    model = peft.get_peft_model(models.bitsandbytes(stock), lora_config())
    randomise_loras(model)
    step = Step(model, options)
    if kind == "nf4fuse":
        nf4fuse.patch(model if options.work == "plain" else step.trainer, strict=True)
    return step


def warm_step(kind: str, stock: Any, options: Options) -> Step:
    """`stock` is the model, or for a new process a function that loads it."""
    step = step_of(kind, stock if isinstance(stock, torch.nn.Module) else stock(), options)
    step()  # which makes the optimizer's state
    return step


@contextlib.contextmanager
def unsloth(python: str, name: str, dtype: str, options: Options) -> Iterator[Callable[[], float]]:
    program = [python, "-m", "harness.unsloth_peer", name, dtype, json.dumps(options)]
    pipe = subprocess.PIPE
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        env["UNSLOTH_COMPILE_LOCATION"] = cache  # or it leaves that in the working directory
        process = stack.enter_context(subprocess.Popen(program, stdin=pipe, stdout=pipe, env=env))

        def step() -> float:
            os.write(process.stdin.fileno(), b"\n")
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"Unsloth's process has ended with status {process.wait()}")
            return float(answer)

        yield step


def race(stock: Any, dtype: str, options: Options, args: argparse.Namespace) -> list[Row]:
    """A trainer times its own step, without the setup of `train`."""
    ours, theirs = (step_of(kind, stock, options) for kind in _KINDS)
    steps: dict[str, Callable[[], float]] = {"nf4fuse": ours, "bitsandbytes": theirs}
    with contextlib.ExitStack() as stack:
        if args.unsloth and options.work in _UNSLOTHS_WORKS:
            peer = unsloth(args.unsloth, args.model, dtype, options)
            steps["Unsloth"] = stack.enter_context(peer)
        for step in steps.values():  # the first step compiles, and keeps its gradients
            step()
        error = None
        if ours.samples == theirs.samples:  # a near tie may have sent them different ways
            error = error_of("nf4fuse", ours.gradients, theirs.gradients.double(), _LIMITS[dtype])
        names = list(steps)
        timings = {name: Timing({}) for name in names}
        for round_ in range(args.rounds):
            first = round_ % len(names)
            for name in names[first:] + names[:first]:
                timings[name].samples[round_] = steps[name]()
    entries = [Entry(name, [], error=error if name == "nf4fuse" else None) for name in names]
    return rows_of(entries, list(timings.values()), ours.tokens)


def main() -> None:
    parser = command.parser(__doc__, seconds=None)
    models.add_flags(parser)
    add = parser.add_argument
    add("--works", nargs="+", choices=WORKS, default=["sft", "packed", "dpo", "grpo", "plain"])
    add("--tokens", type=count, default=2048, help="of the long sequence; default: 2048")
    add("--shrink", type=count, default=1, help="divides the lengths of the other works")
    add("--checkpointing", nargs="+", choices=["on", "off"], default=["on"])
    add("--rounds", type=count, default=3, help="default: 3")
    add("--unsloth", metavar="PYTHON", help="of an environment that has it")
    add("--memory", action="store_true", help="also measure each work's peak memory")
    args = parser.parse_args()
    if args.tokens < 2:
        parser.error(f"--tokens must be at least 2, got {args.tokens}")
    if args.unsloth and args.random:
        parser.error("--unsloth needs a trained model, got --random")
    source = models.source_of(parser, args)
    device, results = command.start(args, __doc__)
    for dtype in args.dtypes:
        load = functools.partial(source.stock, dtype, device)
        stock = load()
        for work, checkpointing in itertools.product(args.works, args.checkpointing):
            options = Options(
                work=work,
                checkpointing=checkpointing == "on",
                autocast=None if dtype == "float32" else dtype,
                long_tokens=args.tokens,
                device=device.type,
                shrink=args.shrink,
                tokenizer=None if args.random else args.model,
            )
            title = WORKS[work] + ", no checkpointing" * (checkpointing == "off")
            results.add(race(stock, dtype, options, args), source.title, dtype, title)
            if args.memory:
                given = stock if device.type == "cuda" else load
                setups = {k: functools.partial(warm_step, k, given, options) for k in _KINDS}
                rows = memory.peaks(setups, device, counts_setup=False)
                results.add(rows, source.title, dtype, f"peak memory, {title}")


if __name__ == "__main__":
    main()
