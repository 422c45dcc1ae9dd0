"""The programs of the prepared and the stepwise route.

A block's ops are cut at attention, since what runs there depends on the caller's cache, mask and
attention function.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...allocation import allocate
from ...backends.program import HIDDEN, LAYER_INPUT, Attention, Op, Projection, Scale, inputs_of
from ...backends.projection import new_outputs
from ...ops.stepwise import with_keys_as_outputs
from ..description.ops import QUERY_FACTORS, Place
from .caches import ModelCache
from .maker import Maker

_TABLES = "cos", "sin"


def place_of(rotates: bool) -> Place:
    """The Place of a block that is called by itself. It has no window: the call's mask has that."""
    return Place(_TABLES if rotates else None)


class QKV(NamedTuple):
    q: Tensor  # [B, heads, T, head_dim]
    k: Tensor  # of all tokens so far, like v
    v: Tensor
    is_foreign: bool  # other code than ours made k and v
    gate: Tensor | None = None  # [B, T, heads * head_dim]


class QKVProgram:
    """The ops before attention, with their keys and values as outputs."""

    def __init__(self, ops: Sequence[Op], maker: Maker, module: Any) -> None:
        projection, *others = ops
        assert isinstance(projection, Projection)
        inputs = [HIDDEN, *(_TABLES if projection.rotary else ())]
        uncached = with_keys_as_outputs(projection)
        outputs = list(uncached.outs)
        for op in others:
            assert isinstance(op, Scale)
            inputs.append(QUERY_FACTORS)
            outputs[0] = op.out
        self.gates = projection.outs[1:]  # the name of any gate
        self.is_stepwise = maker.precision is not None
        if self.is_stepwise:
            self._run_stepwise = maker.stepwise([uncached, *others], inputs, outputs)
        else:
            self._program = maker.backend.prepare([uncached, *others], inputs, outputs)
        self._heads = [(segment.heads, segment.head_dim) for segment in projection.segments]
        self.backend = maker.backend
        self.implementation = getattr(vars(module).get("config"), "_attn_implementation", None)

    def run(
        self,
        x: Tensor,
        tables: Sequence[Tensor],
        cache: ModelCache | None,
        shared: Sequence[Tensor] | None = None,
    ) -> QKV:
        """`tables` has any cos and sin, and then any factors of the queries.

        `shared` has the keys and values, for a module that has none of its own.
        """
        if self.is_stepwise:
            return self._run_with_gradients(x, tables, cache, shared)
        B, T, _ = x.shape
        H, D = self._heads[0]
        q = allocate(x, (B, T, H * D), (T * H * D, H * D, 1))
        gates = [torch.empty_like(q)] if self.gates else []
        by_head = q.as_strided((B, H, T, D), (T * H * D, D, H * D, 1))
        if shared:
            self._program.run((x, *tables), (q, *gates))
            return QKV(by_head, shared[0], shared[1], True, *gates)
        places = () if cache is None else cache.extend((B, self._heads[-1][0], T, D), x)
        k, v = places or new_outputs(x, self._heads[-2:])
        self._program.run((x, *tables), (q, *gates, k, v))
        if cache is not None:
            k, v, _ = cache._advance(T) if places else cache._append(k, v)
        return QKV(by_head, k, v, cache is not None and not places, *gates)

    def _run_with_gradients(
        self,
        x: Tensor,
        tables: Sequence[Tensor],
        cache: ModelCache | None,
        shared: Sequence[Tensor] | None,
    ) -> QKV:
        q, *outs = self._run_stepwise(x, *tables)
        gates = outs[: len(self.gates)]
        D = self._heads[0][1]
        q, *own = (y.unflatten(2, (-1, D)).transpose(1, 2) for y in (q, *outs[len(gates) :]))
        k, v = shared or own
        if cache is not None and own:
            k, v, _ = cache._append(k, v)
        return QKV(q, k.to(q.dtype), v.to(q.dtype), True, *gates)


class BlockProgram:
    def __init__(self, ops: Sequence[Op], maker: Maker, module: Any) -> None:
        ((cut, attention),) = [each for each in enumerate(ops) if isinstance(each[1], Attention)]
        assert isinstance(attention, Attention)
        self.attention = module
        self.config = vars(module).get("config")
        self.qkv = QKVProgram(ops[:cut], maker, module)
        self.reads_layer_input = LAYER_INPUT in inputs_of(ops)
        # The block's output, from its input, attention's, and any gate and input of the layer.
        inputs = [HIDDEN, attention.out, *self.qkv.gates]
        inputs += [LAYER_INPUT] if self.reads_layer_input else []
        self.finish = maker.function(ops[cut + 1 :], inputs, HIDDEN)
