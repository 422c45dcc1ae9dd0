"""The bodies of requests, and the rows that they ask for."""

import reprlib
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from ...engine.logprobs import Logprobs
from ...engine.prompts import PromptReader
from ...engine.rows import Row
from ...engine.sampling import Sampler, Sampling
from ...engine.text import checked_stops
from ...packing.prompts import check_text
from ..bodies import Body
from ..service import Service, seed_or_random

MAX_ALTERNATIVES = 20
MAX_STOP_CHARACTERS = 4096  # of all stops together; the worker searches for each at every step

# They only label a request.
_IGNORED = ("user", "metadata", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
# Options that are not built, each with the values at which it would do nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,), "presence_penalty": (0,), "repetition_penalty": (1,), "min_p": (0,),
    "logit_bias": ({},), "suffix": ("",), "store": (False,), "modalities": (["text"],),
    "tools": ([],), "tool_choice": ("none", "auto"), "functions": ([],),
    "function_call": ("none", "auto"), "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"), "reasoning_effort": ("none",), "verbosity": ("medium",),
}  # fmt: skip


class StreamOptions(Body):
    include_usage: bool | None = None


class Options(Body):
    model: str = Field("", max_length=4096)  # any name means the one model
    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # vLLM's clients turn it off with -1
    seed: int | None = None
    stop: Any = ()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Completion(Options):
    prompt: Any
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_ALTERNATIVES)
    best_of: int | None = None

    @property
    def is_single(self) -> bool:
        """Whether `prompt` is one string or one list of ids."""
        prompt = self.prompt
        return not isinstance(prompt, list) or bool(prompt and type(prompt[0]) in (int, float))

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if self.is_single else self.prompt


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Any
    name: str | None = None


class Chat(Options):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)


def completion_rows(service: Service, body: Completion) -> list[list[Row]]:
    _check_extras(body)
    if body.best_of not in (None, body.n):
        raise ValueError(f"best_of is not supported, unless it equals n; got {body.best_of}")
    service.check_prompts("prompt", body.prompts, body.n)
    reader = service.reader(body.max_tokens)
    names = ["prompt"] if body.is_single else [f"prompt[{i}]" for i in range(len(body.prompt))]
    ids = list(map(reader.read, names, body.prompts))
    groups = _rows(reader, body, names, ids, body.logprobs)
    for (row,) in groups:
        row.scores_prompt = (body.echo and body.logprobs is not None) or not body.max_tokens
    return groups


def chat_rows(service: Service, body: Chat) -> list[list[Row]]:
    _check_extras(body)
    if not service.tokenizer.chat_template:
        raise ValueError("messages need a chat template, and this model has none")
    if body.top_logprobs and not body.logprobs:
        raise ValueError(f"top_logprobs of {body.top_logprobs} needs logprobs to be true")
    service.check_prompts("messages", [""], body.n)
    messages = [_plain(service, f"messages[{i}]", each) for i, each in enumerate(body.messages)]
    asked = body.max_completion_tokens or body.max_tokens
    reader = service.reader(asked or 1)
    ids = reader.read_chat("messages", messages)
    reader = service.reader(asked or reader.most_new_tokens(len(ids)), chats=True)
    return _rows(reader, body, ["messages"], [ids], body.top_logprobs if body.logprobs else None)


def _rows(
    reader: PromptReader,
    body: Options,
    names: Sequence[str],
    prompts: Sequence[list[int]],
    alternatives: int | None,
) -> list[list[Row]]:
    stops = checked_stops(_without_empty(body.stop))
    if (size := sum(map(len, stops))) > MAX_STOP_CHARACTERS:
        raise ValueError(f"stop has {size} characters, past the limit of {MAX_STOP_CHARACTERS}")
    for stop in stops:
        check_text("stop", stop, reader.tokenizer)
    sampling = Sampling(body.temperature, max(body.top_k, 0), body.top_p)
    seed, groups = seed_or_random(body.seed) % 2**64, list[list[Row]]()
    for name, prompt in zip(names, prompts, strict=True):
        for _ in range(body.n):
            row = reader.row(name, prompt, Sampler(sampling, seed, len(groups)), stops)
            row.logprobs = None if alternatives is None else Logprobs(alternatives)
            groups.append([row])
    return groups


def _without_empty(stop: Any) -> Any:
    """Clients send an empty string to mean no stop."""
    stops = [stop] if isinstance(stop, str) else stop
    return [each for each in stops if each != ""] if isinstance(stops, list) else stops


def _check_extras(body: Options) -> None:
    for name, value in (body.model_extra or {}).items():
        if name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
            raise ValueError(f"{name[:64]} is not supported, got {reprlib.repr(value)}")
    _check_inner_extras("stream_options", body.stream_options)


def _check_inner_extras(name: str, inner: Body) -> None:
    """Empty ones are neutral. Clients send a reply's message back with many of them."""
    for field, value in (inner.model_extra or {}).items():
        if value:
            raise ValueError(f"{name}.{field[:64]} is not supported, got {reprlib.repr(value)}")


def _plain(service: Service, name: str, message: Message) -> dict[str, str]:
    """As chat templates take it."""
    _check_inner_extras(name, message)
    content = message.content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        found = reprlib.repr(content)
        raise TypeError(f"{name}.content must be a string or a list of text parts, got {found}")
    plain = {"role": "system" if message.role == "developer" else message.role, "content": content}
    if message.name:
        plain["name"] = message.name
    for field, text in plain.items():
        if text:
            check_text(f"{name}.{field}", text, service.tokenizer)
    return plain


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
