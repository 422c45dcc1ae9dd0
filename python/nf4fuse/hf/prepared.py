"""A patched module's prepared ops, kept for as long as nothing that they came from changes.

Describing a block takes longer than running a small one does. So the result stays in the module,
beside a snapshot of every attribute, hook and tensor's place that went into it.
"""

import sys
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import _C, bnb
from ..errors import FLOAT_DTYPES
from ..torch_compat import (
    active_transform,
    global_hook_tables,
    parameters_of,
    tables_of,
    without_subclasses,
)
from .describe import stock_forward
from .gate import backend_for
from .layers import Layers, UnsupportedError
from .reasons import is_offloaded

KEY = sys.intern("_nf4fuse_plan")  # in the module's __dict__. Older pickles have it, with None.

Ops = TypeVar("Ops")


def may_prepare(module: nn.Module, x: Tensor) -> bool:
    """Whether a call may take the prepared route: nothing needs to see its steps."""
    if torch.compiler.is_compiling():  # which would guard on the kept ops
        return False
    if torch.is_grad_enabled() or active_transform():
        forget(module)  # training may replace the weights
        return False
    return x.ndim == 3 and x.dtype in FLOAT_DTYPES and 0 not in x.shape


def forget(module: nn.Module) -> None:
    module.__dict__.pop(KEY, None)


def prepared(
    module: nn.Module, x: Tensor, prepare: Callable[..., Ops], *arguments: Hashable
) -> Ops | None:
    """What `prepare(module, layers, backend, *arguments)` gives, or None if that is unsupported."""
    if (backend := backend_for(x)) is None:
        return None
    state = module.__dict__
    kept, key = state.get(KEY), (id(state), backend, x.dtype, x.device)  # a copy has another id
    results = kept.results if kept is not None and kept.key == key and kept.holds() else {}
    if (request := (prepare, arguments)) not in results:
        forget(module)
        if any(map(is_offloaded, module.modules())):  # its weights must be free to go
            return None
        try:
            found = prepare(module, Layers(x.dtype, x.device), backend, *arguments)
        except UnsupportedError:
            found = None
        results = results | {request: found}
        state[KEY] = _Kept(module, key, results, x.device)
    ops: Ops | None = results[request]
    return ops


class _Kept:
    def __init__(
        self, module: nn.Module, key: object, results: dict[Any, Any], device: torch.device
    ) -> None:
        self.key, self.results = key, results
        watched: list[object] = [*global_hook_tables(), *getattr(module, "replaces", ())]
        tensors: list[Tensor] = []
        for part in module.modules():
            state = vars(part)
            watched += [part, state, *tables_of(part), *stock_forward(part)]
            tensors += [t for t in parameters_of(part).values() if t is not None]
            if bnb.is_adapter(part):  # PEFT edits its settings in place
                watched += [v for v in state.values() if type(v) in (dict, list)]
            for weight in parameters_of(part).values():
                if quant_state := getattr(weight, "quant_state", None):
                    holders = weight, quant_state, quant_state.state2
                    watched += [vars(holder) for holder in holders if holder is not None]
                    tensors += bnb.tensors_of(weight)[1:]
        configs = [vars(part).get("config") for part in module.modules()]
        watched += {id(c): vars(c) for c in configs if hasattr(c, "__dict__")}.values()
        self._watched = tuple(watched)
        self._snapshot = _C.snapshot(self._watched, KEY)
        tensors = tensors if any(results.values()) else []  # or they may be of any kind
        with without_subclasses():
            self._tensors = tuple(t for t in tensors if t.device == device)
            self._storages = tuple(t.untyped_storage() for t in self._tensors)
        self._placement = _C.placement(self._tensors, self._storages)

    def holds(self) -> bool:
        if not _C.matches(self._watched, KEY, self._snapshot):
            return False
        return _C.placement(self._tensors, self._storages) == self._placement

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the module makes its own
