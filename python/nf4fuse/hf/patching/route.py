"""Chooses how a patched module runs a call."""

import enum
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks import FLOAT_DTYPES
from ...torch_compat import active_transform, is_any_autocast_on
from ..description.layers import autocast_dtype
from ..description.precision import precision_of
from ..families.record import Arguments
from ..gate import backend_for
from .prepared import forget, prepared

_log = logging.getLogger("nf4fuse.route")


class Route(enum.Enum):
    # Ops that were described once. Each call checks that nothing has changed since.
    PREPARED = "prepared"
    # The same ops one by one, each with its backward pass. They also take dropout and autocast.
    STEPWISE = "stepwise"
    # The public ops, on what the module holds now. torch.compile and transforms can follow them.
    CHECKED = "checked"
    # The stock class's forward. Its patched children choose their own routes.
    STOCK = "stock"


class Choice(NamedTuple):
    route: Route
    reason: str | None = None  # why it is no faster one
    program: Any = None  # of the first two routes


def choose(module: Any, x: Tensor, arguments: Arguments, rotates: bool = False) -> Choice:
    """The fastest route that computes what stock would, for a call on x with those arguments."""
    found = _program(module, x, arguments, rotates)
    if not isinstance(found, str):
        return found
    reason = module.why_not_checked(x, arguments) if module.has_checked_route else found
    choice = Choice(Route.STOCK, reason) if reason else Choice(Route.CHECKED, found)
    if not torch.compiler.is_compiling():
        name = module.stock_class.__name__
        _log.debug("a %s takes the %s route: %s", name, choice.route.value, choice.reason)
    return choice


def _program(module: Any, x: Tensor, arguments: Arguments, rotates: bool) -> Choice | str:
    """One of the routes that run described ops; or, as a string, why this call may take neither."""
    if torch.compiler.is_compiling():  # which would guard on the kept ops
        return "it is being compiled"
    if transform := active_transform():
        return f"{transform} follows the call"
    is_stepwise = torch.is_grad_enabled()
    if is_stepwise and not module.has_stepwise_route:
        forget(module)  # training may replace the weights
        return "autograd follows the call"
    if x.ndim != 3 or x.dtype not in FLOAT_DTYPES or 0 in x.shape:
        return "its input is no batch of tokens in 16 or 32 bits"
    if (backend := backend_for(x)) is None:
        return "there are no kernels for its input"
    autocast = autocast_dtype(x.device) if is_any_autocast_on() else None
    is_stepwise |= module.has_stepwise_route and autocast is not None

    if not is_stepwise:
        program = prepared(module, x, backend, rotates)
        if not isinstance(program, str):
            return module.why_not_described(program, arguments) or Choice(
                Route.PREPARED, None, program
            )
        if not (module.training and module.has_stepwise_route):  # or it may be LoRAs' dropout
            return program
    precision = precision_of(x, backend, autocast)
    if isinstance(precision, str):
        return f"it {precision}"
    program = prepared(module, x, backend, rotates, precision)
    if isinstance(program, str):
        return program
    return module.why_not_described(program, arguments) or Choice(Route.STEPWISE, None, program)
