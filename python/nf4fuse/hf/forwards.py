"""Sees through the forwards that trainers put around a whole model's own.

TRL's and ours only take further kinds of calls, and accelerate's turn autocast on and widen the
outputs.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_TRLS = "trl.trainer.utils", "_fused_forward"
_OURS = "nf4fuse.training.forward", "forward_with_loss"
# By a function's module and name, the variable of its closure that it calls.
_WRAPPERS = {
    _TRLS: "original_forward",
    _OURS: "wrapped",
    ("accelerate.utils.operations", "forward"): "model_forward",
    ("torch.amp.autocast_mode", "decorate_autocast"): "func",
}
_WIDENER = "accelerate.utils.operations", "ConvertOutputsToFp32"


def wraps_class_forward(module: nn.Module) -> bool:
    """Whether it is a whole model, whose own forward gives the logits of its class's."""
    # PEFT's wrapper has only the second, if its config names no task.
    marks = "prepare_inputs_for_generation", "active_peft_config"
    if not any(hasattr(type(module), name) for name in marks):
        return False
    *_, innermost = _functions(module)
    function = type(module).forward
    # accelerate's `unwrap_model` takes transformers' own decorators off too.
    return inspect.unwrap(function, stop=lambda each: each is innermost) is innermost


def autocast_in_forward(module: nn.Module) -> torch.dtype | None:
    """The dtype of the autocast that its own forward turns on, if any."""
    for function in _functions(module) if "forward" in vars(module) else ():
        if autocast := _closure(function).get("autocast_instance"):
            dtype: torch.dtype = autocast.fast_dtype
            return dtype
    return None


def settings_of_trl(module: nn.Module) -> dict[str, Any] | None:
    """The variables of the forward that TRL has given it, if any."""
    found = (function for function in _functions(module) if _name_of(function) == _TRLS)
    return next(map(_closure, found), None)


def has_our_loss(module: nn.Module) -> bool:
    return _OURS in map(_name_of, _functions(module))


def remove_our_loss(module: nn.Module) -> None:
    """Within another wrapper it stays, and leaves every call of a stock model to that model."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    if _name_of(function) == _OURS:
        wrapped = _closure(function)["wrapped"]
        module.forward = wrapped.__get__(module) if _closure(function)["is_method"] else wrapped


def _name_of(function: Any) -> tuple[str, str]:
    """Its own module and name, which functools.wraps does not change."""
    if not inspect.isfunction(function):
        return "", ""
    return function.__globals__["__name__"], function.__code__.co_name


def _functions(module: nn.Module) -> Iterator[Any]:
    """Its forward, and each function that a known wrapper calls, from the outside in."""
    forward: Any = module.forward
    while forward is not None:
        is_its_method = getattr(forward, "__self__", None) is module
        function = forward.__func__ if is_its_method else forward
        yield function
        if (type(function).__module__, type(function).__name__) == _WIDENER:
            forward = function.model_forward
        elif inspect.isfunction(function):
            forward = _closure(function).get(_WRAPPERS.get(_name_of(function), ""))
        else:
            return


def _closure(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
