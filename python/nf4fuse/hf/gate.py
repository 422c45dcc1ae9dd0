"""Whether a patched module may use our kernels. Where it may not, it runs its stock code."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from .. import backends
from ..backends import trust

_WANTS_STOCK = ContextVar("wants_stock", default=False)


@contextlib.contextmanager
def as_stock() -> Iterator[None]:
    """Makes this thread's calls of patched models run stock code. Other threads see no change."""
    token = _WANTS_STOCK.set(True)
    try:
        yield
    finally:
        _WANTS_STOCK.reset(token)


def wants_stock() -> bool:
    return _WANTS_STOCK.get()


def backend_for(x: Tensor) -> backends.Backend | None:
    """The back end for input like x, if the module may use our kernels.

    None means stock code, which unlike the reference is no slower than an unpatched model.
    """
    if _WANTS_STOCK.get():
        return None
    if isinstance(found := backends.find(None, x), str):
        trust.warn_once(found)
        return None
    return found


def has_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    return backend_for(torch.empty(0, dtype=dtype, device=device)) is not None
