"""Picks a row's next token from its logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import integer, real

_FIRST_CANDIDATES = 256  # for top-p. They mostly hold enough, and spare a sort of the vocabulary.


@dataclass(frozen=True)
class Sampling:
    """Top-k comes before top-p. Both keep all tokens that tie with the last one kept."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    top_p_decay: float = 1.0  # multiplies top_p after each token, down to the bound
    top_p_bound: float = 0.0

    @classmethod
    def checked(cls, temperature: Any, top_k: Any, top_p: Any) -> "Sampling":
        if real("temperature", temperature) < 0:
            raise ValueError(f"temperature must not be negative, got {temperature}")
        if integer("top_k", top_k) < 0:
            raise ValueError(f"top_k must not be negative, got {top_k}")
        if not 0 < real("top_p", top_p) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        return cls(float(temperature), int(top_k), float(top_p))

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1


def checked_seed(seed: Any) -> int:
    if (number := integer("seed", seed)) < 0:
        raise ValueError(f"seed must not be negative, got {seed}")
    return number


class Sampler:
    """The random stream of one prompt. It depends on the seed and the prompt's index alone."""

    def __init__(self, sampling: Sampling, seed: int, index: int) -> None:
        self.sampling, self._seed, self._index = sampling, seed, index
        self._top_p = sampling.top_p
        self._generator: torch.Generator | None = None

    @property
    def settings(self) -> tuple[float, int, float] | None:
        """The temperature, top_k and top_p of its next token; None if that is the likeliest."""
        sampling = self.sampling
        return None if sampling.is_greedy else (sampling.temperature, sampling.top_k, self._top_p)

    def fill_uniform(self, out: Tensor) -> None:
        """The random numbers of one token."""
        if self._generator is None:
            # Hashed, or prompt 1 of seed 0 would be prompt 0 of seed 1.
            start = int(np.random.SeedSequence(self._seed).generate_state(1, np.uint64)[0])
            self._generator = torch.Generator(out.device)
            self._generator.manual_seed((start + self._index) % 2**64)
        out.uniform_(generator=self._generator)
        self._top_p = max(self._top_p * self.sampling.top_p_decay, self.sampling.top_p_bound)


def draw(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """A token for each row of [samplers, vocabulary], whose settings are the same.

    It is the largest of the logits plus Gumbel noise. Inverting the cumulative distribution would
    need one random number only. But there the rounding of all earlier logits adds up, so that a
    batch's shape would often change a token.
    """
    settings = samplers[0].settings
    assert settings
    temperature, top_k, top_p = settings
    scores = (logits.cpu() if logits.is_mps else logits).double()  # which has no float64
    scores = (scores - scores.amax(1, keepdim=True)) / temperature
    if top_k or top_p < 1:
        scores = scores.masked_fill(scores < lowest_kept(scores, top_k, top_p), -torch.inf)
    uniform = torch.empty_like(scores)
    for sampler, own in zip(samplers, uniform, strict=True):
        sampler.fill_uniform(own)
    return (scores - uniform.log_().neg_().log_()).argmax(1)


def lowest_kept(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    """[rows, 1]. A GPU sorts all for top-p, since asking whether it must would be a wait."""
    size = scores.shape[1]
    best = scores.topk(min(top_k or (_FIRST_CANDIDATES if scores.is_cpu else size), size)).values
    if top_p == 1:
        return best[:, -1:]
    needed = top_p * (best if top_k else scores).exp().sum(1, keepdim=True)
    if not top_k and scores.is_cpu and (best.exp().sum(1, keepdim=True) < needed).any():
        best = scores.sort(descending=True).values
    return best.gather(1, (best.exp().cumsum(1)[:, :-1] < needed).sum(1, keepdim=True))
