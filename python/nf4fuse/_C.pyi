from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from .nf4 import NF4Weight
from .projection import Block, Prologue, Rotary, Segment
from .scoring import Scoring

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
    prologue: Prologue | None,
    threads: int,
    winograd: bool,
    /,
) -> None: ...
def dequantize(weight: NF4Weight, out: Tensor, threads: int, /) -> None: ...
def attend(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor, threads: int, /
) -> None: ...
def run_block(
    x: Tensor,
    block: Block,
    rotary: Rotary,
    k: Tensor,
    v: Tensor,
    start: int,
    scoring: Scoring,
    out: Tensor,
    threads: int,
    winograd: bool,
    /,
) -> None: ...
def snapshot(objects: tuple[object, ...], /) -> list[object]: ...
def matches(objects: tuple[object, ...], snapshot: list[object], /) -> bool: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def has_spare_adders() -> bool: ...
