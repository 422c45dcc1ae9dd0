"""A miniature model on the engine's own steps: some prompts at once, and then their decoding."""

import functools
import warnings

import torch
from torch import Tensor

from .. import backends
from ..backends.cases import Case
from ..backends.description import Description, Positions
from ..backends.program import (
    HIDDEN,
    LOGITS,
    PAGE_TOKENS,
    Angles,
    Attention,
    Gather,
    Op,
    PagedState,
    Projection,
)
from ..backends.projection import Norm, Segment, qkv_segments, whole_segment
from ..engine.paged.compiled import CompiledModel
from ..engine.paged.pages import pages_for
from ..engine.paged.pool import Pool
from ..engine.paged.trial import run_steps
from ..errors import FallbackWarning
from ..nf4 import NF4Weight

GRAPHED = "engine, as a CUDA graph"
_WIDTH = 128
_HEADS = 4
_KV_HEADS = 2
_HEAD_DIM = 64
_VOCABULARY = 96
# Each row's tokens in each step. The first row crosses a page's edge within a piece of its prompt,
# and another as it decodes.
_SHORT = [1, 2, 3, 1, 1, 9, 1, 1]
_STEPS = [PAGE_TOKENS - 1, *_SHORT], [PAGE_TOKENS, *_SHORT], *[[1] * 9] * 3
_ROWS = len(_STEPS[0])
_LENGTH = sum(counts[0] for counts in _STEPS)


def cases(device: torch.device, dtype: torch.dtype) -> list[Case]:
    model = _random_model(torch.empty(0, dtype=dtype, device=device))
    ids = torch.randint(_VOCABULARY, (_ROWS, _LENGTH)).tolist()
    eager = Case("engine, prefill and decode", functools.partial(_run, model, ids, False))
    graphed = Case(GRAPHED, functools.partial(_run, model, ids, True))
    return [eager, graphed] if has_graphs(device, dtype) else [eager]


def has_graphs(device: torch.device, dtype: torch.dtype) -> bool:
    backend = backends.find_unchecked(torch.empty(0, dtype=dtype, device=device))
    if isinstance(backend, str) or not backend.TRAITS.compiles:
        return False
    from ..kernels.graphs import graph_capturer

    return graph_capturer(device) is not None


def _random_model(like: Tensor) -> Description:
    """One block of Llama's kind."""

    def linear(N: int, K: int) -> Segment:
        weight = NF4Weight.quantize(torch.randn(N, K) / K**0.5)
        return whole_segment(weight.to(like.device), None)

    def norm() -> Norm:
        return Norm((0.5 + torch.rand(_WIDTH)).to(like), None, 1e-5)

    weights = [linear(heads * _HEAD_DIM, _WIDTH).weight for heads in (_HEADS, _KV_HEADS, _KV_HEADS)]
    segments = qkv_segments(weights, [None] * 3, _HEADS, _KV_HEADS, _HEAD_DIM, "concat", True)
    rotary = Angles("cos", "sin", interleaved=False)
    state = PagedState("keys and values", _KV_HEADS, _HEAD_DIM, None)
    ups = linear(192, _WIDTH), linear(192, _WIDTH)
    down = linear(_WIDTH, 192)
    block: list[Op] = [
        Projection(HIDDEN, tuple(segments), ("q",), norm(), rotary=rotary, cache=state),
        Attention("q", "heads", _HEADS, state, _HEAD_DIM**-0.5),
        Projection("heads", (linear(_WIDTH, _HEADS * _HEAD_DIM),), ("sum",), residual=HIDDEN),
        Projection("sum", ups, ("gate", "up"), norm()),
        Projection("up", (down,), (HIDDEN,), activation="silu", gate="gate", residual="sum"),
    ]
    # A small embedding, so that the logits come from the block and not from its residual.
    embedding, head = (torch.randn(2, _VOCABULARY, _WIDTH) / _WIDTH**0.5).to(like)
    start: list[Op] = [Gather(embedding, HIDDEN, "ids")]
    end: list[Op] = [Projection(HIDDEN, (whole_segment(head, None),), (LOGITS,), norm())]
    angles = 7 * torch.randn(_LENGTH, _HEAD_DIM // 2)
    positions = Positions({"cos": angles.cos().to(like), "sin": angles.sin().to(like)})
    return Description(like, _VOCABULARY, start, [block], end, lambda length: positions, {})


def _run(
    model: Description, ids: list[list[int]], graphs: bool, backend: backends.Backend
) -> Tensor:
    """The logits of every step. A graph that the engine would give up is an error here."""
    pages = _ROWS + pages_for(_LENGTH)
    compiled = CompiledModel({None: model}, backend, _LENGTH, _LENGTH, graphs)
    compiled.allocate(_LENGTH, pages, pages)
    assert compiled.memory
    for cached in compiled.memory.pages_of(compiled.layout.tables[0])[:2]:
        cached.fill_(torch.nan)
    pool = Pool(compiled.layout, pages, compiled.copy_page)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        return torch.cat(run_steps(compiled, pool, ids, _STEPS))
