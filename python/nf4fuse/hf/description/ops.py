"""Turns the steps of a family's function into ops.

An op does several steps at once: a norm is the prologue of the projection that reads it, and a
residual is added by the op before it. So a step gives a Value that is not written yet, and the
step that reads it decides how.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...backends.delta_net import DeltaNet
from ...backends.program import (
    HIDDEN,
    LAYER_INPUT,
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
from ...distributed.share import share_of
from ..families.builder import Routing
from ..families.record import Family
from ..families.registry import family_of
from ..reasons import UnsupportedError, child, class_name, reading, unknown
from .attention import function_of, read_qkv, softcap_of
from .delta_net import read_gated_norm, read_inputs, read_rule
from .experts import read_experts, read_router
from .layers import LayerReader

QUERY_FACTORS = "factors of the queries"  # the name of their table


class Place(NamedTuple):
    """What a block's ops need to know of the model around it."""

    rotary_tables: tuple[str, str] | None = None  # the names of cos and sin, if it rotates
    state: str = "keys and values"  # the name of what it keeps between steps, or reads
    window: int | None = None


@dataclass(eq=False)
class Value:
    name: str | None = None  # once an op writes it
    # Until then: adds the ops that write it, given that name and the name of any residual.
    write: Callable[[str, str | None], None] | None = None
    norm_of: "tuple[Value, Norm] | None" = None
    product: Segment | None = None  # that gives it, if it is a linear layer's output


class Queries(NamedTuple):
    """What the ops before attention have written."""

    attention: Attention  # the op that reads them
    gate: str | None


def describe_block(block: Any, layers: LayerReader, place: Place) -> list[Op]:
    """The ops of a patched block, from HIDDEN to HIDDEN. See `check_unwatched` too."""
    builder = OpBuilder(block, block.family, layers, place)
    with reading(block):
        return builder.finish(block.family.block(builder, block, Value(HIDDEN)))


class OpBuilder:
    """The Builder of families/builder.py that collects ops."""

    def __init__(self, owner: nn.Module, family: Family, layers: LayerReader, place: Place) -> None:
        """`owner` is the module whose forward the steps stand for."""
        self._owner = owner
        self.ops: list[Op] = []
        self._family = family
        self._layers = layers
        self._place = place
        self._share = share_of(owner)
        self._uses = Counter[str]()  # of each stem of a name

    def finish(self, x: Value, out: str = HIDDEN) -> list[Op]:
        """The ops, of which the last writes x under that name."""
        name = self._written(x)
        *ops, last = self.ops
        if isinstance(last, Projection):
            assert last.outs == (name,)
            return [*ops, last._replace(outs=(out,))]
        assert last.out == name
        return [*ops, last._replace(out=out)]

    def expect(self, module: Any, suffix: str) -> Any:
        if class_name(module) != f"{self._family.home}.{self._family.prefix}{suffix}":
            raise UnsupportedError(module, unknown(module))
        return module

    def layer_input(self) -> Value:
        return Value(LAYER_INPUT)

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

    def norm(self, module: nn.Module, x: Value, weight: Tensor | None = None) -> Value:
        norm = self._layers.norm(module, weight)

        def write(out: str, residual: str | None) -> None:
            self.ops.append(Normalize(self._written(x), out, norm, residual))

        return Value(write=write, norm_of=(x, norm))

    def linear(
        self, module: nn.Module, x: Value, gate: Value | None = None, activation: Any = None
    ) -> Value:
        segment = self._layers.linear(module)
        function = None if gate is None else self._layers.activation(activation)

        def write(out: str, residual: str | None) -> None:
            if gate is None:
                op = self._projection(x, [segment], [out])
            else:
                names = self._written(x), self._written(gate)
                op = Projection(names[0], (segment,), (out,), activation=function, gate=names[1])
            self.ops.append(op._replace(residual=residual))

        return Value(write=write, product=segment)

    def attend(self, module: Any, x: Value) -> Value:
        attention, gate = self.qkv(module, x)
        self.ops.append(attention)
        out = self._layers.linear(child(module, self._family.attention.out))
        last = Projection(attention.out, (out,), (), activation=gate and "sigmoid", gate=gate)
        return Value(write=lambda out, residual: self._end_branch(last, out, residual))

    def qkv(self, module: Any, x: Value) -> Queries:
        """Adds the ops before attention."""
        self._check_attention(module)
        parts = self._family.attention
        rotary = self._family.rotary
        place = self._place
        segments = read_qkv(module, self._layers, rotates=place.rotary_tables is not None)
        queries = segments[0]
        is_shared = parts.reads_shared_keys(module)
        kv_heads = queries.heads // module.num_key_value_groups if is_shared else segments[-1].heads
        state = PagedState(place.state, kv_heads, queries.head_dim, place.window)
        q = self._new_name("q")
        gate = self._new_name("gate of heads") if parts.has_gate else None
        op = self._projection(x, segments, [q, gate] if gate else [q])
        if rotary and place.rotary_tables:
            op = op._replace(
                rotary=Angles(*place.rotary_tables, rotary.interleaved, rotary.doubled)
            )
        self.ops.append(op if is_shared else op._replace(cache=state))
        if rotary and rotary.query_factors:
            scaled = self._new_name("q")
            self.ops.append(Scale(q, scaled, factors=QUERY_FACTORS))
            q = scaled
        sinks = None
        if parts.sinks:
            sinks = self._layers.vector(module, getattr(module, parts.sinks), queries.heads)
        attention = Attention(
            q,
            self._new_name("heads"),
            heads=queries.heads,
            cache=state,
            scale=getattr(module, parts.scale),
            window=place.window,
            softcap=softcap_of(module, function_of(module)),
            sinks=sinks,
        )
        return Queries(attention, gate)

    def delta_net(self, module: nn.Module, x: Value, inputs: Sequence[nn.Module]) -> Value:
        rule = read_rule(self.expect(module, "GatedDeltaNet"), self._layers)
        segments = read_inputs(module, inputs, rule, self._layers)
        norm = read_gated_norm(
            self.expect(child(module, "norm"), "RMSNormGated"), rule, self._layers
        )
        q, k, v, z, b, a = names = [self._new_name(f"DeltaNet's {stem}") for stem in "qkvzba"]
        heads = self._new_name("heads")
        normed = self._new_name("normed heads")
        self.ops.append(self._projection(x, segments, names))
        self.ops.append(DeltaNet((q, k, v, b, a), heads, rule, rule.state(self._place.state)))
        self.ops.append(Normalize(heads, normed, norm))
        out = self._layers.linear(child(module, "out_proj"))
        last = Projection(normed, (out,), (), activation="silu", gate=z)
        return Value(write=lambda out, residual: self._end_branch(last, out, residual))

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

    def route(self, router: nn.Module, x: Value) -> Routing:
        segment, settings = read_router(router, self._family, self._layers)

        def write(out: str, residual: str | None) -> None:
            self.ops.append(Projection(self._written(x), (segment,), (out,), residual=residual))

        # A router that has no such setting always does it.
        renormalizes = getattr(settings, "norm_topk_prob", True)
        return Routing(Value(write=write, product=segment), settings.top_k, renormalizes)

    def experts(self, module: nn.Module, x: Value, routing: Routing) -> Value:
        logits, top_k, renormalizes, scales = routing
        op = read_experts(module, self._family, self._layers, logits.product, top_k, renormalizes)
        if scales is not None:
            op = op._replace(scales=self._layers.vector(module, scales, op.down.experts))

        def write(out: str, residual: str | None) -> None:
            names = self._written(x), self._written(logits)
            self.ops.append(op._replace(x=names[0], logits=names[1], residual=residual, out=out))

        return Value(write=write)

    def scale(self, x: Value, factor: float | Tensor) -> Value:
        if isinstance(factor, Tensor):
            op = Scale("", "", factors=self._layers.vector(self._owner, factor, 1))
        elif factor == 1:
            return x
        else:
            op = Scale("", "", float(factor))

        def write(out: str, residual: str | None) -> None:
            self.ops.append(op._replace(x=self._written(x), out=out, residual=residual))

        return Value(write=write)

    def gate(self, x: Value, logit: Value) -> Value:
        def write(out: str, residual: str | None) -> None:
            names = self._written(x), self._written(logit)
            self.ops.append(Scale(names[0], out, 1.0, names[1], residual, takes_sigmoid=True))

        return Value(write=write)

    def add(self, residual: Value, branch: Value) -> Value:
        out = self._new_name("sum")
        name = self._written(residual)
        if branch.write:
            branch.write(out, name)
        else:
            self.ops.append(Scale(self._written(branch), out, residual=name))
        return Value(out)

    def _written(self, x: Value) -> str:
        """The value's name. If no op writes it yet, one is added."""
        if x.name is None:
            assert x.write
            x.name = self._new_name("normed" if x.norm_of else "branch")
            x.write(x.name, None)
        return x.name

    def _new_name(self, stem: str) -> str:
        """An unused name for a value. All blocks get the same ones, and so share scratch memory."""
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
        self.expect(module, "Attention")
        if not hasattr(module, "family"):
            raise UnsupportedError(module, "is not patched")
        parts = self._family.attention
        if reason := module.why_code_differs() or parts.why_not(module):
            raise UnsupportedError(module, f"runs stock code: {reason}")
        widest = self._layers.widest_head
        if widest and getattr(module, parts.head_dim) > widest:
            raise UnsupportedError(module, f"has heads of over {widest}")
