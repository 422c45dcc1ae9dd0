"""A conversation, in the form that most chat templates take."""

import json
import reprlib
from typing import Any, NamedTuple

from ..packing.prompts import check_text

Message = dict[str, Any]
# Clients and templates know reasoning by all of these names. Here it has the first.
REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]


def plain_messages(name: str, messages: list[Message], tokenizer: Any) -> list[Message]:
    """Checks OpenAI's messages, and makes each content a string and each call's arguments a dict.

    A message keeps `tool_calls` and `reasoning_content` only if it has any.
    """
    return [_plain(f"{name}[{i}]", message, tokenizer) for i, message in enumerate(messages)]


def mentions_end_of_thought(message: Message) -> bool:
    """Whether an answer has `</think>` and begins with no thought. Many templates cut it there."""
    content = message["content"]
    is_answer = message["role"] == "assistant"
    return is_answer and "</think>" in content and not content.lstrip().startswith("<think>")


def checked_tools(name: str, tools: Any) -> list[dict[str, Any]]:
    if not isinstance(tools, list):
        raise ValueError(f"{name} must be a list of functions, got {reprlib.repr(tools)}")
    for number, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str(function), **others}} if function:
                if isinstance(others.get("parameters"), dict | None):
                    continue
        form = "a function with a name, whose parameters are an object"
        raise ValueError(f"{name}[{number}] must be {form}, got {reprlib.repr(tool)}")
    return tools


def _plain(name: str, message: Message, tokenizer: Any) -> Message:
    # A data frame fills the fields that a message lacks with None or NaN.
    plain = {key: value for key, value in message.items() if value is not None and value == value}
    if plain["role"] == "developer":
        plain["role"] = "system"
    if plain["role"] == "assistant":
        plain.setdefault("content", "")
    plain["content"] = _text(f"{name}.content", plain.get("content"))
    thoughts = [plain.pop(field, None) for field in REASONING_FIELDS]
    if thought := next((each for each in thoughts if each and isinstance(each, str | list)), None):
        plain["reasoning_content"] = _text(f"{name}.reasoning_content", thought)
    for field in ("content", "reasoning_content", "name"):
        if isinstance(text := plain.get(field), str) and text:
            check_text(f"{name}.{field}", text, tokenizer)
    calls = _parsed(plain.pop("tool_calls", None) or [])
    if older := _parsed(plain.pop("function_call", None)):  # OpenAI's first form, in data sets
        calls = calls or [older]
    if calls:
        if not isinstance(calls, list):
            raise TypeError(f"{name}.tool_calls must be a list, got {reprlib.repr(calls)}")
        plain["tool_calls"] = [
            _plain_call(f"{name}.tool_calls[{i}]", call) for i, call in enumerate(calls)
        ]
    return plain


def _text(name: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        texts = list(map(_text_of_part, content))
        if None not in texts:
            return "\n".join(filter(None, texts))
    raise TypeError(f"{name} must be a string or a list of text parts, got {reprlib.repr(content)}")


def _text_of_part(part: Any) -> str | None:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    return None


def _plain_call(name: str, call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function}:
            pass
        case {"name": str()}:  # as many data sets have it
            function = call
            call = {}
        case _:
            raise TypeError(f"{name} must have a function with a name, got {reprlib.repr(call)}")
    function = function | {"arguments": _parsed(function.get("arguments") or {})}
    return {"type": "function", **call, "function": function}


def _parsed(value: Any) -> Any:
    """Reads JSON text. Anything else stays as it is, such as a model's malformed arguments."""
    try:
        return json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return value
