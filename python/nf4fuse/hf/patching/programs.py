"""The programs of the prepared route.

A block's ops are cut at attention, since what runs there depends on the caller's cache, mask and
attention function.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...allocation import allocate
from ...backends import Backend
from ...backends.program import HIDDEN, Attention, Op, Projection, Scale
from ...backends.projection import Segment, new_outputs
from ..description.ops import QUERY_FACTORS, Place
from .caches import ModelCache

_TABLES = "cos", "sin"


def place_of(rotates: bool) -> Place:
    """A call's mask holds any window."""
    return Place(_TABLES if rotates else None)


class LinearProgram:
    def __init__(self, segment: Segment, backend: Backend) -> None:
        self._program = backend.prepare([Projection("x", (segment,), ("y",))], ["x"], ["y"])
        self._width = segment.head_dim

    def run(self, x: Tensor) -> Tensor:
        B, T, _ = x.shape
        N = self._width
        out = allocate(x, (B, T, N), (T * N, N, 1))
        self._program.run((x,), (out,))
        return out


class QKVProgram:
    """The ops before attention, with their keys and values as outputs."""

    def __init__(self, ops: Sequence[Op], backend: Backend, module: Any) -> None:
        projection, *others = ops
        assert isinstance(projection, Projection)
        inputs = [HIDDEN, *(_TABLES if projection.rotary else ())]
        (q,) = projection.outs
        uncached = projection._replace(outs=(q, "k", "v"), cache=None)
        for op in others:
            assert isinstance(op, Scale)
            inputs.append(QUERY_FACTORS)
            q = op.out
        self._program = backend.prepare([uncached, *others], inputs, [q, "k", "v"])
        self._heads = [(segment.heads, segment.head_dim) for segment in projection.segments]
        self.backend = backend
        self.implementation = getattr(vars(module).get("config"), "_attn_implementation", None)

    def run(
        self, x: Tensor, tables: Sequence[Tensor], cache: ModelCache | None
    ) -> tuple[Tensor, Tensor, Tensor, bool]:
        """q; the keys and values of all tokens so far; and whether a cache's code made those.

        `tables` has any cos and sin, and then any factors of the queries.
        """
        B, T, _ = x.shape
        (H, D), (G, _), _ = self._heads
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
    def __init__(self, ops: Sequence[Op], backend: Backend, module: Any) -> None:
        ((cut, attention),) = [each for each in enumerate(ops) if isinstance(each[1], Attention)]
        assert isinstance(attention, Attention)
        self.attention = module
        self.qkv = QKVProgram(ops[:cut], backend, module)
        self._rest = backend.prepare(ops[cut + 1 :], [HIDDEN, attention.out], [HIDDEN])

    def finish(self, x: Tensor, heads: Tensor) -> Tensor:
        """The block's output, from its input and attention's."""
        _, T, K = x.shape
        out = allocate(x, x.shape, (T * K, K, 1))
        self._rest.run((x, heads), (out,))
        return out
