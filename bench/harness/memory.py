"""The peak memory of some work, on a GPU or in a Linux process of its own."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from .tables import Row

Setup = Callable[[], Callable[[], object]]  # loads what the work needs, and gives the work


def peaks(setups: dict[str, Setup], device: torch.device, counts_setup: bool) -> list[Row]:
    """A row for each contender. `counts_setup` includes what its setup keeps: the weights."""
    if device.type == "cuda":
        sizes = [_on_gpu(setup, device, counts_setup) for setup in setups.values()]
    elif sys.platform == "linux":
        sizes = [_in_new_process(setup, counts_setup) for setup in setups.values()]
    else:
        raise OSError(f"a process's memory is measured on Linux only, got {sys.platform}")
    return [{"contender": n, "peak_bytes": size} for n, size in zip(setups, sizes, strict=True)]


def _on_gpu(setup: Setup, device: torch.device, counts_setup: bool) -> int:
    gc.collect()
    before = torch.cuda.memory_allocated(device)
    work = setup()
    if not counts_setup:
        before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


def _in_new_process(setup: Setup, counts_setup: bool) -> int:
    # Otherwise glibc keeps up to 400 MB that loading has freed, differently in each run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_in_this_process, setup, counts_setup).result()


def _in_this_process(setup: Setup, counts_setup: bool) -> int:
    # No contender pays for the libraries.
    import bitsandbytes  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    before = _resident("VmRSS")
    work = setup()
    if not counts_setup:
        before = _resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    work()
    return _resident("VmHWM") - before


def _resident(field: str) -> int:
    """In bytes: "VmRSS" is this process's present size, and "VmHWM" its peak."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
