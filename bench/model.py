"""Times a whole model, and a large model's blocks, through the ordinary forward with a cache.

"our lead" is how many times faster the first row is than that row; under 1 is a loss. "error" is
the RMS difference of the outputs from stock bitsandbytes' in float32, over their RMS.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import command
import model_memory
import model_runs
import results
from contenders import NAMES
from nf4fuse.checks import require_extra

PROMPT = 128
_CHECKED_TOKENS = 16
_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_PARTS = ["model", "blocks", "memory"]
# The forward around the blocks takes a fifth of one fast block's time. A real model has dozens of
# blocks to share it; the slow peers need no more than one.
_FAST_BLOCKS = 4
_SAMPLE_SECONDS = 0.1  # several steps in a row, as in generation


class Runner(NamedTuple):
    name: str
    run: Any  # from model_runs
    blocks: int  # that its times are divided by
    error: float | None


def torch_runners(
    build: Callable[[int, str, torch.dtype], Any], prompt: Tensor, our_blocks: int
) -> list[Runner]:
    @functools.cache
    def exact(blocks: int) -> Tensor:
        oracle = build(blocks, "bitsandbytes", torch.float32).train()  # eval may use bfloat16
        return model_runs.Torch(oracle, prompt).outputs(_CHECKED_TOKENS).double()

    runners = []
    for kind in model_runs.KINDS:
        for dtype in model_runs.DTYPES:
            name, blocks = f"{kind} {NAMES[dtype]}", our_blocks if kind == "nf4fuse" else 1
            run = model_runs.Torch(build(blocks, kind, dtype), prompt)
            outputs = run.outputs(_CHECKED_TOKENS)
            error = results.error_of(name, outputs, exact(blocks), _LIMITS[dtype])
            runners.append(Runner(name, run, blocks, error))
    return runners


@torch.no_grad()
def race(
    name: str, config: Any, is_whole: bool, device: torch.device, seconds: float
) -> list[results.Row]:
    def build(blocks: int, kind: str, dtype: torch.dtype) -> Any:
        if is_whole:
            return model_runs.checkpoint(name, kind, dtype, device)
        return model_runs.blocks(config, blocks, kind, dtype, device)

    if is_whole:
        count, prompt = None, torch.randint(config.vocab_size, (1, PROMPT), device=device)
    else:
        count, prompt = _FAST_BLOCKS, torch.randn(1, PROMPT, config.hidden_size, device=device)
    runners, rows = torch_runners(build, prompt, count or 1), []
    with tempfile.TemporaryDirectory() as folder:
        for format in model_runs.llama_formats(config, device):
            run = model_runs.Llama(config, count, format, PROMPT, Path(folder))
            runners.append(Runner(f"llama.cpp {format}", run, count or 1, None))
        for phase, tokens in (("decode", 1), ("prefill", PROMPT)):
            calls = [r.run.decoder() if phase == "decode" else r.run.prefill for r in runners]
            entries = [
                results.Entry(r.name, [call], r.run.bytes // r.blocks, r.error, r.blocks)
                for r, call in zip(runners, calls, strict=True)
            ]
            found = results.race(entries, tokens, device, seconds, sample_seconds=_SAMPLE_SECONDS)
            title = f"{Path(name).name}{'' if is_whole else ', per block'}: {phase}"
            rows += results.show_titled(title, found)
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__, seconds=4)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    shape = str(Path(__file__).parent / "configs" / "Llama-3-8B")
    parser.add_argument(
        "--blocks-of", default=shape, metavar="MODEL", help="only its config is read"
    )
    return command.parse(parser)


def main() -> None:
    args = parse_arguments()
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    from transformers import AutoConfig

    device, machine = command.start(args, __doc__)
    rows = []
    for part, name in (("model", args.model), ("blocks", args.blocks_of)):
        if part in args.parts:
            config = AutoConfig.from_pretrained(name)
            rows += race(name, config, part == "model", device, args.seconds)
    if "memory" in args.parts:
        builders = model_memory.forward_builders(args.model, device)
        rows += model_memory.measure(
            args.model, builders, AutoConfig.from_pretrained(args.model), device
        )
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
