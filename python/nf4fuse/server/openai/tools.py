"""What a chat's `tools` and `tool_choice` ask for: the prompt's part, and a schema."""

import re
import reprlib
from typing import Any, NamedTuple

from ...chat.calls import Functions
from ...chat.messages import checked_tools
from ...chat.schemas import Schema
from .requests import Chat

_SIMPLE_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Tools(NamedTuple):
    shown: list[Schema]  # in the prompt
    functions: Functions  # that may be called
    schema: Schema | None = None  # of the whole answer, if calls are enforced
    only: str | None = None  # the function whose bare arguments that schema is for


def plan_tools(body: Chat, answer: Schema | None) -> Tools:
    """Decides how a request's tools shape its answer.

    `answer` is the schema of `response_format`.
    """
    given = checked_tools("tools", body.tools)
    names, is_required = _choice(body.tool_choice)
    allowed = [tool for tool in given if names is None or tool["function"]["name"] in names]
    functions = {
        tool["function"]["name"]: tool["function"].get("parameters") or {"properties": {}}
        for tool in allowed
    }
    if (is_required and not functions) or set(names or ()) - functions.keys():
        found = reprlib.repr(names or body.tool_choice)
        raise ValueError(f"tools has no function for the tool_choice {found}")
    if not functions or (answer is None and not is_required):
        return Tools(allowed, functions)  # nothing could keep the model from calling the others
    if is_required and len(functions) == 1:
        ((name, parameters),) = functions.items()
        return Tools(given, functions, _arguments(parameters), name)
    options = [_call(name, parameters) for name, parameters in functions.items()]
    if answer is not None and not is_required:
        options.append(_nested(answer, "answer"))
    return Tools(given, functions, {"anyOf": options})


def _choice(choice: Any) -> tuple[list[str] | None, bool]:
    """The names that a `tool_choice` allows, or None for all, and whether one must be called."""
    match choice:
        case "none":
            return [], False
        case "auto" | "required":
            return None, choice == "required"
        case {"type": "function", "function": {"name": str(name)}}:
            return [name], True
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": tools},
        }:
            listed = checked_tools("tool_choice.allowed_tools.tools", tools)
            return [tool["function"]["name"] for tool in listed], mode == "required"
    known = "'none', 'auto', 'required', a named function or allowed_tools"
    raise ValueError(f"tool_choice must be {known}, got {reprlib.repr(choice)}")


def _arguments(parameters: Schema) -> Schema:
    """A function that simply lists its parameters gets no others, which small models would add."""
    schema: Schema = {"type": "object"} | parameters
    match schema.get("properties"), schema.get("required", []):
        case dict(listed), list(required) if schema.keys() <= _SIMPLE_KEYWORDS:
            if all(isinstance(name, str) and name in listed for name in required):
                return schema | {"additionalProperties": False}
    return schema


def _call(name: str, parameters: Schema) -> Schema:
    if not re.fullmatch(r"[\w.:-]+", name, re.ASCII):  # JSON spells these in one way
        found = reprlib.repr(name)
        raise ValueError(f"a function's name in tools must be letters, digits or _-.:, got {found}")
    arguments = _nested(_arguments(parameters), f"function:{name}")
    fields = {"name": {"const": name}, "arguments": arguments}
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields} | closed


def _nested(schema: Schema, name: str) -> Schema:
    """A schema that can stand within another.

    With an `$id`, its references still start from itself.
    """
    return {"$id": f"urn:tool:{name}"} | {k: v for k, v in schema.items() if k != "$schema"}
