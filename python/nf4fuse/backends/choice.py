"""Chooses the back end for a call."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .. import _C
from ..errors import warn_of_reference
from ..nf4 import NF4Weight
from . import cpu, reference
from .attention import AttentionOptions
from .experts import Stack
from .program import Op, Program
from .projection import Rotary, Segment

_VARIABLE = "NF4FUSE_BACKEND"


class Backend(Protocol):
    """A module with these functions. Outputs are strided, and have the input's dtype."""

    def project(
        self, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None, outs: Sequence[Tensor]
    ) -> None:
        """Fills an output for each segment from x: [B, T, K]."""

    def project_experts(self, x: Tensor, stack: Stack, choices: Tensor, out: Tensor) -> None:
        """Fills [pairs, N], which starts as zeros, from x: [tokens, K]. Choices are int32."""

    def dequantize(self, weight: NF4Weight, dtype: torch.dtype) -> Tensor:
        """The bits of `weight.dequantize(dtype)`."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor
    ) -> None:
        """Fills an output of q's shape."""

    def prepare(self, ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]) -> Program:
        """Makes the ops ready to run many times, on tensors that are bound to those names."""


def choose(name: str | None, x: Tensor) -> Backend:
    """The named back end or an error; with no name, the device's own or the reference."""
    found = find(name, x)
    if isinstance(found, str):
        warn_of_reference(found)
        return reference
    return found


def find(name: str | None, x: Tensor) -> Backend | str:
    """As `choose`, but where the device has no back end of its own, it gives the reason."""
    source = "backend"
    if name is None:
        source, name = _VARIABLE, _C.getenv(_VARIABLE) or None  # os.environ takes eight calls
    if name is None:
        if x.is_cpu:
            return cpu
        return _triton(x) if x.is_cuda else f"there are no kernels for device {x.device}"
    if name == "reference":
        return reference
    if name == "cpu":
        if not x.is_cpu:
            raise ValueError(f"{source}='cpu' needs CPU tensors, got x on device {x.device}")
        return cpu
    check_name(name, source)
    found = _triton(x)
    if isinstance(found, str):
        raise RuntimeError(f"{source}='triton' cannot run: {found}")
    return found


def check_name(name: object, source: str = "backend") -> None:
    if name not in ("triton", "cpu", "reference", None):
        raise ValueError(f"{source} must be 'triton', 'cpu', 'reference' or None, got {name!r}")


def describe(x: Tensor) -> str:
    """What runs by default for such an input, for people to read."""
    backend = choose(None, x)
    if backend is cpu:
        return f"cpu ({cpu.instruction_set()})"
    return "reference" if backend is reference else "triton"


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
    from ..kernels import backend, target

    return backend, target.why_unsupported
