"""Chooses the back end for a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from . import cpu, reference
from .eager import is_traced
from .errors import warn_of_reference
from .nf4 import NF4Weight
from .projection import Prologue, Rotary, Segment
from .scoring import Scoring


class Backend(Protocol):
    """A module with these functions. Outputs are strided, and have the input's dtype."""

    def project(
        self,
        x: Tensor,
        segments: Sequence[Segment],
        rotary: Rotary | None,
        outs: Sequence[Tensor],
        prologue: Prologue | None = None,
    ) -> None:
        """Fills an output for each segment from x: [B, T, K]."""

    def dequantize(self, weight: NF4Weight, dtype: torch.dtype) -> Tensor:
        """The bits of `weight.dequantize(dtype)`."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor) -> None:
        """Fills an output of q's shape."""


def choose(name: str | None, x: Tensor) -> Backend:
    """The named back end or an error; with no name, the device's own or the reference."""
    if name is None:
        if x.is_cpu:
            return cpu
        found = _triton(x) if x.is_cuda else f"there are no kernels for device {x.device}"
        if isinstance(found, str):
            warn_of_reference(found)
            return reference
        return found
    if name == "reference":
        return reference
    if name == "cpu":
        if not x.is_cpu:
            raise ValueError(f"backend='cpu' needs CPU tensors, got x on device {x.device}")
        return cpu
    check_name(name)
    found = _triton(x)
    if isinstance(found, str):
        raise RuntimeError(f"backend='triton' cannot run: {found}")
    return found


def check_name(name: object) -> None:
    if name not in ("triton", "cpu", "reference", None):
        raise ValueError(f"backend must be 'triton', 'cpu', 'reference' or None, got {name!r}")


def is_direct(x: Tensor) -> bool:
    """Whether a call goes to the CPU kernels, with torch not watching.

    A small call takes longer to check in Python than to compute. The binding checks all that safety
    needs, so such a call may leave that to it.
    """
    if not x.is_cpu or torch.is_grad_enabled() or is_traced():
        return False
    return choose(None, x) is cpu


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
    backend, why_unsupported = found
    return why_unsupported(x) or backend


@functools.cache
def _import_triton() -> tuple[Backend, Callable[[Tensor], str | None]] | str:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        return f"Triton is missing ({error}); pip install triton"
    from .kernels import backend, target

    return backend, target.why_unsupported
