"""The bodies of requests, and which of their other fields may be ignored."""

import reprlib
from typing import Any, Literal

from pydantic import ConfigDict, Field

from ..bodies import Body, SamplingBody
from ..service import CLIENT_FIELDS

MAX_ALTERNATIVES = 20
MAX_MESSAGES = 2**16
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# They cannot change the answer: labels, and hints on billing, caching and speed.
_IGNORED = (
    *CLIENT_FIELDS,
    "metadata",
    "request_id",
    "session_id",
    "chat_id",
    "id",
    "store",
    "service_tier",
    "priority",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_prompt",
    "cache_control",
    "keep_alive",
    "prediction",
    "parallel_tool_calls",
    "usage",
)
# Likewise in a message, where clients send back what they made of a reply.
_IGNORED_IN_MESSAGES = ("id", "cache_control", "annotations", "parsed", "provider_specific_fields")
# Options that are not built, each with the values at which it would do nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "suffix": ("",),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "echo": (False,),
    "best_of": (1,),
    "skip_special_tokens": (True,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "typical_p": (1,),
}


class StreamOptions(Body):
    """Any others are ignored, as they only shape the stream."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Body):
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Options(SamplingBody):
    model: str = Field("", max_length=4096)
    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = None
    stop: Any = ()
    stop_token_ids: list[int] = Field(default_factory=list, fail_fast=True, max_length=4096)
    max_completion_tokens: int | None = Field(None, ge=1)
    response_format: ResponseFormat = ResponseFormat(type="text")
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


class _Closed(Body):
    """A body whose unknown fields are dropped."""

    model_config = ConfigDict(extra="ignore")


class Called(_Closed):
    name: str
    arguments: Any = "{}"


class Call(_Closed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    type: Literal["text", "message"] | None = None  # as lm-eval and others label one
    content: Any = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # its other names
    thinking: str | None = None
    tool_calls: list[Call] | None = Field(None, fail_fast=True, max_length=MAX_MESSAGES)
    tool_call_id: str | None = None


class Chat(Options):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_ALTERNATIVES)
    tools: list[Any] = Field(default_factory=list)  # templates get them as they came
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


def check_extras(body: Options) -> None:
    for name, value in (body.model_extra or {}).items():
        if name not in _IGNORED and value not in _NEUTRAL.get(name, ()):
            raise ValueError(f"{name[:64]} is not supported, got {reprlib.repr(value)}")


def checked_message(name: str, message: Message) -> dict[str, Any]:
    """Its known fields. Empty ones are neutral: clients send a reply back with many of them."""
    extras = message.model_extra or {}
    for field, value in extras.items():
        if value and field not in _IGNORED_IN_MESSAGES:
            raise ValueError(f"{name}.{field[:64]} is not supported, got {reprlib.repr(value)}")
    fields = {field: value for field, value in message if value and field not in extras}
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id or "", "type": call.type, "function": dict(call.function)}
            for call in message.tool_calls
        ]
    fields.pop("type", None)
    refusal = fields.pop("refusal", None)
    return fields | {"content": message.content or refusal or message.content}
