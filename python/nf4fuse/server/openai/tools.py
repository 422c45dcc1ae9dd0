"""What a chat's `tools` and `tool_choice` ask for: the prompt's part, a schema and a reader."""

import functools
import itertools
import re
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..served import Served
from .calls import ChosenCall, EnforcedCall, ParsedCalls, Reader
from .requests import Chat

Schema = dict[str, Any]
_SIMPLE_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Function(NamedTuple):
    name: str
    parameters: Schema | None


class Tools(NamedTuple):
    shown: list[Schema] | None = None  # to the template
    schema: Schema | None = None  # of the whole answer, if calls are enforced
    reader: Callable[[list[int]], Reader] | None = None  # of the answer to a prompt


def plan_tools(served: Served, body: Chat, answer: Schema | None) -> Tools:
    """Decides how a request's tools shape its answer.

    `answer` is the schema of `response_format`.
    """
    functions = _allowed(body)
    may_answer = body.tool_choice == "auto"
    if not functions or (may_answer and not served.calls_tools):
        return Tools()
    if may_answer and answer is None:
        most = None if body.parallel_tool_calls else 1
        reader = functools.partial(ParsedCalls, served.tokenizer, body.tools, most)
        return Tools(body.tools, None, reader)
    shown = body.tools if served.template.knows_tools else None
    if len(functions) == 1 and not may_answer:
        return Tools(shown, _arguments(functions[0]), lambda _: EnforcedCall(functions[0].name))
    options = [_call(function, number) for number, function in enumerate(functions)]
    options += [_nested(answer, "answer")] if may_answer and answer is not None else []
    return Tools(shown, {"anyOf": options}, lambda _: ChosenCall(each.name for each in functions))


def _allowed(body: Chat) -> list[Function]:
    functions, choice = list(itertools.starmap(_function, enumerate(body.tools))), body.tool_choice
    if choice in ("auto", "none"):
        return functions if choice == "auto" else []
    if choice != "required":
        match choice:
            case {"type": "function", "function": {"name": str(name)}}:
                functions = [function for function in functions if function.name == name][:1]
            case _:
                known = "'none', 'auto', 'required' or a named function"
                raise ValueError(f"tool_choice must be {known}, got {reprlib.repr(choice)}")
    if not functions:
        raise ValueError(f"tools has no function for the tool_choice {reprlib.repr(choice)}")
    return functions


def _function(number: int, tool: Any) -> Function:
    match tool:
        case {"type": "function", "function": {"name": str(name), **others}} if name:
            if isinstance(parameters := others.get("parameters"), dict | None):
                return Function(name, parameters)
    form = "a function with a name, whose parameters are an object"
    raise ValueError(f"tools[{number}] must be {form}, got {reprlib.repr(tool)}")


def _arguments(function: Function) -> Schema:
    """A function that simply lists its parameters gets no others, which small models would add."""
    schema: Schema = {"type": "object"} | (function.parameters or {"properties": {}})
    match schema.get("properties"), schema.get("required", []):
        case dict(listed), list(required) if schema.keys() <= _SIMPLE_KEYWORDS:
            if all(isinstance(name, str) and name in listed for name in required):
                return schema | {"additionalProperties": False}
    return schema


def _call(function: Function, number: int) -> Schema:
    if not re.fullmatch(r"[\w.:-]+", function.name, re.ASCII):  # JSON spells these in one way
        found = reprlib.repr(function.name)
        raise ValueError(
            f"tools[{number}].function.name must be letters, digits or _-.:, got {found}"
        )
    fields = {"name": {"const": function.name}, "arguments": _nested(_arguments(function), number)}
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields} | closed


def _nested(schema: Schema, name: object) -> Schema:
    """A schema that can stand within another.

    With an `$id`, its references still start from itself.
    """
    return {"$id": f"urn:tool:{name}"} | {k: v for k, v in schema.items() if k != "$schema"}
