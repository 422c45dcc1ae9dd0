"""Times a whole model through its ordinary forward, with a transformers cache.

"our lead" is how many times faster the first row is than that row; under 1 is a loss. "error" is
the RMS difference of the logits from stock bitsandbytes' in float32, over their RMS.
"""

import argparse
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import command
import nf4fuse
import results
from contenders import NAMES
from nf4fuse.errors import require_extra

_PROMPT, _LONG_PROMPT, _STEPS = 128, 1024, 64
_DTYPES = (torch.bfloat16, torch.float32)
_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def build(name: str, kind: str, dtype: torch.dtype, device: torch.device) -> Any:
    import transformers

    options: dict[str, Any] = {"dtype": dtype, "device_map": str(device)}
    if kind != "dense":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "`past_key_values`")  # the one name that all versions know
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    if kind == "nf4fuse":
        nf4fuse.patch(model)
    return model


def prefill(model: Any, prompt: Tensor) -> Callable[[], Any]:
    return lambda: model(prompt, logits_to_keep=1)


def decode(model: Any, prompt: Tensor) -> Callable[[], Any]:
    cache = model(prompt, logits_to_keep=1).past_key_values

    def step() -> Any:
        if cache.get_seq_length() == _PROMPT + _STEPS:
            cache.crop(-_STEPS)
        return model(prompt[:, :1], past_key_values=cache)

    return step


@torch.no_grad()
def peak_bytes(name: str, kind: str, device: torch.device) -> int:
    """The most that this process holds, once the model is loaded, in prefill and decode."""
    model = build(name, kind, torch.float32, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")
    step = decode(model, torch.arange(_LONG_PROMPT, device=device)[None])
    for _ in range(8):
        step()
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def show_memory(name: str, device: torch.device) -> dict[str, int]:
    if device.type == "cpu" and sys.platform != "linux":
        print("\nMemory is measured on Linux only.")
        return {}
    print(f"\nPeak memory in fp32, with a prompt of {_LONG_PROMPT}")
    # Otherwise glibc keeps up to 400 MB that loading has freed, differently in each run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    peaks = {}
    for kind in ("nf4fuse", "bitsandbytes"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[kind] = pool.submit(peak_bytes, name, kind, device).result()
        print(f"  {kind:32}{peaks[kind] / 1e6:11,.0f} MB")
    return peaks


@torch.no_grad()
def race(args: argparse.Namespace, device: torch.device) -> list[results.Row]:
    prompt = torch.randint(1000, (1, _PROMPT), device=device)
    oracle = build(args.model, "bitsandbytes", torch.float32, device)
    exact = oracle.train()(prompt).logits.double()  # in eval mode it may round to bfloat16
    models = []
    for kind in ("nf4fuse", "bitsandbytes", "dense"):
        for dtype in _DTYPES:
            name, model = f"{kind} {NAMES[dtype]}", build(args.model, kind, dtype, device)
            error = results.error_of(name, model(prompt).logits, exact, _LIMITS[dtype])
            size = sum(tensor.nbytes for tensor in model.parameters())
            models.append((name, model, size, error))
    rows = []
    for phase, tokens in ((decode, 1), (prefill, _PROMPT)):
        entries = [results.Entry(n, [phase(model, prompt)], *rest) for n, model, *rest in models]
        found = results.race(entries, tokens, device, args.seconds)
        results.show(f"{args.model} {phase.__name__}", found)
        rows += found
    return rows


def main() -> None:
    parser = command.parser(__doc__, seconds=3)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = command.parse(parser)
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    device, machine = command.start(args, __doc__)
    peaks = show_memory(args.model, device)
    rows = race(args, device)
    if args.json:
        results.save(args.json, machine, [*rows, {"peak_bytes": peaks}])


if __name__ == "__main__":
    main()
