"""The kernels read and write through pointers, which none of torch's tracers can follow."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad

_P = ParamSpec("_P")
_R = TypeVar("_R")
_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY


def never_traced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, applied only when needed: it imports Dynamo and slows each call."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if torch.compiler.is_compiling():
            result: _R = torch.compiler.disable(function)(*args, **kwargs)
            return result
        return function(*args, **kwargs)

    return call


def active_transform() -> str | None:
    """The name of one that needs to see every operation, if any is running."""
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch._C._is_tracing() or torch._C._get_dispatch_mode(_MAKE_FX) is not None:
        return "tracing"
    return None
