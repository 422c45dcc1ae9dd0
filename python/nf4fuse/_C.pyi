from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from .backends.attention import AttentionOptions
from .backends.backward import Gradients, Linear, Sequences
from .backends.delta_net import DeltaRule
from .backends.experts import Mixture, MixtureGradients, Routing, Stack
from .backends.projection import Norm, Prologue, Rotary, Segment
from .nf4 import NF4Weight

class Program:
    def __init__(
        self, ops: tuple[object, ...], inputs: tuple[str, ...], outputs: tuple[str, ...], /
    ) -> None: ...
    def reread_pages(self) -> None: ...
    def run(
        self,
        inputs: tuple[Tensor, ...],
        outputs: tuple[Tensor, ...],
        threads: int,
        winograd: bool,
        /,
    ) -> None: ...

class Screen:
    def __init__(
        self, weight: Tensor, bias: Tensor | None, cap: float, threads: int, /
    ) -> None: ...
    def bound(self, x: Tensor, out: Tensor, threads: int, /) -> None: ...
    def sample(
        self, x: Tensor, bounds: Tensor, words: np.ndarray, threads: int, /
    ) -> np.ndarray: ...

class Plan:
    # Each read makes a new list.
    order: list[int]
    starts: list[int]
    padded_tokens: int
    def __init__(self, lengths: np.ndarray, size: int, budget: int, multiple: int, /) -> None: ...
    def fill(
        self,
        prompts: tuple[object, ...],
        convert: Callable[[int], list[int]],
        largest: int,
        pad_id: int,
        left: bool,
        threads: int,
        /,
    ) -> tuple[np.ndarray, ...]: ...

def introduce(tensor_class: type[Tensor], /) -> None: ...
def use_pool(address: int, /) -> None: ...
def project(
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    outs: Sequence[Tensor],
    threads: int,
    winograd: bool,
    /,
) -> None: ...
def project_experts(
    x: Tensor, stack: Stack, choices: Tensor, out: Tensor, threads: int, winograd: bool, /
) -> None: ...
def dequantize(weight: NF4Weight, out: Tensor, threads: int, /) -> None: ...
def quantize(
    values: Tensor, blocksize: int, packed: Tensor, absmax: Tensor, threads: int, /
) -> None: ...
def sample(logits: Tensor, words: np.ndarray, threads: int, /) -> np.ndarray: ...
def attend(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor, threads: int, /
) -> None: ...
def project_backward(
    x: Tensor,
    prologue: Prologue,
    linears: Sequence[Linear],
    out: Gradients,
    threads: int,
    winograd: bool,
    /,
) -> None: ...
def mix_backward(
    x: Tensor,
    op: Mixture,
    routing: Routing,
    grad: Tensor,
    out: MixtureGradients,
    threads: int,
    winograd: bool,
    /,
) -> None: ...
def norm_backward(x: Tensor, norm: Norm, grad: Tensor, out: Tensor, threads: int, /) -> None: ...
def rotary_backward(grad: Tensor, rotary: Rotary, out: Tensor, threads: int, /) -> None: ...
def attend_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    sequences: Sequences | None,
    grad: Tensor,
    outs: tuple[Tensor, ...],
    threads: int,
    /,
) -> None: ...
def recur_backward(
    rule: DeltaRule,
    inputs: Sequence[Tensor],
    starts: Tensor,
    grad: Tensor,
    outs: Sequence[Tensor],
    threads: int,
) -> None: ...
def snapshot(objects: tuple[object, ...], ignored: tuple[str, ...], /) -> list[object]: ...
def matches(
    objects: tuple[object, ...], ignored: tuple[str, ...], snapshot: list[object], /
) -> bool: ...
def getenv(name: str, /) -> str | None: ...
def layouts(tensors: tuple[Tensor, ...], caches: tuple[Tensor, ...], /) -> bytes: ...
def placement(tensors: tuple[Tensor, ...], storages: tuple[object, ...], /) -> bytes: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def prefers_winograd() -> bool: ...
