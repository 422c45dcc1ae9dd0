"""Lets pickles of earlier releases find the classes whose modules have moved since."""

import functools
import importlib
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED = {
    "nf4fuse.hf.modules": "nf4fuse.hf.patching.modules",
    "nf4fuse.inference": "nf4fuse.engine",
    "nf4fuse.inference.api": "nf4fuse.engine.api",
    "nf4fuse.inference.scores": "nf4fuse.engine.api",
}


class MovedModules(MetaPathFinder, Loader):
    """Imports an old name as a module that looks its attributes up in the new one."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        moved = importlib.import_module(_MOVED[module.__name__])
        vars(module)["__getattr__"] = functools.partial(getattr, moved)
