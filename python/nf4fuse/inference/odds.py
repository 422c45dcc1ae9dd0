"""How likely the model found a run of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Odds:
    """Each list has an entry for each token. They come from raw logits, before any sampling."""

    alternatives: int = 0
    logprobs: list[float] = field(default_factory=list)
    is_greedy: list[bool] = field(default_factory=list)
    top: list[Sequence[tuple[int, float]]] = field(default_factory=list)  # the likeliest first

    def extend(self, logits: Tensor, tokens: list[int]) -> None:
        """`logits` is [tokens, vocabulary]."""
        logits, targets = logits.float(), torch.tensor(tokens, device=logits.device)
        # One tensor gives both, as clients compare a token's value with the best for equality.
        logprobs = logits.log_softmax(1)
        self.logprobs += logprobs.gather(1, targets[:, None])[:, 0].tolist()
        self.is_greedy += (logits.argmax(1) == targets).tolist()
        if self.alternatives:
            values, ids = logprobs.topk(min(self.alternatives, logits.shape[1]))
            pairs = zip(ids.tolist(), values.tolist(), strict=True)
            self.top += [list(zip(*pair, strict=True)) for pair in pairs]
        else:
            self.top += [()] * len(tokens)

    @property
    def has_nan(self) -> bool:
        return any(logprob != logprob for logprob in self.logprobs)

    def __getitem__(self, tokens: slice) -> "Odds":
        lists = self.logprobs[tokens], self.is_greedy[tokens], self.top[tokens]
        return Odds(self.alternatives, *lists)

    def then(self, later: "Odds") -> "Odds":
        logprobs, is_greedy = self.logprobs + later.logprobs, self.is_greedy + later.is_greedy
        return Odds(self.alternatives, logprobs, is_greedy, self.top + later.top)


def not_a_number(name: str) -> FloatingPointError:
    return FloatingPointError(f"the model's logits for {name} are not finite; try a wider dtype")
