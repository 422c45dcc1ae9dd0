"""Reads the JSON schemas of tools' parameters."""

from typing import Any

Schema = dict[str, Any]
_MOST_EXPANSIONS = 1000  # of references. Each may double a schema's size.


def types_of(schema: Any, root: Schema) -> set[str]:
    """The JSON types that a schema allows. One that says nothing counts as a string's."""
    types: set[str] = set()
    seen: set[int] = set()
    left = [schema]
    while left:
        if id(schema := left.pop()) in seen:
            continue
        seen.add(id(schema))
        if not isinstance(schema, dict):
            types.add("string")
        elif stated := schema.get("type"):
            types.update([stated] if isinstance(stated, str) else stated)
        elif values := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
            types.update(map(_type_of, values))
        elif choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            left += choices
        else:
            left.append(_target(schema.get("$ref"), root))
    return types or {"string"}


def flattened(root: Schema) -> Schema:
    """A schema with its references written out, and `nullable` in place of a choice with null.

    pydantic writes both, and templates that describe each property show neither.
    """
    expansions = 0

    def flat(value: Any, within: tuple[str, ...]) -> Any:
        nonlocal expansions
        if isinstance(value, list):
            return [flat(each, within) for each in value]
        if not isinstance(value, dict):
            return value
        rest = dict(value)
        match value:
            case {"$ref": str(name)} if name not in within and expansions < _MOST_EXPANSIONS:
                if isinstance(target := _target(name, root), dict):
                    expansions += 1
                    del rest["$ref"]
                    return flat(target | rest, (*within, name))
            case {"anyOf": [dict(own), {"type": "null"}] | [{"type": "null"}, dict(own)]}:
                del rest["anyOf"]
                if rest.get("default", ...) is None:  # on which gpt-oss's template fails
                    del rest["default"]
                return flat(own | rest | {"nullable": True}, within)
        return {key: flat(each, within) for key, each in value.items()}

    return dict(flat({key: each for key, each in root.items() if key != "$defs"}, ()))


def _type_of(value: Any) -> str:
    return {str: "string", type(None): "null"}.get(type(value), "other")


def _target(reference: Any, root: Schema) -> Any:
    """What a reference within the schema points to, or None."""
    target: Any = root
    try:
        for key in reference.removeprefix("#").split("/")[1:]:
            target = target[int(key) if isinstance(target, list) else key]
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    return target
