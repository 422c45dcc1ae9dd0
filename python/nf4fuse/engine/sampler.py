"""What a row's sampling keeps from token to token."""

import array
import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np

from ..backends.sampler import Draw, edits_of
from .grammar import Matcher
from .params import Params


class Seen:
    """The distinct tokens that a row's penalties fall on, and what OpenAI's take from each."""

    def __init__(self, params: Params, prompt: Iterable[int]) -> None:
        self._params = params
        self._counts = Counter[int]()
        self._ids = array.array("i", set(prompt) if params.repetition_penalty != 1 else ())
        self._offsets = array.array("f", [0]) * len(self._ids)
        self._places = {token: place for place, token in enumerate(self._ids)}

    def add(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self._ids))) == len(self._ids):
            self._ids.append(token)
            self._offsets.append(0)
        self._counts[token] += 1
        by_frequency = self._counts[token] * self._params.frequency_penalty
        self._offsets[place] = by_frequency + self._params.presence_penalty

    def edits(self) -> np.ndarray:
        """transformers' repetition penalty, and then OpenAI's two."""
        return edits_of(self._ids, self._offsets, self._params.repetition_penalty)


class Sampler:
    """One row's state. Its noise depends on the seed, the prompt's index and the position alone.

    The state is made at the row's first token and dropped at its last, since thousands may wait.
    """

    def __init__(self, params: Params, index: int) -> None:
        self._params = params
        self._index = index
        self._seen: Seen | None = None
        self._matcher: Matcher | None = None

    @property
    def is_complete(self) -> bool:
        """Whether its schema lets nothing follow."""
        return bool(self._matcher and self._matcher.is_complete)

    def draw(self, slot: int, prompt: list[int], count: int, last_token: int) -> Draw:
        """How to get the token that follows `count` new ones, without a schema's mask."""
        own = self._params
        edits = self._edits(prompt, count, last_token)
        if own.is_greedy:
            return Draw(slot, edits=edits)
        top_p = own.top_p
        if count:
            top_p = max(top_p * own.top_p_decay**count, own.top_p_bound)
        hashed = f"{own.seed:x} {self._index} {len(prompt) + count}"
        key = int.from_bytes(hashlib.blake2b(hashed.encode(), digest_size=8).digest(), "little")
        return Draw(slot, own.temperature, own.top_k, top_p, own.min_p, key, edits)

    def allowed(self) -> np.ndarray:
        """The tokens that its schema lets come next."""
        assert self._params.grammar
        self._matcher = self._matcher or Matcher(self._params.grammar)
        return self._matcher.allowed(self._params.end_ids)

    def add(self, token: int) -> None:
        for state in (self._seen, self._matcher):
            if state:
                state.add(token)

    def finish(self) -> None:
        self._seen = self._matcher = None

    def _edits(self, prompt: list[int], count: int, last_token: int) -> list[np.ndarray]:
        own = self._params
        edits = []
        if own.logit_bias:
            edits.append(edits_of(own.logit_bias.ids, -own.logit_bias.values))
        if own.penalizes:
            self._seen = self._seen or Seen(own, prompt)
            edits.append(self._seen.edits())
        if own.banned_after or count < own.min_tokens:
            banned = {*own.banned_after.get(last_token, ())}
            if count < own.min_tokens:
                banned |= {token for token in own.end_ids if 0 <= token < 2**31}
            edits.append(edits_of(list(banned), np.inf))
        return edits
