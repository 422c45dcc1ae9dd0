"""A row's state for sampling, and the draw itself."""

import array
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from .grammar import Matcher
from .params import Params

_FIRST_CANDIDATES = 256  # for top-p. They mostly hold enough, and spare a sort of the vocabulary.


class Seen:
    """The distinct tokens that a row's penalties fall on, and what OpenAI's take from each."""

    def __init__(self, params: Params, prompt: Iterable[int]) -> None:
        self._params = params
        self._counts = Counter[int]()
        self.ids = array.array("q", set(prompt) if params.repetition_penalty != 1 else ())
        self.offsets = array.array("f", [0]) * len(self.ids)
        self._places = {token: place for place, token in enumerate(self.ids)}

    def add(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self.ids))) == len(self.ids):
            self.ids.append(token)
            self.offsets.append(0)
        self._counts[token] += 1
        by_frequency = self._counts[token] * self._params.frequency_penalty
        self.offsets[place] = by_frequency + self._params.presence_penalty


class Sampler:
    """One row's state. Its random stream depends on the seed and the prompt's index alone.

    The state is made at the row's first token and dropped at its last, since thousands may wait.
    """

    def __init__(self, params: Params, index: int) -> None:
        self.params = params
        self._index = index
        self._top_p = params.top_p
        self._generator: torch.Generator | None = None
        self._seen: Seen | None = None
        self._matcher: Matcher | None = None

    @property
    def settings(self) -> tuple[float, int, float, float] | None:
        """The temperature, top_k, top_p and min_p of its next token; None if it is greedy."""
        own = self.params
        return None if own.is_greedy else (own.temperature, own.top_k, self._top_p, own.min_p)

    @property
    def matcher(self) -> Matcher:
        assert self.params.grammar
        self._matcher = self._matcher or Matcher(self.params.grammar)
        return self._matcher

    @property
    def is_complete(self) -> bool:
        """Whether its schema lets nothing follow."""
        return bool(self._matcher and self._matcher.is_complete)

    def seen(self, prompt: Iterable[int]) -> Seen:
        self._seen = self._seen or Seen(self.params, prompt)
        return self._seen

    def add(self, token: int) -> None:
        for state in (self._seen, self._matcher):
            if state:
                state.add(token)

    def finish(self) -> None:
        self._generator = self._seen = self._matcher = None

    def fill_uniform(self, out: Tensor) -> None:
        """The random numbers of one token."""
        if self._generator is None:
            # Hashed, or prompt 1 of seed 0 would be prompt 0 of seed 1.
            start = int(np.random.SeedSequence(self.params.seed).generate_state(1, np.uint64)[0])
            self._generator = torch.Generator(out.device)
            self._generator.manual_seed((start + self._index) % 2**64)
        out.uniform_(generator=self._generator)
        self._top_p = max(self._top_p * self.params.top_p_decay, self.params.top_p_bound)


def draw(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """A token for each row of [samplers, vocabulary], whose settings are the same.

    It is the largest of the logits plus Gumbel noise. Inverting the cumulative distribution would
    need one random number only. But there the rounding of all earlier logits adds up, so that a
    batch's shape would often change a token.
    """
    settings = samplers[0].settings
    assert settings
    scores = warped(logits, *settings)
    uniform = torch.empty_like(scores)
    for sampler, own in zip(samplers, uniform, strict=True):
        sampler.fill_uniform(own)
    return (scores - uniform.log_().neg_().log_()).argmax(1)


def warped(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Log-probabilities relative to each row's likeliest token, with -inf for those left out."""
    scores = (logits.cpu() if logits.is_mps else logits).double()  # which has no float64
    scores = (scores - scores.amax(1, keepdim=True)) / temperature
    if top_k or top_p < 1:
        scores.masked_fill_(scores < lowest_kept(scores, top_k, top_p), -torch.inf)
    if min_p:
        scores.masked_fill_(scores < math.log(min_p), -torch.inf)
    return scores


def lowest_kept(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    """The lowest score that each row keeps, as [rows, 1].

    A GPU sorts all for top-p, since asking whether it must would be a wait.
    """
    size = scores.shape[1]
    best = scores.topk(min(top_k or (_FIRST_CANDIDATES if scores.is_cpu else size), size)).values
    if top_p == 1:
        return best[:, -1:]
    needed = top_p * (best if top_k else scores).exp().sum(1, keepdim=True)
    if not top_k and scores.is_cpu and (best.exp().sum(1, keepdim=True) < needed).any():
        best = scores.sort(descending=True).values
    return best.gather(1, (best.exp().cumsum(1)[:, :-1] < needed).sum(1, keepdim=True))
