"""From a conversation to a prompt that has all of it, through the tokenizer's chat template."""

import contextlib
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
from .families import THINK
from .messages import REASONING_FIELDS, Conversation, Message
from .rewrites import Rewrite
from .tracing import Trace

# Beside the arguments of `apply_chat_template`: the renderer's own, and the functions of templates.
_RESERVED = (
    "self", "messages", "conversations", "raise_exception", "strftime_now", "namespace", "range",
    "dict",
)  # fmt: skip
_THOUGHT_TOKENS = THINK.opening, THINK.closing  # which an assistant's text may hold on purpose
_TAGGED_CALL = "<tool_call>\n{}\n</tool_call>"
_CALLS_AS_TEXT = 10  # the harm of these two steps, which is the greatest
_TOOLS_AS_TEXT = 11


class Prompt(NamedTuple):
    ids: list[int]
    ending: str  # its last part, which has no user's text, and may have begun the answer
    has_json_calls: bool  # it asks for calls as plain JSON, or shows earlier ones so


class _Step(NamedTuple):
    rewrite: Rewrite
    harm: int  # how far it takes a prompt from those that the model was trained on


class _RefusalError(ValueError):
    """The template raises an error, or leaves a text out."""


class ChatTemplate:
    """Turns conversations into prompts.

    `trusts_assistant` lets the assistant's text hold any mark that is not a special token. In a
    data set, that text has calls on purpose. On a server, it may quote a user.
    """

    def __init__(
        self, tokenizer: Any, controls: ControlTokens, trusts_assistant: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        marks = controls.by_id.values() if trusts_assistant else _THOUGHT_TOKENS
        self._assistants_marks = set(marks) - controls.special
        self._source = template_source(tokenizer)
        self._knows_reasoning = bool(re.search("think|reasoning", self._source, re.IGNORECASE))
        self._lock = threading.Lock()

    def prompt(
        self, reader: PromptReader, name: str, chat: Conversation, options: Mapping[str, Any],
        needs_tools_as_text: bool = False, only_function: str | None = None,
    ) -> Prompt:  # fmt: skip
        """Renders and tokenizes a conversation. `options` are those of `apply_chat_template`.

        `only_function` is one whose bare arguments will be enforced.
        """
        if chat.tools and not needs_tools_as_text and self._hides_definitions:
            chat = rewrites.flat_schemas(chat)
        first_thought = _current_turn(chat.messages) if self._knows_reasoning else 0
        continued = None
        if options.get("continue_final_message"):
            continued = self._as_the_parser_sees(chat.messages[-1]["content"])
        trace = Trace(chat, first_thought, continued)
        # SmolLM3's template asks for calls in tags, and renders none.
        has_tags = "<tool_call>" in self._source and not needs_tools_as_text
        steps = _all_steps(first_thought, only_function, has_tags)
        needed = [step for step in steps if needs_tools_as_text and step.harm >= _CALLS_AS_TEXT]
        try:
            steps, traced = self._fit(trace, steps, needed, options)
            fitted = _rewritten(chat, steps)
            text = self._render(self._tokenizer, fitted, tokenize=False, **options)
            if any(step.rewrite is rewrites.hidden_ends_of_thought for step in steps):
                text = text.replace(rewrites.HIDDEN_END_OF_THOUGHT, "</think>")
            check_text(name, text, self._tokenizer)
            ids = reader.read_text(name, text, special_tokens=False)  # the template has them
            if spelled := self._spelled_tokens(name, ids, chat, options):
                ids = reader.read(name, self._sanitized(fitted, spelled, options))
        except _RefusalError as error:
            raise ValueError(f"the chat template refuses {name}: {error}") from error
        begins_answer = options.get("add_generation_prompt") or continued is not None
        least_harm = _TOOLS_AS_TEXT if has_tags else _CALLS_AS_TEXT
        has_json_calls = bool(chat.tools) and any(step.harm >= least_harm for step in steps)
        return Prompt(ids, trace.ending(traced) if begins_answer else "", has_json_calls)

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
        if not variables and (effort != "none" or self._always_reasons):
            raise ValueError(
                f"reasoning_effort of {effort!r} cannot reach this model: its chat template takes "
                "neither reasoning_effort nor enable_thinking"
            )
        return variables

    @functools.cached_property
    def _hides_definitions(self) -> bool:
        """Whether it shows a tool, and not the `$defs` of its parameters."""
        parameters = {"type": "object", "properties": {}, "$defs": {"ProbeType": {}}}
        function = {"name": "probe_tool", "description": "", "parameters": parameters}
        prompt = self._probe([{"type": "function", "function": function}])
        return "probe_tool" in prompt and "ProbeType" not in prompt

    @functools.cached_property
    def _always_reasons(self) -> bool:
        return self._probe([]).rstrip().endswith(THINK.opening)

    def _probe(self, tools: list[dict[str, Any]]) -> str:
        chat = Conversation([{"role": "user", "content": "a"}], tools)
        try:
            options = {"tokenize": False, "add_generation_prompt": True}
            return str(self._render(self._tokenizer, chat, **options))
        except _RefusalError:
            return ""

    def _fit(
        self, trace: Trace, steps: list[_Step], needed: list[_Step], options: Mapping[str, Any]
    ) -> tuple[list[_Step], str]:
        """The steps with which the template keeps everything, and the traced prompt.

        If `needed` is not enough, this begins with all, and leaves out each that it can do without.
        """
        with contextlib.suppress(_RefusalError):
            return needed, self._traced(trace, _rewritten(trace.chat, needed), options)
        fitted = _rewritten(trace.chat, steps)
        traced = self._traced(trace, fitted, options)
        for step in sorted(steps, key=lambda step: -step.harm):
            fewer = [other for other in steps if other is not step or step in needed]
            candidate = _rewritten(trace.chat, fewer)
            with contextlib.suppress(_RefusalError):
                if candidate != fitted:
                    traced = self._traced(trace, candidate, options)
                fitted = candidate
                steps = fewer
        return steps, traced

    def _traced(self, trace: Trace, chat: Conversation, options: Mapping[str, Any]) -> str:
        prompt: str = self._render(self._tokenizer, chat, tokenize=False, **options)
        if fault := trace.fault(prompt):
            raise _RefusalError(fault)
        return prompt

    def _render(self, tokenizer: Any, chat: Conversation, **options: Any) -> Any:
        messages = list(map(_with_all_reasoning_fields, chat.messages))
        try:
            return tokenizer.apply_chat_template(messages, tools=chat.tools or None, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise _RefusalError(str(error)[:500]) from error

    def _as_the_parser_sees(self, continued: str) -> str:
        """A continued message, in which only the marks of a thought count as tokens."""
        marks = self._assistants_marks
        pieces = re.split(f"({'|'.join(_THOUGHT_TOKENS)})", continued)
        return "".join(each if each in marks else self._controls.broken(each) for each in pieces)

    def _spelled_tokens(
        self, name: str, ids: list[int], chat: Conversation, options: Mapping[str, Any]
    ) -> set[str]:
        """The prompt's control tokens that the caller's text spells. They must become text."""
        used = {self._controls.by_id[token] for token in self._controls.by_id.keys() & ids}
        answers = [each["content"] for each in chat.messages if each["role"] == "assistant"]
        messages = [
            each | {"content": ""} if each["role"] == "assistant" else each
            for each in chat.messages
        ]
        others = [messages, chat.tools, options]
        spelled = set()
        for part, tokens in ((answers, used - self._assistants_marks), (others, used)):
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
            return self._render(self._sanitizer, chat, **options, **how)["input_ids"]

    @functools.cached_property
    def _sanitizer(self) -> Any:
        """A copy of the tokenizer: sanitizing switches its mode, which other threads would see."""
        return copy.deepcopy(self._tokenizer)


def _all_steps(first_thought: int, only_function: str | None, has_tags: bool) -> list[_Step]:
    """Every rewrite, in the order in which they apply."""
    form = _TAGGED_CALL if has_tags else "{}"
    return [
        _Step(rewrites.hidden_ends_of_thought, 0),
        _Step(functools.partial(rewrites.reasoning_as_text, first=first_thought), 9),
        _Step(rewrites.no_silent_answers, 4),
        _Step(rewrites.whole_tools, 1),
        _Step(rewrites.short_call_ids, 2),
        _Step(rewrites.one_call_a_message, 5),
        _Step(functools.partial(rewrites.tools_as_text, only=only_function), _TOOLS_AS_TEXT),
        _Step(functools.partial(rewrites.calls_as_text, form=form), _CALLS_AS_TEXT),
        _Step(rewrites.text_before_calls, 6),
        _Step(rewrites.one_system_message, 7),
        _Step(rewrites.system_as_user, 8),
        _Step(rewrites.alternating_roles, 3),
    ]


def _rewritten(chat: Conversation, steps: Sequence[_Step]) -> Conversation:
    for step in steps:
        chat = step.rewrite(chat)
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
