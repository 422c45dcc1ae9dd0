"""Chooses the back end for a call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .. import _C
from ..errors import warn_of_reference
from ..nf4 import NF4Weight
from . import cpu, reference, trust
from .attention import AttentionOptions
from .backward import Gradients, Linear, Sequences
from .delta_net import DeltaRule
from .experts import Mixture, MixtureGradients, Routing, Stack
from .program import Op, Program
from .projection import Norm, Prologue, Rotary, Segment
from .sampler import Draw
from .step import Step, StepSpec
from .traits import Traits

_VARIABLE = "NF4FUSE_BACKEND"


class Backend(Protocol):
    """A module with these functions. Outputs are strided, and have the input's dtype."""

    TRAITS: Traits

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

    def project_backward(
        self, x: Tensor, prologue: Prologue, linears: Sequence[Linear], out: Gradients
    ) -> None:
        """Fills a projection's gradients. x is read only for a prologue or a LoRA."""

    def mix_backward(
        self, x: Tensor, op: Mixture, routing: Routing, grad: Tensor, out: MixtureGradients
    ) -> None:
        """Fills the gradients of NF4 experts.

        x, which is contiguous, and `grad` are [tokens, K].
        """

    def norm_backward(self, x: Tensor, norm: Norm, grad: Tensor, out: Tensor) -> None:
        """Fills x's gradient, which is contiguous. All three are [B, T, the norm's width]."""

    def rotary_backward(self, grad: Tensor, rotary: Rotary, out: Tensor) -> None:
        """Turns a gradient back. Both are [B, heads, T, head_dim]."""

    def attend_backward(
        self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, grad: Tensor,
        sequences: Sequences | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        """The gradients of q, k and v, in their dtype or float32. `options.length` is all keys."""

    def recur_backward(
        self, grad: Tensor, rule: DeltaRule, inputs: Sequence[Tensor], sequences: Sequences
    ) -> list[Tensor]:
        """The gradient of each input of a DeltaNet. Its tokens are the sequences' keys."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """An int64 token for each draw, from logits of [slots, vocabulary]."""

    def run(
        self, ops: Sequence[Op], inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
    ) -> None:
        """Runs the ops once, and keeps nothing."""

    def prepare(self, ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]) -> Program:
        """Makes the ops ready to run many times, on tensors that are bound to those names."""

    def prepare_step(self, ops: Sequence[Op], spec: StepSpec, sibling: Step | None = None) -> Step:
        """Makes a model's ops ready. It may share scratch memory with a sibling that it made."""


def choose(name: str | None, x: Tensor) -> Backend:
    """The named back end or an error; with no name, the device's own or the reference."""
    found = find(name, x)
    if isinstance(found, str):
        warn_of_reference(found)
        return reference
    return found


def find(name: str | None, x: Tensor) -> Backend | str:
    """As `choose`, but where the device has no back end that may run, it gives the reason."""
    if name is not None:
        return _named(name, "backend", x)
    if name := _C.getenv(_VARIABLE):  # os.environ takes eight calls
        return _named(name, _VARIABLE, x)
    own = _own(x)
    return own if isinstance(own, str) else trust.why_not(own, x) or own


def find_unchecked(x: Tensor) -> Backend | str:
    """What `find` gives with no name, were every check to pass."""
    return _named(name, _VARIABLE, x) if (name := _C.getenv(_VARIABLE)) else _own(x)


def is_on_trial(x: Tensor) -> bool:
    """Whether x gets GPU kernels by default, which must first pass the checks of trust.py."""
    if _C.getenv(_VARIABLE):
        return False
    own = _own(x)
    return not isinstance(own, str) and own.TRAITS.is_on_trial


def _own(x: Tensor) -> Backend | str:
    if x.is_cpu:
        return cpu
    return _triton(x) if x.is_cuda else f"there are no kernels for device {x.device}"


def _named(name: str, source: str, x: Tensor) -> Backend:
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


def describe(x: Tensor, checked: bool = True) -> str:
    """What runs by default for such an input, for people to read."""
    backend = find(None, x) if checked else find_unchecked(x)
    name = (reference if isinstance(backend, str) else backend).TRAITS.name
    return f"{name} ({cpu.instruction_set()})" if name == "cpu" else name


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
        import triton
    except ImportError as error:
        return f"Triton is missing ({error}); pip install triton"
    try:
        from ..kernels import backend, target
    except (AttributeError, ImportError, TypeError) as error:
        cause = trust.summary(error)
        return (
            f"the kernels do not fit Triton {triton.__version__} ({cause}); {trust.HOW_TO_REPORT}"
        )
    return backend, target.why_unsupported
