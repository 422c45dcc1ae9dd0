"""How a row's tokens are picked, and the draw itself. Python, jobs and the server share it."""

import array
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import integer, real
from .grammar import Grammar, Matcher

# Those that callers and a model's generation_config have, under these names.
OPTIONS = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty",
)  # fmt: skip
_RANGES = {"min_p": (0, 1), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
_FIRST_CANDIDATES = 256  # for top-p. They mostly hold enough, and spare a sort of the vocabulary.


class LogitBias(NamedTuple):
    ids: np.ndarray  # int64, each at most once
    values: np.ndarray  # float32

    @classmethod
    def of(cls, values: dict[int, float]) -> "LogitBias":
        return cls(np.array(list(values), np.int64), np.array(list(values.values()), np.float32))


@dataclass(frozen=True)
class Sampling:
    """How a row picks its tokens.

    processors.py applies the second group of fields, and `draw` then the first, in its order.

    Top-k and top-p keep all tokens that tie with the last one kept.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    top_p_decay: float = 1.0  # multiplies top_p after each token, down to the bound
    top_p_bound: float = 0.0
    min_p: float = 0.0

    logit_bias: LogitBias | None = None
    repetition_penalty: float = 1.0  # on the prompt's tokens too
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0  # that come before an end token or the end of a stop string
    grammar: Grammar | None = None

    @classmethod
    def checked(cls, **options: Any) -> "Sampling":
        """Makes one from any of `OPTIONS`, and refuses values out of range."""
        numbers: dict[str, Any] = {}
        for name, value in options.items():
            is_factor = name == "repetition_penalty"
            number = integer(name, value) if name == "top_k" else real(name, value, is_factor)
            low, high = _RANGES.get(name, (-math.inf, math.inf))
            if not low <= number <= high:
                raise ValueError(f"{name} must be from {low} to {high}, got {value}")
            if name in ("temperature", "top_k") and number < 0:
                raise ValueError(f"{name} must not be negative, got {value}")
            if name == "top_p" and not 0 < number <= 1:
                raise ValueError(f"top_p must be above 0 and at most 1, got {value}")
            numbers[name] = number
        return cls(**numbers)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


def checked_seed(seed: Any) -> int:
    if (number := integer("seed", seed)) < 0:
        raise ValueError(f"seed must not be negative, got {seed}")
    return number


class Seen:
    """The distinct tokens that a row's penalties fall on, and what OpenAI's take from each."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int]) -> None:
        self._sampling, self._counts = sampling, Counter[int]()
        self.ids = array.array("q", set(prompt) if sampling.repetition_penalty != 1 else ())
        self.offsets = array.array("f", [0]) * len(self.ids)
        self._places = {token: place for place, token in enumerate(self.ids)}

    def add(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self.ids))) == len(self.ids):
            self.ids.append(token)
            self.offsets.append(0)
        self._counts[token] += 1
        by_frequency = self._counts[token] * self._sampling.frequency_penalty
        self.offsets[place] = by_frequency + self._sampling.presence_penalty


class Sampler:
    """One row's state. Its random stream depends on the seed and the prompt's index alone.

    The state is made at the row's first token and dropped at its last, since thousands may wait.
    """

    def __init__(self, sampling: Sampling, seed: int, index: int) -> None:
        self.sampling, self._seed, self._index = sampling, seed, index
        self._top_p = sampling.top_p
        self._generator: torch.Generator | None = None
        self._seen: Seen | None = None
        self._matcher: Matcher | None = None

    @property
    def settings(self) -> tuple[float, int, float, float] | None:
        """The temperature, top_k, top_p and min_p of its next token; None if it is greedy."""
        own = self.sampling
        return None if own.is_greedy else (own.temperature, own.top_k, self._top_p, own.min_p)

    @property
    def matcher(self) -> Matcher:
        assert self.sampling.grammar
        self._matcher = self._matcher or Matcher(self.sampling.grammar)
        return self._matcher

    @property
    def is_complete(self) -> bool:
        """Whether its schema lets nothing follow."""
        return bool(self._matcher and self._matcher.is_complete)

    def seen(self, prompt: Iterable[int]) -> Seen:
        self._seen = self._seen or Seen(self.sampling, prompt)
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
