"""The head on labelled tokens, some at a time, so that all their logits never exist at once."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..backends.program import HIDDEN, LOGITS, Normalize, Op, Projection, Scale, Softcap
from ..ops.stepwise import Stepwise
from ..torch_compat import needs_grad, without_autocast
from .scores import ENTROPY, LOG_PROBS, Request, Scores, join, read_scores

# The most logits of one product, by whether it is on a CPU. Each product reads the whole weight.
_CHUNK_LOGITS = {True: 2**23, False: 2**26}
_FEWEST_TOKENS = 128
_CACHED_LOGITS = 2**17  # that a CPU takes through the softmax at a time
_CACHED_WEIGHTS = 2**20  # that it widens at a time


class Head:
    """Scores labels from the last block's output, through a description's `end`."""

    def __init__(self, end: Sequence[Op], stepwise: Stepwise, request: Request) -> None:
        projection, *self._transform = end
        assert isinstance(projection, Projection) and projection.norm
        (segment,) = projection.segments
        if stepwise.narrow and isinstance(segment.weight, Tensor):
            segment = segment._replace(weight=segment.weight.to(stepwise.narrow))
        self._norm = Normalize(HIDDEN, HIDDEN, projection.norm)
        self._segment = segment
        self._ops = [projection._replace(segments=(segment,), norm=None), *self._transform]
        self._stepwise = stepwise
        self._request = request

    def score(self, hidden: Tensor, labels: Tensor) -> Scores:
        """The labels' scores, from `hidden` of [labels, width]."""
        x = self._normalised(hidden)
        weight, bias, *_ = self._segment
        is_frozen = (
            isinstance(weight, Tensor)
            and not self._segment.loras
            and not needs_grad([weight, bias])
        )
        if not torch.is_grad_enabled() or (is_frozen and not x.requires_grad):
            return self.score_frozen(x, labels, None)
        if not is_frozen:
            return self.score_with_autograd(x, labels)
        scores: Scores = {}
        values = _FrozenHead.apply(x, labels, self, scores)
        return dict(zip(scores, values, strict=True))

    def logits(self, hidden: Tensor) -> Tensor:
        """The whole vocabulary's logits, for a few tokens."""
        return self._logits(self._normalised(hidden))

    def score_with_autograd(self, x: Tensor, labels: Tensor) -> Scores:
        """Scores a chunk at a time. The backward pass computes each chunk's logits again."""
        size = self._chunk_tokens(x)
        chunks = zip(x.split(size), labels.split(size), strict=True)
        return join(
            [checkpoint(self._score_chunk, *chunk, use_reentrant=False) for chunk in chunks]
        )

    def score_frozen(self, x: Tensor, labels: Tensor, directions: Tensor | None) -> Scores:
        """Scores without autograd.

        `directions`, of x's shape, gets the gradient of each log-probability to its token. So the
        backward pass needs no logits.
        """
        parts = []
        size = self._chunk_tokens(x)
        for first in range(0, len(x), size):
            chunk = slice(first, first + size)
            logits = self._logits(x[chunk])
            step = max(1, _CACHED_LOGITS // logits.shape[1]) if x.is_cpu else size // 8
            for piece, own in zip(logits.split(step), labels[chunk].split(step), strict=True):
                scores, probabilities = read_scores(piece, own, self._request)
                parts.append(scores)
                if directions is not None:
                    self._to_gradient(piece, own, probabilities)
            if directions is not None:
                assert isinstance(self._segment.weight, Tensor)
                directions[chunk] = _product(logits, self._segment.weight)
        if directions is not None:
            scale = math.prod([op.scale for op in self._transform if isinstance(op, Scale)])
            directions *= -scale / self._request.temperature
        return join(parts)

    def _to_gradient(self, logits: Tensor, labels: Tensor, probabilities: Tensor) -> None:
        """Replaces the logits with minus their gradient before any softcap."""
        probabilities.scatter_add_(1, labels[:, None], probabilities.new_full((len(labels), 1), -1))
        for op in self._transform:
            if isinstance(op, Softcap):
                probabilities *= 1 - (logits.float() / op.cap).square()
        logits.copy_(probabilities)

    def _score_chunk(self, x: Tensor, labels: Tensor) -> Scores:
        return read_scores(self._logits(x), labels, self._request)[0]

    def _normalised(self, hidden: Tensor) -> Tensor:
        return self._stepwise.run([self._norm], {HIDDEN: hidden[None]})[HIDDEN][0]

    def _logits(self, x: Tensor) -> Tensor:
        return self._stepwise.run(self._ops, {HIDDEN: x[None]})[LOGITS][0]

    def _chunk_tokens(self, x: Tensor) -> int:
        most = max(_CHUNK_LOGITS[x.is_cpu] // self._segment.head_dim, _FEWEST_TOKENS)
        return max(math.ceil(len(x) / math.ceil(len(x) / most)), 8)


def _product(grad: Tensor, weight: Tensor) -> Tensor:
    """grad @ weight. A CPU without units for 16 bits is several times faster in float32."""
    if not grad.is_cpu:
        return grad @ weight
    rows = max(1, _CACHED_WEIGHTS // weight.shape[1])
    total = grad.new_zeros(len(grad), weight.shape[1], dtype=torch.float32)
    for columns, part in zip(grad.split(rows, 1), weight.split(rows), strict=True):
        total.addmm_(columns.float(), part.float())
    return total


class _FrozenHead(torch.autograd.Function):
    """Scores labels on a head that is not trained, and finds x's gradient in the same pass.

    Two products in all, where computing the logits again would make it three.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, labels: Tensor, head: Head, scores: Scores
    ) -> tuple[Tensor, ...]:
        directions = torch.empty_like(x, dtype=torch.float32)
        scores.update(head.score_frozen(x, labels, directions))
        ctx.save_for_backward(x, labels, directions)
        ctx.head = head
        ctx.names = list(scores)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[scores[name] for name in scores.keys() - {LOG_PROBS, ENTROPY}]
        )
        return tuple(scores.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, labels, directions = ctx.saved_tensors
        given = {
            name: grad for name, grad in zip(ctx.names, grads, strict=True) if grad is not None
        }
        twice = torch.is_grad_enabled()
        if not given:
            return None, None, None, None
        if ENTROPY not in given and not twice:
            return directions * given[LOG_PROBS][:, None], None, None, None
        with torch.enable_grad(), without_autocast(x.device):
            scores = ctx.head.score_with_autograd(x, labels)
            outputs = [scores[name] for name in given]
            (x_grad,) = torch.autograd.grad(outputs, x, list(given.values()), create_graph=twice)
        return x_grad, None, None, None
