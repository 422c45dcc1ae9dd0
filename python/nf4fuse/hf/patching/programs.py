"""The programs of the prepared and the stepwise route.

A block's ops are cut at attention, since what runs there depends on the caller's cache, mask and
attention function.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...allocation import allocate
from ...backends.program import HIDDEN, Attention, Op, Projection, Scale
from ...backends.projection import new_outputs
from ...ops.stepwise import with_keys_as_outputs
from ..description.ops import QUERY_FACTORS, Place
from .caches import ModelCache
from .maker import Maker

_TABLES = "cos", "sin"


def place_of(rotates: bool) -> Place:
    """A call's mask holds any window."""
    return Place(_TABLES if rotates else None)


class QKVProgram:
    """The ops before attention, with their keys and values as outputs."""

    def __init__(self, ops: Sequence[Op], maker: Maker, module: Any) -> None:
        projection, *others = ops
        assert isinstance(projection, Projection)
        inputs = [HIDDEN, *(_TABLES if projection.rotary else ())]
        (q,) = projection.outs
        uncached = with_keys_as_outputs(projection)
        for op in others:
            assert isinstance(op, Scale)
            inputs.append(QUERY_FACTORS)
            q = op.out
        described = [uncached, *others], inputs, [q, *uncached.outs[1:]]
        self.is_stepwise = maker.precision is not None
        if self.is_stepwise:
            self._run_stepwise = maker.stepwise(*described)
        else:
            self._program = maker.backend.prepare(*described)
        self._heads = [(segment.heads, segment.head_dim) for segment in projection.segments]
        self.backend = maker.backend
        self.implementation = getattr(vars(module).get("config"), "_attn_implementation", None)

    def run(
        self, x: Tensor, tables: Sequence[Tensor], cache: ModelCache | None
    ) -> tuple[Tensor, Tensor, Tensor, bool]:
        """q; the keys and values of all tokens so far; and whether a cache's code made those.

        `tables` has any cos and sin, and then any factors of the queries.
        """
        B, T, _ = x.shape
        (H, D), (G, _), _ = self._heads
        if self.is_stepwise:
            q, k, v = (
                y.unflatten(2, (-1, D)).transpose(1, 2) for y in self._run_stepwise(x, *tables)
            )
            if cache is not None:
                k, v, _ = cache._append(k, v)
            return q, k.to(q.dtype), v.to(q.dtype), True
        q = allocate(x, (B, T, H * D), (T * H * D, H * D, 1))
        places = () if cache is None else cache.extend((B, G, T, D), x)
        k, v = places or new_outputs(x, self._heads[1:])
        self._program.run((x, *tables), (q, k, v))
        q = q.as_strided((B, H, T, D), (T * H * D, D, H * D, 1))
        if cache is None:
            return q, k, v, False
        k, v, _ = cache._advance(T) if places else cache._append(k, v)
        return q, k, v, not places


class BlockProgram:
    def __init__(self, ops: Sequence[Op], maker: Maker, module: Any) -> None:
        ((cut, attention),) = [each for each in enumerate(ops) if isinstance(each[1], Attention)]
        assert isinstance(attention, Attention)
        self.attention = module
        self.qkv = QKVProgram(ops[:cut], maker, module)
        # The block's output, from its input and attention's.
        self.finish = maker.function(ops[cut + 1 :], [HIDDEN, attention.out], HIDDEN)
