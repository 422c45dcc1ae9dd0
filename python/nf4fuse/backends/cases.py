"""Small calls that reach every kernel on each of its routes, and their distance from the reference.

`nf4fuse check` runs them, and so does the first use of a GPU. A new kernel needs a case here.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..nf4 import NestedScales, NF4Weight
from ..positions import alibi_slopes
from . import reference
from .attention import AttentionOptions
from .backward import Gradients, Linear, Sequences
from .delta_net import DeltaNet, DeltaRule, StatePages
from .experts import ClampedGate, MixtureGradients, Routing, Stack
from .program import PAGE_TOKENS, Angles, Attention, Mixture, Normalize, Op, Pages, Projection
from .projection import LoRA, Norm, Prologue, Rotary, Segment, qkv_segments, whole_segment
from .sampler import Draw, edits_of

# RMS difference over the result's RMS. In 16 bits, each side has rounded a few times.
LIMITS = {torch.float32: 5e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# The last count of each size of tile, and one that goes to the vendor's matrix product.
_TOKEN_COUNTS = 1, 4, 8, 16, 32, 64, 128, 256, 300


class Case(NamedTuple):
    name: str
    run: Callable[[Any], Tensor]  # takes a back end


@torch.no_grad()
def difference(case: Case, backend: Any) -> float:
    """The relative error of a back end's result, against the reference's.

    NaN if a result has one, as it does wherever a kernel has stored nothing.
    """
    ours = case.run(backend).float()
    exact = case.run(reference).float()
    return float((ours - exact).norm() / exact.norm())


def rounding_of(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype whose limit holds. Users may let torch's own float32 products round, as to TF32."""
    settings: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    coarser = {"tf32": torch.float16, "bf16": torch.bfloat16}
    return coarser.get(settings.matmul.fp32_precision, dtype) if dtype is torch.float32 else dtype


def every_case(device: torch.device, dtype: torch.dtype) -> list[Case]:
    make = _Inputs(device, dtype)
    groups = (
        _products,
        _blocks,
        _experts,
        _attention,
        _paged,
        _recurrent,
        _sampling,
        _backward,
        _attention_backward,
    )
    return [case for group in groups for case in group(make)]


class _Inputs:
    """Seeded random arguments. They leave torch's own generator as it is."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.like = torch.empty(0, dtype=dtype, device=device)
        self._generator = torch.Generator("cpu").manual_seed(0)

    def floats(self, *shape: int) -> Tensor:
        return self._normal(*shape).to(self.like)

    def indices(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.like.device)

    def weight(self, N: int, K: int, nested: bool = False) -> NF4Weight:
        weight = NF4Weight.quantize(self._normal(N, K) / K**0.5)
        if nested:
            size = weight.absmax.mean()
            blocks = len(weight.absmax)
            groups = size * self._normal(-(-blocks // 256)).sigmoid()
            scales = NestedScales(groups, self._normal(256).sigmoid(), size / 2)
            codes = (255 * self._normal(blocks).sigmoid()).byte()
            weight = NF4Weight(weight.packed, codes, (N, K), _nested=scales)
        return weight.to(self.like.device)

    def linear(self, N: int, K: int, nested: bool = False) -> Segment:
        return whole_segment(self.weight(N, K, nested), self.floats(N) / 4)

    def norm(self, width: int, centers: bool = False) -> Norm:
        bias = self.floats(width) if centers else None
        return Norm(1 + self.floats(width) / 4, bias, 1e-5, centers=centers)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")


def _products(make: _Inputs) -> Iterator[Case]:
    for number, tokens in enumerate(_TOKEN_COUNTS):
        K = 1024 if tokens <= 8 else 512 if tokens <= 64 else 128
        nested = number % 2 == 1
        weights = [make.weight(heads * 32, K, nested) for heads in (2, 1, 1)]
        segments = qkv_segments(weights, [None] * 3, 2, 1, 32, "concat", rotates=True)
        angles = 7 * make.floats(1, tokens, 16)
        rotary = Rotary(angles.cos(), angles.sin(), interleaved=tokens == 8)
        name = f"Q, K, V, {tokens} x {K}{', nested scales' * nested}"
        yield Case(name, functools.partial(_project, make.floats(1, tokens, K), segments, rotary))
    # Long rows are split among programs, and odd ones have a kernel of their own.
    for tokens, K, nested in ((1, 2048, True), (16, 1024, False), (64, 1024, False), (3, 35, True)):
        arguments = make.floats(1, tokens, K), [make.linear(40, K, nested)], None
        name = f"linear, {tokens} x {K}{', nested scales' * nested}"
        yield Case(name, functools.partial(_project, *arguments))
    segments = qkv_segments([make.weight(256, 256)], [make.floats(256)], 4, 2, 32, "grouped", False)
    norm = make.norm(32, centers=True)
    segments = [segment._replace(clip=2.0, norm=norm) for segment in segments]
    arguments = make.floats(2, 2, 256), segments, None
    yield Case("Q, K, V, grouped, clip, norms", functools.partial(_project, *arguments))
    weight = make.weight(96, 576, nested=True)
    yield Case("dequantize", lambda backend: backend.dequantize(weight, make.like.dtype))


def _blocks(make: _Inputs) -> Iterator[Case]:
    gate_and_up = make.linear(64, 128), make.linear(64, 128)
    mlp = [
        Projection("x", gate_and_up, ("gate", "up"), make.norm(128)),
        Projection("up", (make.linear(128, 64),), ("y",), None, "silu", "gate", residual="x"),
    ]
    for tokens in (1, 40):
        yield _program(f"gated MLP, {tokens} x 128", mlp, x=make.floats(1, tokens, 128))
    lora = LoRA(make.floats(4, 96) / 10, make.floats(64, 4), 0.5)
    dense = whole_segment(make.floats(96, 64) / 8, make.floats(96))
    ops: list[Op] = [
        Projection("x", (make.linear(64, 96)._replace(loras=(lora,)),), ("up",)),
        Projection("up", (dense,), ("branch",), activation="gelu"),
        Normalize("branch", "y", make.norm(96, centers=True), residual="x"),
    ]
    yield _program("LoRA, dense layer, LayerNorm", ops, x=make.floats(1, 3, 96))


def _experts(make: _Inputs) -> Iterator[Case]:
    nf4 = Stack(make.weight(3 * 128, 64, nested=True), 3), Stack(make.weight(3 * 64, 64), 3)
    dense = Stack(make.floats(3 * 32, 64) / 8, 3), Stack(make.floats(3 * 64, 16) / 4, 3)
    for name, stacks, tokens in (("", nf4, 1), ("", nf4, 40), ("dense ", dense, 3)):
        mixture = Mixture("x", "logits", "x", "y", *stacks, "silu", 2, True)
        inputs = {"x": 4 * make.floats(1, tokens, 64), "logits": make.floats(1, tokens, 3)}
        yield _program(f"{name}experts, {tokens} x 64", [mixture], **inputs)
    x = make.floats(3, 64)
    choices = make.indices([0, 2, 1, 0, 2, 1])

    def multiply(backend: Any) -> Tensor:
        backend.project_experts(x, nf4[0], choices, out := x.new_zeros(6, 128))
        return out

    yield Case("experts' product alone", multiply)

    gate_up, down = [_with_terms(make, stack) for stack in nf4]
    gate = ClampedGate(1.7, 1.5)
    full = Mixture("x", "logits", None, "y", gate_up, down, gate, 2, True, make.floats(3), True)
    inputs = {"x": x[None], "logits": make.floats(1, 3, 3)}
    yield _program("experts with biases, LoRAs and a clamped gate", [full], **inputs)
    # A value that rounds across a limit would change its gradient, so here there is none.
    smooth = full._replace(activation="silu")
    routing = Routing(choices.view(3, 2), make.floats(3, 2).float().sigmoid())
    run = functools.partial(_mix_backward, x, smooth, routing, make.floats(3, 64))
    yield Case("gradients, experts with LoRAs", run)


def _with_terms(make: _Inputs, stack: Stack) -> Stack:
    E = stack.experts
    lora = LoRA(make.floats(E * 4, 64) / 8, make.floats(stack.rows, 4 * E), 0.5)
    return stack._replace(bias=make.floats(E, stack.rows), loras=(lora,))


def _mix_backward(x: Tensor, op: Mixture, routing: Routing, grad: Tensor, backend: Any) -> Tensor:
    def blank(like: Tensor) -> Tensor:
        return torch.full_like(like, torch.nan)

    loras = [(blank(lora.down), blank(lora.up)) for lora in op.gate_up.loras + op.down.loras]
    out = MixtureGradients(blank(x), blank(routing.weights), loras)
    backend.mix_backward(x, op, routing, grad, out)
    outs = [out.x, out.weights, *[factor for pair in loras for factor in pair]]
    return torch.cat([each.flatten().float() for each in outs])


def _attention(make: _Inputs) -> Iterator[Case]:
    slopes = alibi_slopes(2).to(make.like.device)
    mask = make.floats(1, 1, 1, 100) > -1
    bias = make.floats(1, 2, 1, 100)
    extras = {"mask": mask, "bias": bias, "window": 60, "softcap": 3.0}
    settings: dict[str, Any]
    for name, T, S, D, settings in (
        ("decode", 1, 300, 128, {}),
        ("decode, ALiBi", 1, 300, 64, {"slopes": slopes}),
        ("prefill", 70, 70, 128, {}),
        ("heads of 512, sinks", 3, 40, 512, {"sinks": 2 + make.floats(2)}),
        ("mask, bias, window, softcap", 20, 100, 80, extras),
    ):
        q = make.floats(1, 2, T, D)
        k, v = make.floats(2, 1, 1, S, D)
        options = AttentionOptions(D**-0.5, S, True, **settings)
        yield Case(f"attention, {name}", functools.partial(_attend, q, k, v, options))


def _paged(make: _Inputs) -> Iterator[Case]:
    """Two rows store their keys and attend. The first has two pages, in reverse order."""
    weights = [make.weight(heads * 64, 64) for heads in (2, 1, 1)]
    segments = tuple(qkv_segments(weights, [None] * 3, 2, 1, 64, "concat", rotates=True))
    tables = [[2, 0], [1, -1]]
    lengths = [PAGE_TOKENS + 9, 5]
    for name, counts in (("decode", [1, 1]), ("prefill", [20, 3])):
        keys, values = make.floats(2, 3, 1, PAGE_TOKENS, 64)
        slots = [
            table[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for table, length, count in zip(tables, lengths, counts, strict=True)
            for position in range(length - count, length)
        ]
        pages = Pages(keys, values, 0)
        angles = 7 * make.floats(1, len(slots), 32)
        ops: list[Op] = [
            Projection("x", segments, ("q",), rotary=Angles("cos", "sin", False), cache=pages),
            Attention("q", "heads", 2, pages, 0.125),
            Projection("heads", (whole_segment(make.weight(64, 128), None),), ("y",)),
        ]
        yield _program(
            f"paged attention, {name}",
            ops,
            x=make.floats(1, len(slots), 64),
            cos=angles.cos(),
            sin=angles.sin(),
            starts=make.indices([0, counts[0], len(slots)]),
            lengths=make.indices(lengths),
            tables=make.indices([tables]),
            slots=make.indices([slots]),
        )


def _recurrent(make: _Inputs) -> Iterator[Case]:
    """The first row goes on from a state. A second op then reads the states that both have left."""
    rule = DeltaRule(make.floats(48, 1, 4), make.floats(2) - 2, make.floats(2), 1, 8, 16)
    shapes = rule.state("")
    matrices = make.floats(3, *shapes.matrices).float()
    log = make.floats(3, *shapes.log)
    inputs = {
        name: make.floats(1, 4, width) for name, width in zip("qkxba", rule.widths, strict=True)
    }
    ops = [
        DeltaNet(tuple("qkxba"), "v", rule, StatePages(matrices, log, 0)),
        DeltaNet(tuple("qkvba"), "y", rule, StatePages(matrices, log, 1)),
    ]
    states = [[[0, -1], [1, 2], [1, 0], [1, 0]], [[1, 2], [-1, -1], [1, 0], [0, 0]]]
    inputs |= {"starts": make.indices([0, 3, 4]), "states": make.indices(states)}
    yield _program("Gated DeltaNet", ops, **inputs)


def _sampling(make: _Inputs) -> Iterator[Case]:
    logits = 2 * make.floats(2, 300)
    penalties = edits_of(range(0, 300, 3), 0.5, 1.3)
    draws = [
        Draw(1, edits=[penalties], allowed=np.arange(300) % 2 == 0),
        Draw(0, 3.0, min_p=0.3, key=2**63 + 1),
        Draw(0, 3.0, top_k=20, top_p=0.5, key=2),
        Draw(1, 3.0, top_p=0.2, key=3, edits=[penalties]),
    ]

    def marks(backend: Any) -> Tensor:
        return backend.sample(logits, draws)[:, None] == make.indices(range(300))  # type: ignore[no-any-return]

    yield Case("sampling", marks)


def _backward(make: _Inputs) -> Iterator[Case]:
    x, gate = make.floats(2, 1, 20, 96)
    lora = LoRA(make.floats(4, 96) / 10, make.floats(40, 4), 0.5, 0.25, make.indices([7]))
    linears = [
        Linear(make.weight(40, 96), (lora,), make.floats(1, 20, 40)),
        Linear(make.weight(64, 96, nested=True), (), make.floats(1, 20, 64)),
    ]
    for name, prologue in (
        ("norm", Prologue(make.norm(96, centers=True))),
        ("gate", Prologue(None, "silu", gate)),
    ):
        run = functools.partial(_project_backward, x, prologue, linears)
        yield Case(f"gradients, {name}, LoRA with dropout", run)
    grad = make.floats(2, 3, 2, 32).transpose(1, 2)
    angles = 7 * make.floats(1, 3, 12)

    def turn_back(backend: Any) -> Tensor:
        out = torch.full_like(grad, torch.nan)
        backend.rotary_backward(grad, Rotary(angles.cos(), angles.sin(), False), out)
        return out

    yield Case("gradients, rotary", turn_back)


def _attention_backward(make: _Inputs) -> Iterator[Case]:
    """The flat batch has two sequences, of which the second has keys before its queries."""
    starts = [0, 30, 70], [0, 30, 90]
    sequences = Sequences(*starts, *map(make.indices, starts))
    flat = {"slopes": alibi_slopes(2).to(make.like.device), "window": 40, "softcap": 3.0}
    flat["sinks"] = 2 + make.floats(2)
    masked = {"mask": make.floats(1, 1, 1, 90) > -1, "bias": make.floats(1, 2, 1, 90)}
    settings: dict[str, Any]
    for name, D, settings, cuts in (
        ("flat", 128, flat, sequences),
        ("mask, bias", 64, masked, None),
    ):
        q, grad = make.floats(2, 1, 2, 70, D)
        k, v = make.floats(2, 1, 1, 90, D)
        arguments = q, k, v, AttentionOptions(D**-0.5, 90, True, **settings), grad, cuts
        yield Case(f"gradients, attention, {name}", functools.partial(_attend_backward, arguments))


def _project_backward(x: Tensor, prologue: Prologue, linears: list[Linear], backend: Any) -> Tensor:
    likes = [x, *linears[0].loras[0][:2], *([] if prologue.gate is None else [x])]
    x_grad, down, up, *gate = outs = [torch.full_like(like, torch.nan) for like in likes]
    backend.project_backward(
        x, prologue, linears, Gradients(x_grad, next(iter(gate), None), [(down, up)])
    )
    return torch.cat([out.flatten() for out in outs])


def _attend_backward(arguments: tuple[Any, ...], backend: Any) -> Tensor:
    return torch.cat([grad.flatten().float() for grad in backend.attend_backward(*arguments)])


def _project(x: Tensor, segments: list[Segment], rotary: Rotary | None, backend: Any) -> Tensor:
    B, T, _ = x.shape
    outs = [x.new_full((B, each.heads, T, each.head_dim), torch.nan) for each in segments]
    backend.project(x, segments, rotary, outs)
    return torch.cat(outs, 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, backend: Any) -> Tensor:
    backend.attend(q, k, v, options, out := torch.full_like(q, torch.nan))
    return out


def _program(name: str, ops: Any, **inputs: Tensor) -> Case:
    """Its output is "y", of the shape of "x"."""

    def run(backend: Any) -> Tensor:
        y = torch.full_like(inputs["x"], torch.nan)
        backend.prepare(ops, list(inputs), ["y"]).run(tuple(inputs.values()), (y,))
        return y

    return Case(name, run)
