"""Chooses how a patched module runs a call."""

import enum
import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...checks import FLOAT_DTYPES
from ...torch_compat import active_transform, is_any_autocast_on
from ..families.record import Arguments
from ..gate import backend_for
from .prepared import forget, prepared

_log = logging.getLogger("nf4fuse.route")


class Route(enum.Enum):
    # Ops that were described once. Each call checks that nothing has changed since.
    PREPARED = "prepared"
    # The public ops, on what the module holds now. Autograd and torch.compile can follow them.
    CHECKED = "checked"
    # The stock class's forward. Its patched children choose their own routes.
    STOCK = "stock"


class Choice(NamedTuple):
    route: Route
    reason: str | None = None  # why it is no faster one
    program: Any = None  # of the prepared route


def choose(module: Any, x: Tensor, arguments: Arguments, rotates: bool = False) -> Choice:
    """The fastest route that computes what stock would, for a call on x with those arguments."""
    found = _program(module, x, arguments, rotates)
    if not isinstance(found, str):
        return Choice(Route.PREPARED, program=found)
    reason = module.why_not_checked(x, arguments) if module.has_checked_route else found
    choice = Choice(Route.STOCK, reason) if reason else Choice(Route.CHECKED, found)
    if not torch.compiler.is_compiling():
        name = module.stock_class.__name__
        _log.debug("a %s takes the %s route: %s", name, choice.route.value, choice.reason)
    return choice


def _program(module: Any, x: Tensor, arguments: Arguments, rotates: bool) -> Any:
    """The prepared route's program; or, as a string, why this call may not take it."""
    if torch.compiler.is_compiling():  # which would guard on the kept ops
        return "it is being compiled"
    if torch.is_grad_enabled() or active_transform():
        forget(module)  # training may replace the weights
        return "autograd or a transform follows the call"
    if x.ndim != 3 or x.dtype not in FLOAT_DTYPES or 0 in x.shape:
        return "its input is no batch of tokens in 16 or 32 bits"
    if not module.is_prepared_under_autocast and is_any_autocast_on():
        return "it is called under autocast"
    if (backend := backend_for(x)) is None:
        return "there are no kernels for its input"
    program = prepared(module, x, backend, rotates)
    if isinstance(program, str):
        return program
    return module.why_not_prepared(program, x, arguments) or program
