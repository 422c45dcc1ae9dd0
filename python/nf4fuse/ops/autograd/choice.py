"""The back end for a call, given what torch is doing around it."""

import torch
from torch import Tensor

from ... import backends
from ...backends import reference
from ...errors import warn_of_reference
from .. import compiled

Chosen = backends.Backend | compiled.Deferred


def choose(name: str | None, x: Tensor, unsupported: str | None) -> Chosen:
    """Picks a call's back end.

    With something unsupported it is the reference, every step of which torch can follow.
    """
    if torch.compiler.is_compiling():  # where a warning would break the graph
        return reference if unsupported else compiled.Deferred(name)
    backend = backends.choose(name, x)
    if unsupported and not backend.TRAITS.is_plain_torch:
        warn_of_reference(f"the kernels do not support {unsupported}")
        return reference
    return backend
