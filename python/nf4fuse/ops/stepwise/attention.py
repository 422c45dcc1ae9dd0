"""An Attention op over a flat batch as an autograd node."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...allocation import allocate_tokens
from ...backends import Backend
from ...backends.attention import AttentionOptions, of_sequence
from ...backends.backward import Sequences
from ...backends.program import PAGE_TOKENS, Attention, Pages
from ..autograd import attend
from .node import Found


class FlatKeys:
    """Which tokens of a flat batch each of its sequences attends to.

    Args:
        rows: for each sequence, the tokens that are its keys. Sequences may share their first ones.
        query_starts: where each sequence's own tokens begin, and where the last one's end. They
            are the last of its keys.
    """

    def __init__(
        self, rows: Sequence[np.ndarray], query_starts: list[int], device: torch.device
    ) -> None:
        def on_device(array: object, dtype: torch.dtype) -> Tensor:
            return torch.as_tensor(array, dtype=dtype, device=device)

        lengths = np.array([len(each) for each in rows])
        key_starts = [0, *np.cumsum(lengths).tolist()]
        starts = on_device(query_starts, torch.int32)
        self.sequences = Sequences(
            query_starts, key_starts, starts, on_device(key_starts, torch.int32)
        )
        is_shared = key_starts[-1] > query_starts[-1]
        self._rows = on_device(np.concatenate(rows), torch.int64) if is_shared else None
        shifts = np.subtract(key_starts[1:], query_starts[1:]).repeat(np.diff(query_starts))
        own_keys = np.arange(query_starts[-1]) + shifts
        self._own_keys = on_device(own_keys, torch.int64) if is_shared else None
        positions = np.concatenate([np.arange(length) for length in lengths])
        self.positions = on_device(positions, torch.int64)  # of each key, in its sequence

        # The forward pass is the engine's, so each sequence gets pages of its own for a moment.
        counts = -(-lengths // PAGE_TOKENS)
        first_pages = np.cumsum(counts) - counts
        table = np.minimum(first_pages[:, None] + np.arange(counts.max()), counts.sum() - 1)
        self._page_count = int(counts.sum())
        self._pages = on_device(first_pages.repeat(lengths) + positions // PAGE_TOKENS, torch.int64)
        self._places = self.positions % PAGE_TOKENS
        self.indices = {
            "starts": starts,
            "lengths": on_device(lengths, torch.int32),
            "tables": on_device(table[None], torch.int32),
        }

    def gather(self, x: Tensor) -> Tensor:
        """From [1, tokens, any] to all sequences' keys, one sequence after the other."""
        return x if self._rows is None else x.index_select(1, self._rows)

    def own(self, x: Tensor) -> Tensor:
        """From a value for each key to one for each token."""
        return x if self._own_keys is None else x.index_select(1, self._own_keys)

    def scatter(self, grad: Tensor) -> Tensor:
        """The gradient of `gather`. Each device has its op that sums in a fixed order."""
        if self._rows is None:
            return grad
        total = grad.new_zeros(self.sequences.query_starts[-1], grad.shape[2], dtype=torch.float32)
        if grad.is_cpu:
            return total.index_add_(0, self._rows, grad[0].float())[None]
        return total.index_put_((self._rows,), grad[0].float(), accumulate=True)[None]

    def paged(self, x: Tensor, head_dim: int) -> Tensor:
        by_head = self.gather(x)[0].unflatten(1, (-1, head_dim))
        pages = x.new_empty(self._page_count, by_head.shape[1], PAGE_TOKENS, head_dim)
        pages[self._pages, :, self._places] = by_head
        return pages


class AttentionCall(NamedTuple):
    q: Tensor  # [1, tokens, heads * head_dim]
    k: Tensor
    v: Tensor
    op: Attention
    keys: FlatKeys

    def new_outputs(self) -> list[Tensor]:
        return [allocate_tokens(self.q, self.q.shape[2])]

    def forward(self, backend: Backend, outs: Sequence[Tensor]) -> None:
        D = self.q.shape[2] // self.op.heads
        pages = Pages(self.keys.paged(self.k, D), self.keys.paged(self.v, D), 0)
        op = self.op._replace(q="q", out="out", cache=pages)
        backend.run([op], {"q": self.q, **self.keys.indices}, {"out": outs[0]})

    def composed(self) -> list[Tensor]:
        q, k, v, options = self._arguments()
        parts = [
            attend(q[:, :, queries], k[:, :, keys], v[:, :, keys], of_sequence(options, keys), None)
            for queries, keys in self.keys.sequences.spans()
        ]
        return [_by_token(torch.cat(parts, 2))]

    def served(self) -> list[Tensor | None]:
        return [self.q, self.k, self.v]

    def backward(
        self, backend: Backend, grads: Sequence[Tensor], wants: Callable[[Tensor | None], bool]
    ) -> Found:
        grad = self._by_head(grads[0])
        by_head = backend.attend_backward(*self._arguments(), grad, self.keys.sequences)
        q_grad, k_grad, v_grad = map(_by_token, by_head)
        scatter = self.keys.scatter
        found = [(self.q, q_grad), (self.k, scatter(k_grad)), (self.v, scatter(v_grad))]
        return [(tensor, grad) for tensor, grad in found if wants(tensor)]

    def _arguments(self) -> tuple[Tensor, Tensor, Tensor, AttentionOptions]:
        op = self.op
        k = self._by_head(self.keys.gather(self.k))
        v = self._by_head(self.keys.gather(self.v))
        bias = None if op.bias is None else op.bias[None, :, None, self.keys.positions]
        settings = bias, op.slopes, op.window, op.softcap
        options = AttentionOptions(op.scale, k.shape[2], True, None, *settings, sinks=op.sinks)
        return self._by_head(self.q), k, v, options

    def _by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (-1, self.q.shape[2] // self.op.heads)).transpose(1, 2)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
