"""How likely the model found a run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .transfer import to_device, to_host

CHUNK_LOGITS = 2**23  # 32 MB in float32
_CPU_CHUNK_LOGITS = 2**19  # they stay in the cache, and their memory is not mapped anew


class Measured(NamedTuple):
    """An entry for each token, on its way to the host: `transfer.wait` before reading it."""

    values: Tensor
    is_greedy: Tensor
    top_values: Tensor
    top_ids: Tensor


def measure(logits: Tensor, tokens: Tensor | list[int], alternatives: int) -> Measured:
    """The tokens' log-probabilities and alternatives, from `logits` of [tokens, vocabulary]."""
    if not isinstance(tokens, Tensor):
        tokens = to_device(torch.tensor(tokens), logits.device)
    most = min(_CPU_CHUNK_LOGITS, CHUNK_LOGITS) if logits.is_cpu else CHUNK_LOGITS
    parts = []
    step = max(1, most // logits.shape[1])
    for chunk, targets in zip(logits.split(step), tokens.split(step), strict=True):
        # One tensor gives both, as clients compare a token's value with the best for equality.
        logprobs = (chunk := chunk.float()).log_softmax(1)
        best = top = chunk.max(1, keepdim=True).indices
        if alternatives != 1:  # lm-eval asks for one
            top = logprobs.topk(min(alternatives, logits.shape[1])).indices
        values = logprobs.gather(1, targets[:, None])[:, 0]
        parts.append((values, best[:, 0] == targets, logprobs.gather(1, top), top))
    return Measured(*(to_host(torch.cat(column)) for column in zip(*parts, strict=True)))


@dataclass
class Logprobs:
    """A row's log-probabilities, an entry for each token, from the raw logits."""

    alternatives: int = 0
    values: list[float] = field(default_factory=list)
    is_greedy: list[bool] = field(default_factory=list)
    top: list[Sequence[tuple[int, float]]] = field(default_factory=list)  # the likeliest first

    def extend(self, measured: Measured, tokens: slice = slice(None)) -> None:
        values, is_greedy, top_values, top_ids = (column[tokens].tolist() for column in measured)
        self.values += values
        self.is_greedy += is_greedy
        self.top += [
            tuple(zip(*pair, strict=True)) for pair in zip(top_ids, top_values, strict=True)
        ]

    @property
    def has_nan(self) -> bool:
        return any(value != value for value in self.values)

    def __getitem__(self, tokens: slice) -> "Logprobs":
        lists = self.values[tokens], self.is_greedy[tokens], self.top[tokens]
        return Logprobs(self.alternatives, *lists)

    def then(self, later: "Logprobs") -> "Logprobs":
        values = self.values + later.values
        is_greedy = self.is_greedy + later.is_greedy
        return Logprobs(self.alternatives, values, is_greedy, self.top + later.top)
