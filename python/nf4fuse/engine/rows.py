"""What the scheduler runs: a request has groups, and a group has rows."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .beams import Search
from .logprobs import Logprobs
from .sampling import Sampler
from .text import Text
from .transfer import to_device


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
    logprobs: Logprobs | None = None  # of the new tokens, if it is given
    scores_prompt: bool = False  # into `prompt_logprobs`. Only then may there be no new tokens.

    tokens: list[int] = field(default_factory=list)
    prompt_logprobs: Logprobs = field(default_factory=Logprobs)
    finish_reason: str = ""  # "stop" or "length", once it has finished
    error: Exception | None = None  # that ended this row alone
    is_cancelled: bool = False  # any thread may set it
    cached_tokens: int = 0  # of its prompt, which it shared and never read
    furthest: int = 0  # the most of its tokens that a cache has held

    @property
    def is_live(self) -> bool:
        return not (self.finish_reason or self.error or self.is_cancelled)

    @property
    def awaits_scoring(self) -> bool:
        return self.scores_prompt and not self.tokens

    @property
    def is_brief(self) -> bool:
        """Whether it ends as soon as its tokens have been read."""
        return self.max_new_tokens - len(self.tokens) <= 1

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def last_token(self) -> int:
        return (self.tokens or self.prompt)[-1]

    @property
    def alternatives(self) -> int:
        return self.logprobs.alternatives if self.logprobs else 0

    @property
    def scored_alternatives(self) -> int | None:
        """None, unless its prompt awaits scoring."""
        return self.alternatives if self.awaits_scoring else None

    @property
    def needs_logits(self) -> bool:
        """Whether its next token takes more than knowing the likeliest one."""
        return bool(self.sampler.settings or self.search or self.logprobs or self.banned_after)

    def between(self, start: int, end: int) -> list[int]:
        """Its tokens at those positions."""
        split = len(self.prompt)
        return self.prompt[start:end] + self.tokens[max(start - split, 0) : max(end - split, 0)]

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
        return scores.index_fill(0, to_device(banned, scores.device), -torch.inf)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token not in self.end_ids:
            self.text.add(token)
        if token in self.end_ids or self.text.has_stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_new_tokens:
            self.finish_reason = "length"

    def end_scoring(self) -> None:
        """Once `prompt_logprobs` is whole."""
        if self.prompt_logprobs.has_nan:
            self.fail_as_not_finite()
        elif not self.max_new_tokens:
            self.finish_reason = "length"

    def fail_as_not_finite(self) -> None:
        message = f"the model's logits for {self.name} are not finite; try a wider dtype"
        self.error = FloatingPointError(message)


@dataclass(eq=False)
class Group:
    """Rows that take their steps together: one, or the beams of one prompt."""

    rows: list[Row]
    request: "Request"
    turn_ends: int | None = None  # at this length, others may take its memory. None until it runs.

    @property
    def is_live(self) -> bool:
        return all([row.is_live for row in self.rows])

    @property
    def isolation(self) -> "Request | None":
        """Only groups for which this is the same may share a step."""
        return self.request if self.request.is_suspect else None


class Request:
    """One caller's rows. Requests take turns, and the groups of one run in their order."""

    def __init__(self, groups: Iterable[list[Row]] = ()) -> None:
        self.waiting = deque(Group(rows, self) for rows in groups)
        self.running: list[Group] = []
        self.is_suspect = False  # it was in a step that failed, and so shares no other
