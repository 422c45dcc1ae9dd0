"""What the scheduler runs: a request has groups, and a group has rows."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..backends.sampler import Draw
from .beams import Search
from .logprobs import Logprobs
from .params import Params
from .sampler import Sampler
from .text import Text


@dataclass(eq=False)
class Row:
    """One prompt, or one beam of it, and what has become of it."""

    name: str
    prompt: list[int]
    params: Params
    text: Text
    index: int = 0  # with the seed, it fixes the row's noise
    search: Search | None = None  # shared by a prompt's beams. It has the results, and they do not.
    finishes_prompt: bool = False  # its one new token is the last of the prompt that is scored

    sampler: Sampler = field(init=False)
    logprobs: Logprobs | None = field(init=False)  # of the new tokens
    tokens: list[int] = field(default_factory=list)
    prompt_logprobs: Logprobs = field(default_factory=Logprobs)
    finish_reason: str = ""  # "stop" or "length", once it has finished
    error: Exception | None = None  # that ended this row alone
    is_cancelled: bool = False  # any thread may set it
    cached_tokens: int = 0  # of its prompt, which it shared and never computed
    max_cached_length: int = 0  # the most of its tokens that a cache has held

    def __post_init__(self) -> None:
        self.sampler = Sampler(self.params, self.index)
        self.logprobs = None if self.params.logprobs is None else Logprobs(self.params.logprobs)

    @property
    def tokens_left(self) -> int:
        """The most new tokens that it may still get."""
        return self.params.max_new_tokens - len(self.tokens)

    @property
    def is_live(self) -> bool:
        return not (self.finish_reason or self.error or self.is_cancelled)

    @property
    def awaits_scoring(self) -> bool:
        return self.params.scores_prompt and not self.tokens

    @property
    def is_prefill_only(self) -> bool:
        """Whether it ends as soon as its tokens have been prefilled."""
        return self.tokens_left <= 1

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def final_length(self) -> int:
        """The most tokens of it that a cache will hold."""
        return len(self.prompt) + max(self.params.max_new_tokens - 1, 0)

    @property
    def last_token(self) -> int:
        return (self.tokens or self.prompt)[-1]

    @property
    def alternatives(self) -> int:
        return self.logprobs.alternatives if self.logprobs else 0

    @property
    def scored_alternatives(self) -> int | None:
        """How many alternatives its prompt's scores need, or None unless it awaits scoring."""
        return self.alternatives if self.awaits_scoring else None

    @property
    def needs_logits(self) -> bool:
        """Whether it takes more of its next logits than the sampler's token."""
        return bool(self.search or self.logprobs)

    def next_draw(self, slot: int) -> Draw:
        draw = self.sampler.draw(slot, self.prompt, len(self.tokens), self.last_token)
        return draw._replace(allowed=self.sampler.allowed()) if self.params.grammar else draw

    def between(self, start: int, end: int) -> list[int]:
        """Its tokens at those positions."""
        split = len(self.prompt)
        return self.prompt[start:end] + self.tokens[max(start - split, 0) : max(end - split, 0)]

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Keeps an error as this row's own, and lets the step go on.

        Its batch mates must not be left with half a step.
        """
        try:
            yield
        except Exception as error:
            self.error = error

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token not in self.params.end_ids:
            self.sampler.add(token)
            self.text.add(token, may_stop=len(self.tokens) > self.params.min_tokens)
        end_token = token if token in self.params.end_ids else None
        is_complete = self.sampler.is_complete
        has_ended = end_token is not None or is_complete or self.text.has_stopped
        if has_ended or not self.tokens_left:
            self.text.finish(end_token, is_complete)  # what it had held back may be a stop string
            self.finish_reason = "stop" if has_ended or self.text.has_stopped else "length"
            self.sampler.finish()

    def end_scoring(self) -> None:
        """Marks the prompt as scored, once `prompt_logprobs` is whole."""
        if self.prompt_logprobs.has_nan:
            self.fail_as_not_finite()
        elif not self.params.max_new_tokens:
            self.finish_reason = "length"

    def finish_prompt(self) -> None:
        """Moves the new tokens to the prompt, once a row that `finishes_prompt` has ended."""
        self.prompt = self.prompt + self.tokens
        self.tokens = []
        self.finish_reason = "length"
        if self.logprobs:
            self.prompt_logprobs = self.prompt_logprobs.then(self.logprobs)
            self.logprobs = Logprobs(self.alternatives)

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
    def isolation(self) -> "tuple[Request | None, str | None]":
        """Only groups for which this is equal may share a step."""
        return self.request if self.request.is_suspect else None, self.rows[0].params.adapter


class Request:
    """One caller's rows. Requests take turns, and the groups of one run in their order."""

    def __init__(self, groups: Iterable[list[Row]] = ()) -> None:
        self.waiting = deque(Group(rows, self) for rows in groups)
        self.running: list[Group] = []
        self.is_suspect = False  # a step of it has failed, so it runs alone until it gets a token
