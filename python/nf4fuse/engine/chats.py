"""From OpenAI's messages to a prompt, through the tokenizer's chat template."""

import contextlib
import copy
import functools
import inspect
import json
import reprlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from ..packing.prompts import check_text
from .prompts import PromptReader

Message = dict[str, Any]
# Beside the arguments of `apply_chat_template`: the renderer's own, and the functions of templates.
_RESERVED = (
    "self", "messages", "conversations", "raise_exception", "strftime_now", "namespace", "range",
    "dict",
)  # fmt: skip
_MARK = "probe1234"  # as some templates want a call's id: nine letters or digits


def plain_messages(name: str, messages: list[Message], tokenizer: Any) -> list[Message]:
    """Rewrites OpenAI's messages as templates take them.

    The content is a string, and a call's arguments are an object.
    """
    return [_plain(f"{name}[{i}]", message, tokenizer) for i, message in enumerate(messages)]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()

    def read(
        self, reader: PromptReader, name: str, messages: list[Message], **options: Any
    ) -> list[int]:
        """The prompt's ids. `options` are those of `apply_chat_template`."""
        has_tools = any(each["role"] == "tool" or _calls(each) for each in messages)
        if has_tools and not self._shows_results:
            messages = _without_tools(messages)
        with _refusing(name):
            text = str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        check_text(name, text, self._tokenizer)
        ids = reader.read_text(name, text, special_tokens=False)  # the template has them
        used = {self._special_tokens[token] for token in self._special_tokens.keys() & ids}
        spelled = [
            (token, is_key)
            for each, is_key in _strings([messages, options])
            for token in used
            if token in each
        ]
        if not spelled:
            return ids
        self._check_sanitizable(name, spelled)
        options |= {"sanitize_control_tokens": True, "tokenizer_kwargs": {"verbose": False}}
        with self._lock, _refusing(name):
            ids = self._sanitizer.apply_chat_template(messages, **options)["input_ids"]
        return reader.read(name, ids)

    def check_variables(self, name: str, variables: Mapping[str, Any]) -> None:
        """A caller's variables may not replace the template, or what it is given anyway."""
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters.keys()
        reserved = {*own, *_RESERVED, *self._tokenizer.special_tokens_map} - {"documents"}
        if taken := reserved & variables.keys():
            raise ValueError(f"{name} may not set {', '.join(sorted(taken))}")

    @functools.cached_property
    def knows_tools(self) -> bool:
        return self._shows_mark([{"role": "user", "content": "a"}], tools=[_tool(_MARK)])

    @functools.cached_property
    def _shows_results(self) -> bool:
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {}}}
        return self._shows_mark([
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": _MARK, "tool_call_id": call["id"], "name": "f"},
        ], tools=[_tool("f")])  # fmt: skip

    def _shows_mark(self, messages: list[Message], **options: Any) -> bool:
        try:
            return _MARK in self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception:
            return False

    def _check_sanitizable(self, name: str, spelled: list[tuple[str, bool]]) -> None:
        """Refuses a special token that transformers cannot make plain text: it would end a turn."""
        for token, is_key in spelled:
            if is_key:
                raise ValueError(f"a key in {name} spells the special token {token}; rename it")
            if not hasattr(self._tokenizer, "sanitize_control_tokens"):
                raise ValueError(
                    f"{name} spells the special token {token}, which this transformers cannot send "
                    "as plain text; leave it out, or upgrade transformers to 5.27"
                )

    @functools.cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = self._tokenizer.added_tokens_decoder
        marks = getattr(self._tokenizer, "chat_control_tokens", None) or ()
        return {i: t.content for i, t in added.items() if t.special or t.content in marks}

    @functools.cached_property
    def _sanitizer(self) -> Any:
        """A copy, since sanitizing switches a tokenizer's mode under other threads' feet."""
        tokenizer = copy.deepcopy(self._tokenizer)
        # By default it would also spell out <think> and its kin, which users write on purpose.
        tokenizer.chat_control_tokens = tokenizer.chat_control_tokens or []
        return tokenizer


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the chat template refuses {name}: {str(error)[:500]}") from error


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


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "", "parameters": parameters}
    return {"type": "function", "function": function}


def _plain(name: str, message: Message, tokenizer: Any) -> Message:
    content, calls = message.get("content"), _calls(message)
    if content is None and calls:
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        found = reprlib.repr(content)
        raise TypeError(f"{name}.content must be a string or a list of text parts, got {found}")
    role = "system" if message["role"] == "developer" else message["role"]
    plain = message | {"role": role, "content": content}
    for field in ("content", "name"):
        if isinstance(text := plain.get(field), str) and text:
            check_text(f"{name}.{field}", text, tokenizer)
    if calls:
        plain["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return plain


def _calls(message: Message) -> list[Any]:
    """Reads a message's tool calls.

    In a file, the field may hold anything, such as a data frame's NaN.
    """
    return calls if isinstance(calls := message.get("tool_calls"), list) else []


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _with_parsed_arguments(call: Any) -> Any:
    """Arguments that are no JSON stay as the model wrote them."""
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except (KeyError, TypeError, ValueError, RecursionError):
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}


def _without_tools(messages: list[Message]) -> list[Message]:
    """Turns calls into text, and results into the user's, for a template that knows no tools."""
    turns = list[tuple[str, list[str]]]()
    for message in messages:
        role = "user" if message["role"] == "tool" else message["role"]
        if not turns or turns[-1][0] != role:  # many templates want the roles to alternate
            turns.append((role, []))
        calls = (json.dumps(call, ensure_ascii=False) for call in _calls(message))
        turns[-1][1].extend(filter(None, [message["content"], *calls]))
    return [{"role": role, "content": "\n".join(texts)} for role, texts in turns]
