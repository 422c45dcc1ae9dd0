"""The peak memory of each contender, in a process of its own."""

import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import model_runs
from contenders import NAMES
from resident import reset_peak, resident
from results import Row

PROMPT, NEW_TOKENS = 1024, 24
Builder = Callable[[Path], Callable[[], object]]  # loads a model, and gives its prefill and decode


def forward_builders(name: str, device: torch.device) -> dict[str, Builder]:
    return {
        f"{kind} {NAMES[dtype]}": functools.partial(_torch, name, kind, dtype, device)
        for kind in model_runs.KINDS
        for dtype in model_runs.DTYPES
    }


def measure(
    name: str, builders: dict[str, Builder], config: Any, device: torch.device
) -> list[Row]:
    """The peak memory of each builder's model, and of llama.cpp."""
    if device.type == "cpu" and sys.platform != "linux":
        print("\nMemory is measured on Linux only.")
        return []
    builders = builders | {
        f"llama.cpp {format}": functools.partial(_llama, config, format)
        for format in model_runs.llama_formats(config, device)
    }
    print(f"\n{name}, peak memory beyond the imported libraries, with a prompt of {PROMPT}")
    # Otherwise glibc keeps up to 400 MB that loading has freed, differently in each run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    rows = []
    for contender, build in builders.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(_peak_bytes, build, config, device).result()
        print(f"  {contender:32}{peak / 1e6:11,.0f} MB", flush=True)
        rows.append({"contender": contender, "peak_bytes": peak})
    return rows


def _torch(name: str, kind: str, dtype: torch.dtype, device: torch.device, _: Path) -> Any:
    model = model_runs.checkpoint(name, kind, dtype, device)
    prompt = torch.zeros(1, PROMPT, dtype=torch.int64, device=device)
    return functools.partial(_decode, model_runs.Torch(model, prompt))


def _llama(config: Any, format: str, folder: Path) -> Any:
    return functools.partial(_decode, model_runs.Llama(config, None, format, PROMPT, folder))


def _decode(run: Any) -> None:
    step = run.decoder()
    for _ in range(NEW_TOKENS):
        step()


@torch.no_grad()
def _peak_bytes(build: Builder, config: Any, device: torch.device) -> int:
    """The most memory that prefill and decode take, once the model is loaded."""
    for module in ("bitsandbytes", type(config).__module__.replace("configuration", "modeling")):
        importlib.import_module(module)
    before = 0 if device.type == "cuda" else resident("VmRSS")
    with tempfile.TemporaryDirectory() as folder:
        run = build(Path(folder))
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        else:
            reset_peak()
        run()
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resident("VmHWM") - before
