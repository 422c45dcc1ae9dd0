"""What torch is doing around a call. The kernels use pointers, which no tracer can follow."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd import forward_ad

_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY


def active_transform() -> str | None:
    """The name of one that needs to see every operation. torch.compile gets registered ops."""
    if torch.compiler.is_compiling():
        return None
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch._C._is_tracing() or torch._C._get_dispatch_mode(_MAKE_FX) is not None:
        return "tracing"
    return None


def is_traced() -> bool:
    """Whether torch.compile or a transform is following the call."""
    return torch.compiler.is_compiling() or active_transform() is not None


def learns(tensors: Iterable[Tensor | None]) -> bool:
    """Whether autograd would record an operation on these."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The kernels compute in x's dtype whatever autocast says, so their torch twins must too."""
    # torch 2.11 cannot compile the question.
    if device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
