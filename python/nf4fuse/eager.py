"""Keeps torch.compile out of code that reads real pointers and storage sizes."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")


def never_traced(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, applied only when needed: it imports Dynamo and slows each call."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if torch.compiler.is_compiling():
            result: _R = torch.compiler.disable(function)(*args, **kwargs)
            return result
        return function(*args, **kwargs)

    return call
