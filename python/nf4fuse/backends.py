"""Chooses the back end for a call."""

import functools
import warnings
from collections.abc import Callable

from torch import Tensor

from . import cpu, reference
from .errors import FallbackWarning
from .projection import Backend


def choose(name: str | None, x: Tensor) -> Backend:
    """The named back end or an error; with no name, the device's own or the reference."""
    if name is None:
        if x.is_cpu:
            return cpu
        found = _triton(x) if x.is_cuda else f"there are no kernels for device {x.device}"
        if isinstance(found, str):
            return fall_back(found)
        return found
    if name == "reference":
        return reference
    if name == "cpu":
        if not x.is_cpu:
            raise ValueError(f"backend='cpu' needs CPU tensors, got x on device {x.device}")
        return cpu
    if name == "triton":
        found = _triton(x)
        if isinstance(found, str):
            raise RuntimeError(f"backend='triton' cannot run: {found}")
        return found
    raise ValueError(f"backend must be 'triton', 'cpu', 'reference' or None, got {name!r}")


def fall_back(reason: str) -> Backend:
    warnings.warn(f"nf4fuse uses its slow reference code: {reason}", FallbackWarning, stacklevel=1)
    return reference


def describe(x: Tensor) -> str:
    """What runs by default for such an input, for people to read."""
    if x.is_cpu:
        return f"cpu ({cpu.instruction_set()})"
    return "reference" if choose(None, x) is reference else "triton"


def _triton(x: Tensor) -> Backend | str:
    """The Triton back end, or why it cannot take x."""
    found = _import_triton()
    if isinstance(found, str):
        return found
    launch, why_unsupported = found
    return why_unsupported(x) or launch


@functools.cache
def _import_triton() -> tuple[Backend, Callable[[Tensor], str | None]] | str:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        return f"Triton is missing ({error}); pip install triton"
    from .kernels import launch, target

    return launch, target.why_unsupported
