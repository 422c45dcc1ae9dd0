"""Describes a block as ops. It is the only place that knows the order of a block's steps."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..backends.attention import WIDEST_GPU_HEAD
from ..backends.program import AllReduce, Angles, Mixture, Normalize, Op, Projection, Scale
from ..backends.projection import Norm, Segment, qkv_segments, whole_segment
from ..torch_compat import children_of
from . import reasons
from .decoders import Decoder, Wiring
from .families import Family
from .layers import Layers, UnsupportedError, refuse_if
from .reasons import class_name, stock_class
from .shares import Share, share_of


class Block(NamedTuple):
    """The ops on either side of attention. What runs between them depends on the cache."""

    attention: Any  # the module
    qkv: Projection  # from "x" to "q", "k" and "v"
    rest: list[Op]  # from "x" and "heads" to the next "x"


class Layer(NamedTuple):
    """A block, and how it attends."""

    block: Block
    scale: float
    softcap: float | None
    window: int | None
    query_factors: str | None = None  # the name of their table


def describe_block(block: Any, layers: Layers, rotary: tuple[str, str] | None) -> Block:
    """Lists a block's ops. `rotary` has the names of cos and sin. See `check_unwatched` too."""
    row: Decoder = block.decoder
    wiring, attention, mlp = row.wiring(block), child(block, row.attention), child(block, row.mlp)
    prefix = f"{stock_class(type(block)).__module__}.{row.prefix}"
    is_mixture = bool(row.renormalizes) and class_name(mlp) == f"{prefix}SparseMoeBlock"
    _check_class(attention, f"{prefix}Attention")
    if not is_mixture:
        _check_class(mlp, f"{prefix}MLP")
    if not hasattr(attention, "family"):
        raise UnsupportedError(attention, "is not patched")
    family: Family = attention.family
    if reason := attention.why_code_differs() or (family.why_not and family.why_not(attention)):
        raise UnsupportedError(attention, f"runs stock code: {reason}")

    if layers.device.type == "cuda" and getattr(attention, family.head_dim) > WIDEST_GPU_HEAD:
        raise UnsupportedError(attention, f"has heads of over {WIDEST_GPU_HEAD}")

    first_norm = _norm(block, wiring.before_attention, layers)
    qkv = describe_qkv(attention, layers, rotary)._replace(norm=first_norm)
    out = Projection("heads", (layers.linear(child(attention, family.out)),), ())
    add = functools.partial(_add, wiring=wiring, share=share_of(block))
    ops = add(out, "x", "h", first_norm, _norm(block, wiring.after_attention, layers))

    second_norm = _norm(block, wiring.before_mlp, layers)
    if is_mixture:
        assert second_norm
        ops += [Normalize("h", "normed", second_norm), *_describe_mixture(mlp, row, prefix, layers)]
        return Block(attention, qkv, ops)
    up, down = _describe_mlp(mlp, row, layers)
    ops.append(up._replace(x="x" if wiring.is_parallel else "h", norm=second_norm))
    ops += add(down, "h", "x", second_norm, _norm(block, wiring.after_mlp, layers))
    return Block(attention, qkv, ops)


def describe_qkv(module: Any, layers: Layers, rotary: tuple[str, str] | None) -> Projection:
    family: Family = module.family
    linears = [layers.linear(child(module, name)) for name in family.qkv]
    weights, biases = [each.weight for each in linears], [each.bias for each in linears]
    heads = count_heads(module, family, [weight.shape[0] for weight in weights])
    segments = qkv_segments(weights, biases, *heads, family.layout, rotary is not None)
    norms = [layers.norm(child(module, n)) for n in family.norms if hasattr(module, n)] + [None] * 3
    segments = [
        segment._replace(loras=linears[i % len(linears)].loras, clip=clip_of(module), norm=norms[i])
        for i, segment in enumerate(segments)
    ]
    if sum(s.heads * s.head_dim for s in segments) != sum(w.shape[0] for w in weights) or (
        segments[0].heads % (segments[1].heads or -1)
        or any(s.norm and len(s.norm.weight) != norm_width(family, s) for s in segments)
    ):
        raise UnsupportedError(module, "has layers that do not match its heads")
    angles = Angles(*rotary, family.interleaved, family.doubled) if rotary else None
    return Projection("x", tuple(segments), ("q", "k", "v"), rotary=angles)


def count_heads(module: Any, family: Family, rows: Sequence[int]) -> tuple[int, int, int]:
    """The query heads, the kv heads and their size, from the rows of one weight or of three."""
    D = getattr(module, family.head_dim)
    if len(rows) == 3:
        return rows[0] // D, rows[1] // D, D
    group = module.__dict__.get("num_key_value_groups", 1)
    G = rows[0] // (D * (group + 2))
    return G * group, G, D


def norm_width(family: Family, segment: Segment) -> int:
    return segment.head_dim * (segment.heads if family.normalises_all_heads else 1)


def clip_of(module: Any) -> float | None:
    clip = getattr(module, module.family.clip) if module.family.clip else None
    return min(clip, 1e30) if clip else None


def check_unwatched(modules: Iterable[nn.Module]) -> None:
    """Ops stand in for these modules, which are then never called."""
    for module in modules:
        # transformers leaves hooks on blocks, attention and routers.
        kind = type(module)
        is_captured = hasattr(kind, "why_code_differs") or kind.__name__.endswith("TopKRouter")
        refuse_if(module, reasons.why_watched(module, is_captured) or reasons.why_random(module))
        if reason := reasons.why_replaced(stock_forward(module)):
            raise UnsupportedError(module, f"runs other code: {reason}")
        for name, part in children_of(module).items():
            if "drop" not in name:
                continue
            parts = part.values() if isinstance(part, nn.ModuleDict) else [part]
            if any(type(p) not in (nn.Dropout, nn.Identity) for p in parts):
                raise UnsupportedError(part, reasons.unknown(part))


def stock_forward(module: nn.Module) -> list[tuple[Any, str]]:
    """Its class and the name of its forward, if that is transformers' code."""
    kind = stock_class(type(module))
    return [(kind, "forward")] if kind.__module__.startswith("transformers.") else []


def child(module: nn.Module, name: str) -> Any:
    if (found := children_of(module).get(name)) is None:
        raise UnsupportedError(module, f"has no module {name}")
    return found


def _check_class(module: nn.Module, name: str) -> None:
    kind = vars(type(module)).get("float_class")  # of NF4 experts
    if name != (f"{kind.__module__}.{kind.__name__}" if kind else class_name(module)):
        raise UnsupportedError(module, reasons.unknown(module))


def _norm(block: Any, name: str | None, layers: Layers) -> Norm | None:
    return None if name is None else layers.norm(child(block, name))


def _describe_mlp(mlp: Any, row: Decoder, layers: Layers) -> tuple[Projection, Projection]:
    ups: list[Segment] = [layers.linear(child(mlp, name)) for name in row.up]
    if row.is_gated and len(ups) == 1:
        gate = ups[0]._replace(head_dim=ups[0].head_dim // 2)
        ups = [gate, gate._replace(first_row=gate.head_dim)]
    down = Projection(
        "up",
        (layers.linear(child(mlp, row.down)),),
        (),
        activation=layers.activation(child(mlp, row.activation)),
        gate="gate" if row.is_gated else None,
    )
    return Projection("", tuple(ups), ("gate", "up") if row.is_gated else ("up",)), down


def _describe_mixture(mlp: Any, row: Decoder, prefix: str, layers: Layers) -> list[Op]:
    """The ops of a mixture of experts, from "normed" and "h" to "x"."""
    assert row.renormalizes
    router, experts = child(mlp, "gate"), child(mlp, "experts")
    _check_class(router, f"{prefix}TopKRouter")
    _check_class(experts, f"{prefix}Experts")
    gate_up, down = layers.stack(experts, "gate_up_proj"), layers.stack(experts, "down_proj")
    (E, K), width = layers.weight(router).shape, down.weight.shape[1]
    shapes = tuple(gate_up.weight.shape), tuple(down.weight.shape), gate_up.experts, down.experts
    if shapes != ((E * 2 * width, K), (E * K, width), E, E) or not 0 < router.top_k <= E:
        raise UnsupportedError(mlp, "has experts that do not match its router")
    settings = layers.activation(child(experts, "act_fn")), router.top_k, row.renormalizes(router)
    return [
        Projection("normed", (whole_segment(layers.weight(router), None),), ("router",)),
        Mixture("normed", "router", "h", "x", gate_up, down, *settings),
    ]


def _add(
    last: Projection, residual: str, out: str, before: Norm | None, after: Norm | None,
    wiring: Wiring, share: Share | None,
) -> list[Op]:  # fmt: skip
    """The ops that end a branch: its last projection, any norm after that, and the residual."""

    def project(out: str, residual: str | None = None) -> list[Op]:
        if share is None:
            return [last._replace(outs=(out,), residual=residual)]
        (segment,) = last.segments
        own = segment._replace(bias=None) if share.group.rank else segment  # the sum has it once
        term = last._replace(segments=(own,), outs=("term",), is_partial=True)
        return [term, AllReduce("term", out, last.x, share.group.add_up, residual)]

    if before and wiring.residual_is_normed:
        return [Normalize(residual, "normed", before), *project(out, "normed")]
    if after:
        return [*project("branch"), Normalize("branch", out, after, residual)]
    if wiring.branch_scale != 1:
        scale = Scale("branch", out, float(wiring.branch_scale), residual=residual)
        return [*project("branch"), scale]
    return project(out, residual)
