from collections.abc import Sequence

from torch import Tensor

from .nf4 import NF4Weight
from .projection import Rotary, Segment
from .scoring import Scoring

def introduce(tensor_class: type[Tensor], /) -> None: ...
def project(
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    outs: Sequence[Tensor],
    threads: int,
    winograd: bool,
    /,
) -> None: ...
def dequantize(weight: NF4Weight, out: Tensor, threads: int, /) -> None: ...
def attend(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor, threads: int, /
) -> None: ...
def instruction_set() -> str: ...
def instruction_sets() -> list[str]: ...
def has_spare_adders() -> bool: ...
