"""The C++ back end. The binding reads these tuples by position, and checks every tensor itself."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _C, threads
from .errors import allocate
from .nf4 import NF4Weight
from .projection import Block, Prologue, Rotary, Segment
from .scoring import Scoring, checked_length

_C.introduce(Tensor)
INSTRUCTION_SETS = _C.instruction_sets()  # those that this CPU runs, best first
WINOGRAD = _C.has_spare_adders()
instruction_set = _C.instruction_set  # the best, or the one that NF4FUSE_ISA names


def project(
    x: Tensor,
    segments: Sequence[Segment],
    rotary: Rotary | None,
    outs: Sequence[Tensor],
    prologue: Prologue | None = None,
) -> None:
    """A segment of one head may also have an output of [B, T, head_dim], or a float weight."""
    # Params4bit's __torch_function__ would cost more than a small product does.
    with torch._C.DisableTorchFunctionSubclass():
        _C.project(x, segments, rotary, outs, prologue, threads.count(), WINOGRAD)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    out = allocate(weight.packed.new_empty(0, dtype=dtype), weight.shape, (weight.shape[1], 1))
    _C.dequantize(weight, out, threads.count())
    return out


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor) -> None:
    if type(scoring.length) is not int:
        scoring = scoring._replace(length=checked_length(scoring.length, k.shape[2]))
    _C.attend(q, k, v, scoring, out, threads.count())


def run_block(
    x: Tensor, block: Block, rotary: Rotary, k: Tensor, v: Tensor, start: int, scoring: Scoring
) -> Tensor:
    """The block's output. Its keys and values go into k and v, from token `start` on.

    The rotary tables are transformers' own, with every angle twice: slicing them takes too long.
    """
    _, T, K = shape = x.shape
    out = allocate(x, shape, (T * K, K, 1))
    with torch._C.DisableTorchFunctionSubclass():
        _C.run_block(x, block, rotary, k, v, start, scoring, out, threads.count(), WINOGRAD)
    return out
