"""A patched module's described ops, kept for as long as nothing that they came from changes.

Describing a block takes longer than running a small one does. So the result stays in the module,
beside a snapshot.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ...backends import Backend
from ...torch_compat import backward_hook_tables
from ..description.layers import LayerReader
from ..description.precision import Precision
from ..reasons import UnsupportedError, is_offloaded
from ..snapshot import PLAN, Snapshot
from .maker import Maker


class _Kept(NamedTuple):
    key: object
    result: Any
    snapshot: Snapshot


class _Plans(dict[bool, _Kept]):
    """A module's programs, by whether they are stepwise. Reentrant checkpointing needs both."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module makes its own


def prepared(
    module: Any, x: Tensor, backend: Backend, rotates: bool, precision: Precision | None = None
) -> Any:
    """What the module's `prepare` gives for input like x; or, as a string, why it cannot.

    With a precision, its ops run step by step.
    """
    state = module.__dict__
    is_stepwise = precision is not None
    key = id(state), backend, x.dtype, x.device, rotates, precision  # a shallow copy has another id
    plans = state.get(PLAN) or _Plans()
    if kept := plans.get(is_stepwise):
        if kept.key == key and kept.snapshot.holds(module):
            return kept.result
        plans = _Plans()
        forget(module)
    modules = list(module.modules())
    if any(map(is_offloaded, modules)):  # its weights must be free to go
        return "it is offloaded"
    watched = list(module.replaces)
    layers = LayerReader(x.dtype, x.device, backend.TRAITS.widest_head)
    if precision is not None:
        watched += backward_hook_tables(modules)
        layers = precision.reader(x, backend)
    device = None
    try:
        result = module.prepare(layers, Maker(backend, precision), rotates)
        device = x.device
    except UnsupportedError as error:
        result = str(error)
    state[PLAN] = _Plans(
        {**plans, is_stepwise: _Kept(key, result, Snapshot(modules, device, watched))}
    )
    return result


def forget(module: nn.Module) -> None:
    module.__dict__.pop(PLAN, None)
