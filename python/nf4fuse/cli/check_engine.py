"""A miniature model on the engine's own steps: some prompts at once, and then their decoding."""

import functools
import warnings

import torch
from torch import Tensor

from .. import backends
from ..backends.cases import Case
from ..backends.program import PAGE_TOKENS, Angles, Gather, Op, Projection
from ..backends.projection import Norm, Segment, qkv_segments, whole_segment
from ..engine.paged import step
from ..engine.paged.pool import Layout, Pool, pages_for
from ..errors import FallbackWarning
from ..hf.decoders import Alibi
from ..hf.describe import Block, Layer
from ..nf4 import NF4Weight

GRAPHED = "engine, as a CUDA graph"
_WIDTH, _HEADS, _KV_HEADS, _HEAD_DIM, _VOCABULARY = 128, 4, 2, 64, 96
# Each row's tokens in each step. The first row crosses a page's edge within a piece of its prompt,
# and another as it decodes.
_SHORT = [1, 2, 3, 1, 1, 9, 1, 1]
_STEPS = [PAGE_TOKENS - 1, *_SHORT], [PAGE_TOKENS, *_SHORT], *[[1] * 9] * 3
_ROWS, _LENGTH = len(_STEPS[0]), sum(counts[0] for counts in _STEPS)


def cases(device: torch.device, dtype: torch.dtype) -> list[Case]:
    model = _Model(torch.empty(0, dtype=dtype, device=device))
    eager = Case("engine, prefill and decode", functools.partial(_run, model, False))
    graphed = Case(GRAPHED, functools.partial(_run, model, True))
    return [eager, graphed] if has_graphs(device, dtype) else [eager]


def has_graphs(device: torch.device, dtype: torch.dtype) -> bool:
    if backends.describe(torch.empty(0, dtype=dtype, device=device), checked=False) != "triton":
        return False
    from ..engine.paged.graphs import graph_capturer

    return graph_capturer(device) is not None


class _Model:
    """One block of Llama's kind, with random weights."""

    def __init__(self, like: Tensor) -> None:
        def linear(N: int, K: int) -> Segment:
            weight = NF4Weight.quantize(torch.randn(N, K) / K**0.5)
            return whole_segment(weight.to(like.device), None)

        def norm() -> Norm:
            return Norm((0.5 + torch.rand(_WIDTH)).to(like), None, 1e-5)

        heads = _HEADS, _KV_HEADS, _KV_HEADS
        weights = [linear(count * _HEAD_DIM, _WIDTH).weight for count in heads]
        segments = qkv_segments(weights, [None] * 3, _HEADS, _KV_HEADS, _HEAD_DIM, "concat", True)
        rotary = Angles("cos", "sin", interleaved=False)
        qkv = Projection("x", tuple(segments), ("q", "k", "v"), norm(), rotary=rotary)
        ups, down = (linear(192, _WIDTH), linear(192, _WIDTH)), (linear(_WIDTH, 192),)
        rest: list[Op] = [
            Projection("heads", (linear(_WIDTH, _HEADS * _HEAD_DIM),), ("h",), residual="x"),
            Projection("h", ups, ("gate", "up"), norm()),
            Projection("up", down, ("x",), activation="silu", gate="gate", residual="h"),
        ]
        # A small embedding, so that the logits come from the block and not from its residual.
        embedding, head = (torch.randn(2, _VOCABULARY, _WIDTH) / _WIDTH**0.5).to(like)
        self.like, self.vocabulary = like, _VOCABULARY
        self.start: list[Op] = [Gather(embedding, "x", "ids")]
        self.layers = [Layer(Block(None, qkv, rest), _HEAD_DIM**-0.5, None, None)]
        self.end: list[Op] = [Projection("x", (whole_segment(head, None),), ("logits",), norm())]
        angles = 7 * torch.randn(_LENGTH, _HEAD_DIM // 2)
        self.rotary = {"cos": angles.cos().to(like), "sin": angles.sin().to(like)}
        self.ids: list[list[int]] = torch.randint(_VOCABULARY, (_ROWS, _LENGTH)).tolist()

    def alibi(self, length: int) -> Alibi:
        return Alibi()


def _run(model: _Model, graphs: bool, backend: backends.Backend) -> Tensor:
    """The logits of every step. A graph that the engine would give up is an error here."""
    pool = Pool(Layout([None], _KV_HEADS, _HEAD_DIM, model.like), _ROWS + pages_for(_LENGTH))
    for cached in pool.pages_of(0)[:2]:
        cached.fill_(torch.nan)
    runner = step.build(model, backend, pool, model.rotary, _LENGTH, pages_for(_LENGTH), graphs)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        return torch.cat(step.run_steps(runner, pool, model.ids, _STEPS))
