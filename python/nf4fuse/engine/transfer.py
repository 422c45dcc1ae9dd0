"""Copies between the host and a GPU that do not wait for it, so that a step waits only once."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_host(tensor: Tensor) -> Tensor:
    """The copy may be read after `wait`."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
