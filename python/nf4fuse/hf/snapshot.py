"""Tells whether anything that a module's ops came from has changed since."""

import sys
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from .. import _C, bnb
from ..torch_compat import (
    buffers_of,
    global_hook_tables,
    parameters_of,
    tables_of,
    without_subclasses,
)
from .reasons import stock_forward

# Where modules keep what a snapshot guards. Pickles have these keys, with None.
PLAN = sys.intern("_nf4fuse_plan")
SLOT = sys.intern("_nf4fuse_slot")
_ROPE_DELTAS = sys.intern("rope_deltas")  # Qwen-VL sets it in every call of `generate`
_IGNORED = PLAN, SLOT, _ROPE_DELTAS  # keys are compared by their addresses


class Snapshot:
    """Every attribute and hook of some modules, and where their weights lie.

    It compares objects by identity, in one native call. Ops read a weight's values where they lie,
    so those may change. It holds no reference to the first module, which may therefore keep it.

    Args:
        modules: the root, and then its parts.
        device: of the weights that ops read. None if there are no ops, as they may be of any kind.
        others: further objects to watch, of the kinds that csrc/snapshot.h names.
    """

    def __init__(
        self, modules: Sequence[nn.Module], device: torch.device | None, others: Iterable[object]
    ) -> None:
        root, *parts = modules
        watched: list[object] = [*global_hook_tables(), *others]
        for part in parts:
            watched += [part, vars(part)]
        watched += {pair for module in modules for pair in stock_forward(module)}
        watched += _config_tables(modules)
        tensors: list[Tensor] = []
        for module in modules:
            watched += tables_of(module)
            if bnb.is_adapter(module):
                watched += _containers(vars(module))  # PEFT edits its settings in place
            for weight in (*parameters_of(module).values(), *buffers_of(module).values()):
                if weight is not None:
                    tensors.append(weight)
                if state := getattr(weight, "quant_state", None):
                    holders = weight, state, state.state2
                    watched += [vars(holder) for holder in holders if holder is not None]
                    tensors += bnb.tensors_of(weight)[1:]
        self._watched = tuple(watched)
        self._of_root = _C.snapshot((root, vars(root)), _IGNORED)
        self._of_watched = _C.snapshot(self._watched, _IGNORED)
        with without_subclasses():
            self._tensors = tuple(tensor for tensor in tensors if tensor.device == device)
            self._storages = tuple(tensor.untyped_storage() for tensor in self._tensors)
        self._placement = _C.placement(self._tensors, self._storages)

    def holds(self, root: nn.Module) -> bool:
        return (
            _C.matches((root, root.__dict__), _IGNORED, self._of_root)
            and _C.matches(self._watched, _IGNORED, self._of_watched)
            and _C.placement(self._tensors, self._storages) == self._placement
        )


def _config_tables(modules: Sequence[nn.Module]) -> list[object]:
    configs = [vars(module).get("config") for module in modules]
    tables = {id(config): vars(config) for config in configs if hasattr(config, "__dict__")}
    return [each for table in tables.values() for each in (table, *_containers(table))]


def _containers(table: dict[str, object]) -> list[object]:
    return [value for value in list(table.values()) if type(value) in (dict, list)]
