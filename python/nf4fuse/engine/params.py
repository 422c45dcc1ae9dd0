"""All that a caller may ask of a row, checked in one place. Python, jobs and servers share it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..checks import integer, real
from .grammar import Grammar

# Those that callers and a model's generation_config have, under these names.
OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_COUNTS = "top_k", "min_tokens", "max_new_tokens", "seed"
_RANGES = {
    "temperature": (0, math.inf),
    "top_p_decay": (0, 1),
    "top_p_bound": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


class LogitBias(NamedTuple):
    ids: np.ndarray  # int64, each at most once
    values: np.ndarray  # float32

    @classmethod
    def of(cls, values: dict[int, float]) -> "LogitBias":
        return cls(np.array(list(values), np.int64), np.array(list(values.values()), np.float32))


@dataclass(frozen=True)
class Params:
    """What a caller asks of a row. A number out of its range raises TypeError or ValueError."""

    # The sampler applies these, in their order. Top-k and top-p keep all ties at their edge.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    top_p_decay: float = 1.0  # multiplies top_p after each token, down to the bound
    top_p_bound: float = 0.0
    min_p: float = 0.0
    seed: int = 0

    # It applies these before the others.
    logit_bias: LogitBias | None = None
    repetition_penalty: float = 1.0  # on the prompt's tokens too
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0  # that come before an end token or the end of a stop string
    banned_after: Mapping[int, np.ndarray] = field(default_factory=dict)  # ids, by the token before
    grammar: Grammar | None = None

    # When the row ends.
    max_new_tokens: int = 0  # it may be 0 only if the prompt is scored
    end_ids: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()

    # What is measured.
    logprobs: int | None = None  # of the new tokens, with that many alternatives to each
    scores_prompt: bool = False

    adapter: str | None = None  # one of the model's named ones
    client: bytes = b""  # rows share prefixes only with those of the same one

    def __post_init__(self) -> None:
        numbers: dict[str, float] = {
            name: checked_count(name, getattr(self, name)) for name in _COUNTS
        }
        numbers |= {name: _in_range(name, getattr(self, name)) for name in _RANGES}
        numbers["repetition_penalty"] = real("repetition_penalty", self.repetition_penalty, True)
        numbers["top_p"] = real("top_p", self.top_p)
        if not 0 < numbers["top_p"] <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        for name, number in numbers.items():
            object.__setattr__(self, name, number)  # as a plain int or float

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


def checked_count(name: str, value: Any) -> int:
    if (number := integer(name, value)) < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return number


def _in_range(name: str, value: Any) -> float:
    number = real(name, value)
    low, high = _RANGES[name]
    if not low <= number <= high:
        rule = "not be negative" if high == math.inf else f"be from {low} to {high}"
        raise ValueError(f"{name} must {rule}, got {value}")
    return number
