"""From the text of a finished call to its name and arguments. A malformed one gives no call."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .schemas import Schema, types_of

Functions = Mapping[str, Schema]  # the parameters of each function that may be called

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_TYPED_FORMATS = "json", "python-call-list"  # in which a string is written as one


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


def parsed_calls(field: Any, body: str, groups: dict[str, str], functions: Functions) -> list[Call]:
    """The calls in one region of a response template's `tool_calls`: all of them, or none.

    `groups` are what the region's delimiters captured.
    """
    from transformers.utils.chat_parsing.content_parsers import process_field

    try:
        if field.content == "xml-inline" and _has_stray_text(field, body):
            return []
        if field.content_args.get("unquoted_keys"):
            body = _with_quoted_keys(body, field.content_args.get("string_delims", []))
        value = process_field(body, field, groups)
        values = value if isinstance(value, list) else [value]
        return [_call(each, functions, field.content in _TYPED_FORMATS) for each in values]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return []


class JsonCall:
    """Holds back content for as long as it may be a call in plain JSON.

    That is {"name": ..., "arguments": ...} and nothing else, or the bare arguments of `only`.
    """

    def __init__(self, functions: Functions, only: str | None) -> None:
        self._only = only
        self._openings = {
            f'{{"name":{json.dumps(name, ensure_ascii=False)},"arguments":{{': name
            for name in functions
        }
        self._longest = max(map(len, self._openings), default=0)
        self._start = ""  # of the content, without white space
        self._pieces: list[str] = []

    def holds(self, text: str) -> bool:
        """Takes the next content, and says whether all so far may still be a call."""
        self._pieces.append(text)
        if self._only or len(self._start) >= self._longest:
            return True
        self._start += "".join(text.split())
        return any(each.startswith(self._start[: len(each)]) for each in self._openings)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def call(self) -> Call | None:
        text = self.text.strip()
        if self._only:
            return Call(self._only, text)
        for opening, name in self._openings.items():
            if self._start.startswith(opening) and (arguments := _last_value(text)):
                return Call(name, arguments)
        return None


def _last_value(text: str) -> str | None:
    """The first object within that JSON object, if it is whole and nothing else follows it."""
    start = text.index("{", 1)
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        json.dumps(value, allow_nan=False)
    except (RecursionError, ValueError):
        return None
    return text[start:end] if text[end:].strip() == "}" else None


def _has_stray_text(field: Any, body: str) -> bool:
    """Whether there is a broken tag, which transformers would pass over with its argument."""
    import regex

    rest = regex.sub(field.content_args["tag_pattern"], "", body, flags=regex.DOTALL)
    return bool(re.search(r"\w", re.sub(r"</\w+>", "", rest)))


def _with_quoted_keys(body: str, delimiters: list[list[str]]) -> str:
    """Quotes bare keys. transformers does so only for a word, and so not for `file-path`."""
    strings = [f"{re.escape(start)}.*?{re.escape(end)}" for start, end in delimiters]
    bare_key = r"(?<=[{,])(?P<key>[\w$@./-]+):"
    pattern = "|".join([*strings, r'"(?:\\.|[^"\\])*"?', bare_key])
    return re.sub(pattern, lambda m: f'"{m["key"]}":' if m["key"] else m[0], body, flags=re.DOTALL)


def _call(value: Any, functions: Functions, is_typed: bool) -> Call:
    function = value.get("function", value)
    parameters = functions[function["name"]]
    arguments = function.get("arguments", function.get("parameters"))
    if arguments is None and len(function) == 1:
        arguments = {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    properties = parameters.get("properties") or {}
    typed = {
        key: _typed(each, types_of(properties.get(key), parameters), is_typed)
        for key, each in arguments.items()
    }
    return Call(function["name"], json.dumps(typed, ensure_ascii=False, allow_nan=False))


def _typed(argument: Any, types: set[str], is_typed: bool) -> Any:
    """Gives an argument the type that its schema says. Some families write every one as text."""
    if not isinstance(argument, str):
        return argument
    try:
        value = json.loads(_PYTHON_CONSTANTS.get(argument.strip(), argument))
        json.dumps(value, allow_nan=False)
    except ValueError:
        return argument
    is_null = value is None and "null" in types and not is_typed
    return value if is_null or "string" not in types else argument
