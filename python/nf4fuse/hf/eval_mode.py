"""Turns dropout off for as long as any thread needs that."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

_lock = threading.Lock()
_callers = Counter[nn.Module]()  # of each module that was in training mode


@contextlib.contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    with _lock:
        training = [module for module in modules if module.training or module in _callers]
        for module in training:
            module.training = False
            _callers[module] += 1
    try:
        yield
    finally:
        with _lock:
            for module in training:
                _callers[module] -= 1
                if not _callers[module]:
                    del _callers[module]
                    module.training = True
