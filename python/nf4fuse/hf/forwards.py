"""Sees through the forwards that trainers put around a whole model's own.

TRL's only takes a further argument, and accelerate's turn autocast on and widen the outputs.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

# By a function's module and name, the variable of its closure that it calls.
_WRAPPERS = {
    ("trl.trainer.utils", "_fused_forward"): "original_forward",
    ("accelerate.utils.operations", "forward"): "model_forward",
    ("torch.amp.autocast_mode", "decorate_autocast"): "func",
}
_WIDENER = "accelerate.utils.operations", "ConvertOutputsToFp32"


def wraps_class_forward(module: nn.Module) -> bool:
    """Whether it is a whole model, whose own forward gives the logits of its class's."""
    if not hasattr(type(module), "prepare_inputs_for_generation"):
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
            name = _WRAPPERS.get((function.__globals__["__name__"], function.__code__.co_name), "")
            forward = _closure(function).get(name)
        else:
            return


def _closure(function: Any) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
