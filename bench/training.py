"""Times a QLoRA step, patched and stock, on a model with random weights built from its config.

A step is the forward and backward pass of one row, with PEFT's LoRA on every NF4 layer. "our lead"
is how many times faster the first row is than that row; under 1 is a loss. "error" is the RMS
difference of the gradients from stock bitsandbytes', over their RMS. The peak memory is what a step
takes beyond the weights.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

import command
import nf4fuse
import random_models
import results
from nf4fuse.checks import require_extra
from nf4fuse.hf.weights.synthetic import random_causal_lm, sharing_weights
from random_models import count
from resident import reset_peak, resident

_KINDS = "nf4fuse", "bitsandbytes"
_RANK = 16
_LIMITS = {"float32": 3e-3, "float16": 0.05, "bfloat16": 0.15}  # rounding adds up over the blocks
_CHECKPOINTING = ["off", "on", "reentrant"]


class Setting(NamedTuple):
    config: Any
    blocks: int
    tokens: int
    padding: int
    dtype: str
    autocast: bool
    device: torch.device

    def stock(self) -> Any:
        return random_causal_lm(self.config, self.blocks, getattr(torch, self.dtype), self.device)


class Step:
    """One QLoRA step, on a second model that shares the weights of `stock`.

    Every kind gets the same adapters.
    """

    def __init__(self, kind: str, stock: Any, setting: Setting) -> None:
        import peft

        model, self._setting = sharing_weights(stock), setting
        if setting.autocast:
            peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        config = peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules="all-linear")
        self._model = peft.get_peft_model(model, config).train()
        if kind == "nf4fuse":
            nf4fuse.patch(self._model, strict=True)
        self._learned = [p for p in self._model.parameters() if p.requires_grad]
        generator = torch.Generator(setting.device).manual_seed(0)
        for matrix in self._learned:  # PEFT starts with zeros, which would hide half the gradients
            matrix.data.normal_(0, 0.2 * matrix.shape[1] ** -0.5, generator=generator)
        shape, vocabulary = (1, setting.tokens), setting.config.vocab_size
        ids = torch.randint(vocabulary, shape, generator=generator, device=setting.device)
        mask = torch.ones_like(ids)
        mask[:, setting.tokens - setting.padding :] = 0
        labels = ids.masked_fill(mask == 0, -100)
        self._batch = {"input_ids": ids, "attention_mask": mask, "labels": labels}

    def set_checkpointing(self, mode: str) -> None:
        warnings.filterwarnings("ignore", "`gradient_checkpointing")  # the names all versions know
        self._model.gradient_checkpointing_disable()
        if mode != "off":
            self._model.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})

    def __call__(self) -> list[Tensor]:
        setting = self._setting
        with torch.autocast(setting.device.type, getattr(torch, setting.dtype), setting.autocast):
            loss = self._model(**self._batch, use_cache=False).loss
        (loss * setting.tokens).backward()  # the gradients of a mean would underflow in float16
        gradients = [matrix.grad for matrix in self._learned]
        for matrix in self._learned:
            matrix.grad = None
        return gradients


def peak_bytes(step: Step, kind: str, setting: Setting, checkpointing: str) -> int | None:
    if setting.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(setting.device)
        before = torch.cuda.memory_allocated(setting.device)
        step()
        return torch.cuda.max_memory_allocated(setting.device) - before
    if sys.platform != "linux":
        return None
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc keeps what was freed
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_of_process, kind, setting, checkpointing).result()


def _peak_of_process(kind: str, setting: Setting, checkpointing: str) -> int:
    step = Step(kind, setting.stock(), setting)
    step.set_checkpointing(checkpointing)
    before = resident("VmRSS")
    reset_peak()
    step()
    return resident("VmHWM") - before


def race(
    steps: dict[str, Step], setting: Setting, checkpointing: str, seconds: float
) -> list[results.Row]:
    gradients, entries = {}, []
    for kind, step in steps.items():
        step.set_checkpointing(checkpointing)
        gradients[kind] = torch.cat([gradient.flatten() for gradient in step()])
    exact = gradients["bitsandbytes"].double()
    for kind, step in steps.items():
        error = results.error_of(kind, gradients[kind], exact, _LIMITS[setting.dtype])
        entries.append(results.Entry(kind, [step], 0, error))
    return results.race(entries, setting.tokens, setting.device, seconds)


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__)
    random_models.add_flags(parser, ["bfloat16"])
    add = parser.add_argument
    add("--tokens", type=count, default=2048, help="default: 2048")
    add("--padding", type=count, default=0, help="of those tokens; attention then has a mask")
    add("--checkpointing", nargs="+", choices=_CHECKPOINTING, default=_CHECKPOINTING[:2])
    add("--autocast", action="store_true", help="over float32, as prepare_model_for_kbit_training")
    add("--no-memory", action="store_true", help="time only")
    args = command.parse(parser)
    if args.tokens - args.padding < 2:
        parser.error(
            f"--tokens less --padding must be at least 2, got {args.tokens - args.padding}"
        )
    if args.autocast and "float32" in args.dtypes:
        parser.error("--autocast needs --dtypes of 16 bits, got float32")
    return args


def main() -> None:
    args = parse_arguments()
    require_extra("hf", "peft")
    config, blocks, name = random_models.shape_of(args)
    device, machine = command.start(args, __doc__)
    rows = []
    for dtype in args.dtypes:
        setting = Setting(config, blocks, args.tokens, args.padding, dtype, args.autocast, device)
        build = functools.partial(Step, stock=setting.stock(), setting=setting)
        steps = {kind: build(kind) for kind in _KINDS}
        for mode in args.checkpointing:
            notes = ", autocast" * args.autocast + ", padded" * bool(args.padding)
            title = f"{name}, {dtype}{notes}: QLoRA step, checkpointing {mode}"
            results.show(title, found := race(steps, setting, mode, args.seconds))
            for row, (kind, step) in zip(found, steps.items(), strict=True):
                peak = None if args.no_memory else peak_bytes(step, kind, setting, mode)
                if peak is not None:
                    print(f"  {kind + ', peak memory':32}{peak / 1e6:11,.0f} MB", flush=True)
                rows.append({"title": title, "dtype": dtype, **row, "peak_bytes": peak})
            if args.json:
                results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
