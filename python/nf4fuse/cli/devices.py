"""The device that a command runs on."""

import argparse

import torch

from ..distributed.world import gpu_of_this_rank


def checked_device(text: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=(text == "cuda" and gpu_of_this_rank()) or text)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot use device {text!r}: {reason}") from error
    return probe.device


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return gpu_of_this_rank() or torch.device("cuda", 0)


def describe_device(device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    detail = torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} threads"
    return f"{device} ({detail})"
