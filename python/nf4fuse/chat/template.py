"""From a conversation to a prompt that has all of it, through the tokenizer's chat template."""

import copy
import functools
import inspect
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..engine.prompts import PromptReader
from ..packing.prompts import check_text
from . import rewrites
from .controls import ControlTokens, template_source
from .messages import REASONING_FIELDS, Conversation, Message
from .rewrites import Rewrite
from .tracing import Trace

# Beside the arguments of `apply_chat_template`: the renderer's own, and the functions of templates.
_RESERVED = (
    "self", "messages", "conversations", "raise_exception", "strftime_now", "namespace", "range",
    "dict",
)  # fmt: skip
_THOUGHT_TOKENS = "<think>", "</think>"  # which an assistant's earlier text may hold on purpose
_TAGGED_CALL = "<tool_call>\n{}\n</tool_call>"


class Prompt(NamedTuple):
    ids: list[int]
    ending: str  # its last part, which has no user's text, and may have begun the answer
    has_json_calls: bool  # it asks for calls as plain JSON, or shows earlier ones so


class _RefusalError(ValueError):
    """The template raises an error, or leaves a text out."""


class ChatTemplate:
    def __init__(self, tokenizer: Any, controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._source = template_source(tokenizer)
        self._knows_reasoning = bool(re.search("think|reasoning", self._source, re.IGNORECASE))
        self._lock = threading.Lock()

    def prompt(
        self, reader: PromptReader, name: str, chat: Conversation, options: Mapping[str, Any],
        needs_tools_as_text: bool = False,
    ) -> Prompt:  # fmt: skip
        """Renders and tokenizes a conversation. `options` are those of `apply_chat_template`."""
        first_thought = _current_turn(chat.messages) if self._knows_reasoning else 0
        continued = None
        if options.get("continue_final_message"):
            continued = self._as_the_parser_sees(chat.messages[-1]["content"])
        trace = Trace(chat, first_thought, continued)
        try:
            steps, traced = self._fit(trace, first_thought, options, needs_tools_as_text)
            fitted = _rewritten(chat, steps)
            text = self._apply(self._tokenizer, fitted, tokenize=False, **options)
            check_text(name, text, self._tokenizer)
            ids = reader.read_text(name, text, special_tokens=False)  # the template has them
            if spelled := self._spelled_tokens(name, ids, chat, options):
                ids = reader.read(name, self._sanitized(fitted, spelled, options))
        except _RefusalError as error:
            raise ValueError(f"the chat template refuses {name}: {error}") from error
        has_json_calls = bool(chat.tools) and (not fitted.tools or rewrites.calls_as_text in steps)
        return Prompt(ids, trace.ending(traced), has_json_calls)

    def check_variables(self, name: str, variables: Mapping[str, Any]) -> None:
        """A caller's variables may not replace the template, or what it is given anyway."""
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys()
        reserved = {*own, *_RESERVED, *self._tokenizer.special_tokens_map} - {"documents"}
        if taken := reserved & variables.keys():
            raise ValueError(f"{name} may not set {', '.join(sorted(taken))}")

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """The variables by which this template takes OpenAI's `reasoning_effort`."""
        variables: dict[str, Any] = {}
        if "enable_thinking" in self._source:
            variables["enable_thinking"] = effort != "none"
        if "reasoning_effort" in self._source and variables.get("enable_thinking", True):
            variables["reasoning_effort"] = effort
        if not variables and (effort != "none" or self._knows_reasoning):
            raise ValueError(
                f"reasoning_effort of {effort!r} cannot reach this model: its chat template takes "
                "neither reasoning_effort nor enable_thinking"
            )
        return variables

    def _fit(
        self, trace: Trace, first_thought: int, options: Mapping[str, Any],
        needs_tools_as_text: bool,
    ) -> tuple[list[Rewrite], str]:  # fmt: skip
        """The rewrites with which the template keeps everything, and the traced prompt.

        If it needs any, this begins with all, and leaves out each that it can do without.
        """
        calls_as_text: Rewrite = rewrites.calls_as_text
        if "<tool_call>" in self._source and not needs_tools_as_text:  # as SmolLM3's asks for them
            calls_as_text = functools.partial(rewrites.calls_as_text, form=_TAGGED_CALL)
        thoughts_as_text = functools.partial(rewrites.reasoning_as_text, first=first_thought)
        needed: list[Rewrite] = []
        if needs_tools_as_text:
            needed = [rewrites.tools_as_text, calls_as_text]
        try:
            return needed, self._traced(trace, needed, options)
        except _RefusalError:
            pass
        steps: list[Rewrite] = [  # in the order in which they apply
            thoughts_as_text,
            rewrites.whole_tools,
            rewrites.short_call_ids,
            rewrites.one_call_a_message,
            rewrites.tools_as_text,
            calls_as_text,
            rewrites.text_before_calls,
            rewrites.one_system_message,
            rewrites.system_as_user,
            rewrites.alternating_roles,
        ]
        traced = self._traced(trace, steps, options)
        most_harmful_first = [
            rewrites.tools_as_text,
            calls_as_text,
            thoughts_as_text,
            rewrites.system_as_user,
            rewrites.one_system_message,
            rewrites.text_before_calls,
            rewrites.one_call_a_message,
            rewrites.alternating_roles,
            rewrites.short_call_ids,
            rewrites.whole_tools,
        ]
        for step in most_harmful_first:
            fewer = [other for other in steps if other is not step or step in needed]
            try:
                if _rewritten(trace.chat, fewer) != _rewritten(trace.chat, steps):
                    traced = self._traced(trace, fewer, options)
                steps = fewer
            except _RefusalError:
                continue
        return steps, traced

    def _traced(self, trace: Trace, steps: Sequence[Rewrite], options: Mapping[str, Any]) -> str:
        chat = _rewritten(trace.chat, steps)
        prompt: str = self._apply(self._tokenizer, chat, tokenize=False, **options)
        if fault := trace.fault(prompt):
            raise _RefusalError(fault)
        return prompt

    def _apply(self, tokenizer: Any, chat: Conversation, **options: Any) -> Any:
        messages = list(map(_with_all_reasoning_fields, chat.messages))
        try:
            return tokenizer.apply_chat_template(messages, tools=chat.tools or None, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise _RefusalError(str(error)[:500]) from error

    def _as_the_parser_sees(self, continued: str) -> str:
        """A continued message, in which only the marks of a thought count as tokens."""
        marks = set(_THOUGHT_TOKENS) - self._controls.special
        pieces = re.split(f"({'|'.join(_THOUGHT_TOKENS)})", continued)
        return "".join(each if each in marks else self._controls.broken(each) for each in pieces)

    def _spelled_tokens(
        self, name: str, ids: list[int], chat: Conversation, options: Mapping[str, Any]
    ) -> set[str]:
        """The prompt's control tokens that the caller's text spells. They must become text."""
        used = {self._controls.by_id[token] for token in self._controls.by_id.keys() & ids}
        foreign = used - (set(_THOUGHT_TOKENS) - self._controls.special)
        spelled = set()
        for part in [*chat.messages, {"tools": chat.tools, "options": options}]:
            tokens = foreign if part.get("role") == "assistant" else used
            for text, is_key in _strings(part):
                found = {token for token in tokens if token in text}
                if found and is_key:
                    raise ValueError(
                        f"a key in {name} spells the special token {min(found)}; rename it"
                    )
                spelled |= found
        if spelled and not hasattr(self._tokenizer, "sanitize_control_tokens"):
            raise ValueError(
                f"{name} spells the special token {min(spelled)}, which this transformers cannot "
                "send as plain text; leave it out, or upgrade transformers to 5.27"
            )
        return spelled

    def _sanitized(self, chat: Conversation, tokens: set[str], options: Mapping[str, Any]) -> Any:
        """The prompt's ids, with those tokens and all special ones as text within messages."""
        how = {"sanitize_control_tokens": True, "tokenizer_kwargs": {"verbose": False}}
        with self._lock:
            self._sanitizer.chat_control_tokens = sorted(tokens)
            return self._apply(self._sanitizer, chat, **options, **how)["input_ids"]

    @functools.cached_property
    def _sanitizer(self) -> Any:
        """A copy, since sanitizing switches a tokenizer's mode under other threads' feet."""
        return copy.deepcopy(self._tokenizer)


def _rewritten(chat: Conversation, steps: Sequence[Rewrite]) -> Conversation:
    for step in steps:
        chat = step(chat)
    return chat


def _current_turn(messages: list[Message]) -> int:
    """The index from which reasoning is still in use. Models are trained without the earlier."""
    for index in reversed(range(len(messages))):
        role = messages[index]["role"]
        if role == "user" or (role == "assistant" and "tool_calls" not in messages[index]):
            return index
    return 0


def _with_all_reasoning_fields(message: Message) -> Message:
    if "reasoning_content" not in message:
        return message
    return message | dict.fromkeys(REASONING_FIELDS, message["reasoning_content"])


def _strings(data: Any) -> Iterator[tuple[str, bool]]:
    """Every string in a JSON value, with whether it is a key."""
    values = [data]
    while values:
        if isinstance(value := values.pop(), str):
            yield value, False
        elif isinstance(value, dict):
            yield from ((str(key), True) for key in value)
            values += value.values()
        elif isinstance(value, list):
            values += value
