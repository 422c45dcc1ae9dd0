"""Times a QLoRA step of the real trainers, with `nf4fuse.patch(trainer)` and without.

A step is any sampling, both passes and the optimizer, with a rank-16 LoRA on every NF4 layer.
tokens/s counts a batch's real tokens. "our lead" is how many times faster the first row is than
that row; under 1 is a loss. "error" is the RMS difference of the gradients from stock
bitsandbytes', over their RMS. The peak memory is what a step takes beyond the weights.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

import command
import nf4fuse
import random_models
import results
from nf4fuse.checks import require_extra
from nf4fuse.hf.weights.synthetic import random_causal_lm, sharing_weights
from random_models import count
from resident import reset_peak, resident
from timing import Timing
from training_work import WORKS, Options, Step, lora_config, randomise_loras

_KINDS = "nf4fuse", "bitsandbytes"
_LIMITS = {"float32": 3e-3, "float16": 0.05, "bfloat16": 0.15}  # rounding adds up over the blocks


class Setting(NamedTuple):
    config: Any
    blocks: int
    checkpoint: str | None  # without one, the weights are random
    dtype: str
    widens: bool  # all but the NF4 layers to float32
    dropout: float
    device: torch.device

    def stock(self) -> Any:
        dtype = getattr(torch, self.dtype)
        if self.checkpoint is None:
            return random_causal_lm(self.config, self.blocks, dtype, self.device)
        nf4fuse.unpatch(model := nf4fuse.load(self.checkpoint, dtype=dtype, device_map=self.device))
        return model

    def step(self, kind: str, stock: Any, options: Options) -> Step:
        """On a second model that shares the weights of `stock`."""
        import peft

        model = sharing_weights(stock)
        if self.widens:
            peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        randomise_loras(model := peft.get_peft_model(model, lora_config(self.dropout)))
        step = Step(model, options)
        if kind == "nf4fuse":
            nf4fuse.patch(model if options.work == "plain" else step.trainer, strict=True)
        return step


@contextlib.contextmanager
def unsloth(python: str, setting: Setting, options: Options) -> Iterator[Callable[[], float]]:
    script = Path(__file__).with_name("unsloth_peer.py")
    arguments = setting.checkpoint, setting.dtype, setting.dropout, json.dumps(options)
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, script, *map(str, arguments)], **pipes) as process:

        def step() -> float:
            print(file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RuntimeError(f"Unsloth's process has ended with status {process.wait()}")
            return float(answer)

        yield step


def errors_of(steps: dict[str, Step], setting: Setting) -> dict[str, float]:
    """There are none where the two drew other samples or other dropout masks."""
    ours, stock = steps.values()
    if setting.dropout or ours.samples != stock.samples:
        return {}
    exact, limit = stock.gradients.double(), _LIMITS[setting.dtype]
    return {
        kind: results.error_of(kind, step.gradients, exact, limit) for kind, step in steps.items()
    }


def race(
    setting: Setting, stock: Any, options: Options, args: argparse.Namespace
) -> list[results.Row]:
    steps = {kind: setting.step(kind, stock, options) for kind in _KINDS}
    calls: dict[str, Callable[[], float]] = dict(steps)
    with contextlib.ExitStack() as stack:
        if args.unsloth and options.work in ("sft", "packed", "long"):  # all that it has for a CPU
            calls["Unsloth"] = stack.enter_context(unsloth(args.unsloth, setting, options))
        for call in calls.values():  # the first step compiles and checks
            call()
        errors = errors_of(steps, setting)
        names, timings = list(calls), {name: Timing({}) for name in calls}
        for round_ in range(args.rounds):
            for name in names[round_ % len(names) :] + names[: round_ % len(names)]:
                timings[name].samples[round_] = calls[name]()
    entries = [results.Entry(name, [], 0, errors.get(name)) for name in names]
    return results.rows_of(entries, list(timings.values()), steps["nf4fuse"].tokens, "eager")


def peak_bytes(kind: str, setting: Setting, stock: Any, options: Options) -> int | None:
    if setting.device.type == "cuda":
        (step := setting.step(kind, stock, options))()
        torch.cuda.reset_peak_memory_stats(setting.device)
        before = torch.cuda.memory_allocated(setting.device)
        step()
        return torch.cuda.max_memory_allocated(setting.device) - before
    if sys.platform != "linux":
        return None
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc keeps what was freed
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_of_process, kind, setting, options).result()


def _peak_of_process(kind: str, setting: Setting, options: Options) -> int:
    quieten()
    (step := setting.step(kind, setting.stock(), options))()  # which makes the optimizer's state
    before = resident("VmRSS")
    reset_peak()
    step()
    return resident("VmHWM") - before


def quieten() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__)
    random_models.add_flags(parser, ["bfloat16"])
    add = parser.add_argument
    add("--load", action="store_true", help="the model's own weights, and not random ones")
    add("--works", nargs="+", choices=WORKS, default=["sft", "packed", "dpo", "grpo", "plain"])
    add("--tokens", type=count, default=2048, help="of the long row; default: 2048")
    add("--shrink", type=count, default=1, help="divides the lengths of the other works")
    add("--checkpointing", nargs="+", choices=["off", "on", "reentrant"], default=["on"])
    add("--autocast", action="store_true", help="over float32, as prepare_model_for_kbit_training")
    add("--dropout", type=float, default=0.0, help="of the LoRAs")
    add("--rounds", type=count, default=3, help="default: 3")
    add("--unsloth", metavar="PYTHON", help="of an environment that has it; needs --load")
    add("--no-memory", action="store_true", help="time only")
    args = command.parse(parser)
    if args.tokens < 2:
        parser.error(f"--tokens must be at least 2, got {args.tokens}")
    if args.autocast and "float32" in args.dtypes:
        parser.error("--autocast needs --dtypes of 16 bits, got float32")
    if (args.unsloth and not args.load) or (args.load and args.blocks):
        parser.error("--unsloth needs --load, and that takes no --blocks")
    return args


def main() -> None:
    args = parse_arguments()
    require_extra("hf", "peft")
    config, blocks, name = random_models.shape_of(args)
    device, machine = command.start(args, __doc__)
    quieten()
    rows = []
    for dtype in args.dtypes:
        checkpoint = args.model if args.load else None
        setting = Setting(config, blocks, checkpoint, dtype, args.autocast, args.dropout, device)
        stock = setting.stock()
        autocast = None if dtype == "float32" else dtype
        for work, mode in itertools.product(args.works, args.checkpointing):
            options = Options(
                work, mode, autocast, args.tokens, device.type, args.shrink, checkpoint
            )
            notes = " over float32" * args.autocast + f", dropout {args.dropout}" * bool(
                args.dropout
            )
            title = f"{name}, {dtype}{notes}: {WORKS[work]}, checkpointing {mode}"
            results.show(title, found := race(setting, stock, options, args))
            for row in found:
                is_measured = row["contender"] in _KINDS and not args.no_memory
                peak = (
                    peak_bytes(row["contender"], setting, stock, options) if is_measured else None
                )
                if peak is not None:
                    print(
                        f"  {row['contender'] + ', peak memory':32}{peak / 1e6:11,.0f} MB",
                        flush=True,
                    )
                rows.append({"title": title, "dtype": dtype, **row, "peak_bytes": peak})
            if args.json:
                results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
