"""Turns the steps of a family's function into ops.

An op does several steps at once: a norm is the prologue of the projection that reads it, and a
residual is added by the op before it. So a step gives a Value that is not written yet, and the
step that reads it decides how.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from ...backends.program import (
    HIDDEN,
    AllReduce,
    Angles,
    Attention,
    Gather,
    Normalize,
    Op,
    PagedState,
    Projection,
    Scale,
)
from ...backends.projection import Norm, Segment
from ...distributed.share import Share, share_of
from ..families.record import Family
from ..families.registry import family_of
from ..reasons import UnsupportedError, child, class_name, reading, unknown
from .attention import function_of, read_qkv, softcap_of
from .experts import read_experts, read_router
from .layers import LayerReader

QUERY_FACTORS = "factors of the queries"  # the name of their table


class Place(NamedTuple):
    """What a block's ops need to know of the model around it."""

    rotary_tables: tuple[str, str] | None = None  # the names of cos and sin, if it rotates
    state: str = "keys and values"  # the name of what its attention keeps
    window: int | None = None


@dataclass(eq=False)
class Value:
    name: str | None = None  # once an op writes it
    # Until then: adds the ops that write it, given that name and the name of any residual.
    write: Callable[[str, str | None], None] | None = None
    norm_of: "tuple[Value, Norm] | None" = None


def describe_block(block: Any, layers: LayerReader, place: Place) -> list[Op]:
    """The ops of a patched block, from HIDDEN to HIDDEN. See `check_unwatched` too."""
    builder = OpBuilder(block.family, layers, place, share_of(block))
    with reading(block):
        return builder.finish(block.family.block(builder, block, Value(HIDDEN)))


class OpBuilder:
    """The Builder of families/builder.py that collects ops."""

    def __init__(
        self, family: Family, layers: LayerReader, place: Place, share: Share | None = None
    ) -> None:
        self.ops: list[Op] = []
        self._family = family
        self._layers = layers
        self._place = place
        self._share = share
        self._uses = Counter[str]()  # of each stem of a name

    def finish(self, x: Value) -> list[Op]:
        """The ops, of which the last writes x as HIDDEN."""
        name = self._written(x)
        *ops, last = self.ops
        if isinstance(last, Projection):
            assert last.outs == (name,)
            return [*ops, last._replace(outs=(HIDDEN,))]
        assert last.out == name
        return [*ops, last._replace(out=HIDDEN)]

    def embed(self, module: Any, scale: float = 1.0) -> Value:
        kind = type(module)
        if kind.__name__.endswith("ScaledWordEmbedding") and family_of(kind):
            scale *= float(module.embed_scale.to(self._layers.dtype))
        elif kind is not nn.Embedding or module.max_norm is not None:
            raise UnsupportedError(module, unknown(module))
        if self._layers.trains and (module.scale_grad_by_freq or module.sparse):
            raise UnsupportedError(module, "has scale_grad_by_freq or sparse gradients")
        table = self._layers.weight(module)
        self.ops.append(Gather(table, "embedded", "ids", float(scale), module.padding_idx))
        return Value("embedded")

    def norm(self, module: nn.Module, x: Value) -> Value:
        norm = self._layers.norm(module)

        def write(out: str, residual: str | None) -> None:
            self.ops.append(Normalize(self._written(x), out, norm, residual))

        return Value(write=write, norm_of=(x, norm))

    def attend(self, module: Any, x: Value) -> Value:
        q, query_heads, state = self.qkv(module, x)
        parts = self._family.attention
        heads = self._new_name("heads")
        self.ops.append(
            Attention(
                q,
                heads,
                heads=query_heads,
                cache=state,
                scale=getattr(module, parts.scale),
                window=self._place.window,
                softcap=softcap_of(module, function_of(module)),
            )
        )
        last = Projection(heads, (self._layers.linear(child(module, parts.out)),), ())
        return Value(write=lambda out, residual: self._end_branch(last, out, residual))

    def qkv(self, module: Any, x: Value) -> tuple[str, int, PagedState]:
        """The ops before attention. Gives the queries' name and heads, and the keys' place."""
        self._check_attention(module)
        rotary = self._family.rotary
        tables = self._place.rotary_tables
        segments = read_qkv(module, self._layers, rotates=tables is not None)
        queries, keys, _ = segments
        state = PagedState(self._place.state, keys.heads, keys.head_dim, self._place.window)
        angles = Angles(*tables, rotary.interleaved, rotary.doubled) if rotary and tables else None
        q = self._new_name("q")
        self.ops.append(self._projection(x, segments, [q])._replace(rotary=angles, cache=state))
        if not (rotary and rotary.query_factors):
            return q, queries.heads, state
        scaled = self._new_name("q")
        self.ops.append(Scale(q, scaled, factors=QUERY_FACTORS))
        return scaled, queries.heads, state

    def mlp(
        self,
        module: nn.Module,
        x: Value,
        *,
        up: nn.Module,
        activation: nn.Module,
        down: nn.Module,
        gate: nn.Module | None = None,
    ) -> Value:
        if not (family_of(type(module)) is self._family and class_name(module).endswith("MLP")):
            raise UnsupportedError(module, unknown(module))
        if gate is up:
            whole = self._layers.linear(up)
            half = whole._replace(head_dim=whole.head_dim // 2)
            segments = [half, half._replace(first_row=half.head_dim)]
        else:
            segments = [self._layers.linear(layer) for layer in (gate, up) if layer is not None]
        up_name = self._new_name("up")
        gate_name = None if gate is None else self._new_name("gate")
        last = Projection(
            up_name,
            (self._layers.linear(down),),
            (),
            activation=self._layers.activation(activation),
            gate=gate_name,
        )

        def write(out: str, residual: str | None) -> None:
            outs = [gate_name, up_name] if gate_name else [up_name]
            self.ops.append(self._projection(x, segments, outs))
            self._end_branch(last, out, residual)

        return Value(write=write)

    def experts(self, module: nn.Module, x: Value, *, renormalizes: bool) -> Value:
        self._check_class(module, "SparseMoeBlock")
        routing, router = read_router(child(module, "gate"), self._family, self._layers)
        experts = child(module, "experts")
        op = read_experts(experts, self._family, self._layers, routing, router.top_k, renormalizes)

        def write(out: str, residual: str | None) -> None:
            tokens = self._written(x)
            logits = self._new_name("router")
            self.ops.append(Projection(tokens, (routing,), (logits,)))
            self.ops.append(op._replace(x=tokens, logits=logits, residual=residual, out=out))

        return Value(write=write)

    def scale(self, x: Value, factor: float) -> Value:
        def write(out: str, residual: str | None) -> None:
            self.ops.append(Scale(self._written(x), out, float(factor), residual=residual))

        return x if factor == 1 else Value(write=write)

    def add(self, residual: Value, branch: Value) -> Value:
        assert branch.write, "a branch has an op to add the residual in"
        out = self._new_name("sum")
        branch.write(out, self._written(residual))
        return Value(out)

    def _written(self, x: Value) -> str:
        """The value's name. If no op writes it yet, one is added."""
        if x.name is None:
            assert x.write
            x.name = self._new_name("normed" if x.norm_of else "branch")
            x.write(x.name, None)
        return x.name

    def _new_name(self, stem: str) -> str:
        """Every block has the same names, and so the same scratch memory."""
        self._uses[stem] += 1
        return stem if self._uses[stem] == 1 else f"{stem} {self._uses[stem]}"

    def _projection(self, x: Value, segments: list[Segment], outs: list[str]) -> Projection:
        source, norm = x.norm_of or (x, None)
        return Projection(self._written(source), tuple(segments), tuple(outs), norm)

    def _end_branch(self, last: Projection, out: str, residual: str | None) -> None:
        """Adds a branch's last projection. On a split model, each rank has one term of it."""
        if self._share is None:
            self.ops.append(last._replace(outs=(out,), residual=residual))
            return
        group = self._share.group
        (segment,) = last.segments
        if group.rank:  # the sum has the bias once
            segment = segment._replace(bias=None)
        self.ops.append(last._replace(segments=(segment,), outs=("term",), is_partial=True))
        self.ops.append(AllReduce("term", out, last.x, group.all_reduce, residual))

    def _check_attention(self, module: Any) -> None:
        self._check_class(module, "Attention")
        if not hasattr(module, "family"):
            raise UnsupportedError(module, "is not patched")
        parts = self._family.attention
        if reason := module.why_code_differs() or parts.why_not(module):
            raise UnsupportedError(module, f"runs stock code: {reason}")
        widest = self._layers.widest_head
        if widest and getattr(module, parts.head_dim) > widest:
            raise UnsupportedError(module, f"has heads of over {widest}")

    def _check_class(self, module: Any, suffix: str) -> Any:
        """Gives the module back, if it has the family's class of that name."""
        floats = vars(type(module)).get("float_class")  # of NF4 experts
        found = f"{floats.__module__}.{floats.__name__}" if floats else class_name(module)
        if found != f"{self._family.home}.{self._family.prefix}{suffix}":
            raise UnsupportedError(module, unknown(module))
        return module
