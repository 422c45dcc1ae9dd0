"""What a result depends on: the processor, the GPU and the libraries."""

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path

import torch

from nf4fuse import backends

DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_PEERS = "transformers", "trl", "llama-cpp-python", "onnxruntime"


def describe_machine(device: torch.device) -> dict[str, str]:
    facts = {"cpu": _cpu_name(), "threads": f"{torch.get_num_threads()} of {os.cpu_count()}"}
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        facts["gpu"] = card.name
        facts["multiprocessors"] = str(card.multi_processor_count)
        facts["capability"] = f"{card.major}.{card.minor}"
    facts["kernels"] = backends.describe(torch.zeros(1, device=device))
    for package in ("nf4fuse", "torch", "triton", "bitsandbytes", *_PEERS):
        facts[package] = "not installed"
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def usual_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which the single ops are timed."""
    if device.type == "cpu":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def _cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().split("\n\n")[0].splitlines() if path.exists() else []
    info = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if "model name" not in info:
        return platform.processor() or platform.machine()
    return f"{info['model name']} (family {info.get('cpu family')}, model {info.get('model')})"
