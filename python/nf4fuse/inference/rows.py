"""A row of the decoding loop, and how rows get their next tokens."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .beams import Search
from .odds import Odds, not_a_number
from .sampling import Sampler
from .text import Text


@dataclass(eq=False)
class Row:
    """One prompt, or one beam of it, and what has become of it."""

    name: str
    prompt: list[int]
    max_new_tokens: int
    end_ids: frozenset[int]
    sampler: Sampler
    text: Text
    search: Search | None = None  # shared by a prompt's beams. It has the results, and they do not.
    banned_after: Mapping[int, Tensor] = field(default_factory=dict)  # ids, by the token before
    odds: Odds | None = None  # of the new tokens, if it is given
    scores_prompt: bool = False  # into `prompt_odds`. Only then may there be no new tokens.

    tokens: list[int] = field(default_factory=list)
    prompt_odds: Odds = field(default_factory=Odds)
    finish_reason: str = ""  # "stop" or "length", once it has finished
    error: Exception | None = None  # that ended this row alone
    is_cancelled: bool = False  # any thread may set it

    @property
    def is_live(self) -> bool:
        return not (self.finish_reason or self.error or self.is_cancelled)

    @property
    def awaits_scoring(self) -> bool:
        return self.scores_prompt and not self.tokens

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def last_token(self) -> int:
        return (self.tokens or self.prompt)[-1]

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Its batch mates must not be left with half a step, or with random numbers drawn twice."""
        try:
            yield
        except Exception as error:
            self.error = error

    def allowed(self, scores: Tensor) -> Tensor:
        banned = self.banned_after.get(self.last_token)
        if banned is None:
            return scores
        return scores.index_fill(0, banned.to(scores.device), -torch.inf)

    def add(self, token: int, logits: Tensor) -> None:
        if self.odds is not None:
            self.odds.extend(logits[None], [token])
        self.tokens.append(token)
        if token not in self.end_ids:
            self.text.add(token)
        if token in self.end_ids or self.text.has_stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_new_tokens:
            self.finish_reason = "length"


def pick(rows: Sequence[Row], logits: Tensor) -> list[int]:
    """Gives each live row a token from its slot of `logits`, which is [rows or more, vocabulary].

    Returns, for each row, the slot whose past it now continues. That is its own, except for beams.
    """
    largest, tokens = logits.max(1)
    live = [(slot, row) for slot, row in enumerate(rows) if row.is_live]
    for slot, row in live:
        if row.search is None and not row.sampler.sampling.is_greedy:
            with row.failing_alone():
                tokens[slot] = row.sampler.draw(row.allowed(logits[slot]))
        elif row.last_token in row.banned_after:
            tokens[slot] = row.allowed(logits[slot]).argmax()
    peaks, picked = largest.tolist(), tokens.tolist()  # one wait for a GPU, and not one a row
    sources, searches = list(range(len(rows))), defaultdict(list)
    for slot, row in live:
        if not math.isfinite(peaks[slot]):
            row.error = not_a_number(row.name)
        elif row.search:
            searches[row.search].append(slot)
        elif not row.error:
            with row.failing_alone():
                row.add(picked[slot], logits[slot])
    for search, slots in searches.items():
        with rows[slots[0]].failing_alone():
            parents = _advance_beams(search, [rows[slot] for slot in slots], logits[slots])
            for slot, parent in zip(slots, parents, strict=False):
                sources[slot] = slots[parent]
    return sources


def _advance_beams(search: Search, rows: Sequence[Row], logits: Tensor) -> list[int]:
    logprobs = torch.stack(list(map(Row.allowed, rows, logits.float().log_softmax(1))))
    beams = [row.tokens for row in rows]
    running = search.advance(beams, logprobs, rows[0].end_ids, rows[0].max_new_tokens)
    running = list(itertools.islice(itertools.cycle(running), len(rows)))  # there may be fewer
    for row, (parent, token) in zip(rows, running, strict=False):
        row.tokens = [*beams[parent], token]
    for row in rows[len(running) :]:
        row.finish_reason = "stop"
    return [parent for parent, _ in running]
