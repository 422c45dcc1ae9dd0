"""A patched module's prepared ops, kept for as long as nothing that they came from changes.

Describing a block takes longer than running a small one does. So the result stays in the module,
beside a snapshot.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ...backends import Backend
from ..description.layers import LayerReader
from ..reasons import UnsupportedError, is_offloaded
from ..snapshot import PLAN, Snapshot


class _Kept(NamedTuple):
    key: object
    result: Any
    snapshot: Snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module makes its own


def prepared(module: Any, x: Tensor, backend: Backend, rotates: bool) -> Any:
    """What the module's `prepare` gives for input like x; or, as a string, why it cannot."""
    state = module.__dict__
    key = id(state), backend, x.dtype, x.device, rotates  # a shallow copy has another id
    kept = state.get(PLAN)
    if kept is not None and kept.key == key and kept.snapshot.holds(module):
        return kept.result
    forget(module)
    modules = list(module.modules())
    if any(map(is_offloaded, modules)):  # its weights must be free to go
        return "it is offloaded"
    layers = LayerReader(x.dtype, x.device, backend.TRAITS.widest_head)
    device = None
    try:
        result = module.prepare(layers, backend, rotates)
        device = x.device
    except UnsupportedError as error:
        result = str(error)
    state[PLAN] = _Kept(key, result, Snapshot(modules, device, module.replaces))
    return result


def forget(module: nn.Module) -> None:
    module.__dict__.pop(PLAN, None)
