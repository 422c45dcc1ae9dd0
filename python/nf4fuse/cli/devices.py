"""The device that a command runs on."""

import argparse
import os

import torch


def checked_device(text: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=(text == "cuda" and gpu_of_this_rank()) or text)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"cannot use device {text!r}: {reason}") from error
    return probe.device


def gpu_of_this_rank() -> torch.device | None:
    if "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        return None
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_device(device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    detail = torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} threads"
    return f"{device} ({detail})"
