"""Finds the prompt among the fields of a JSON object or a CSV row."""

import reprlib
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple


class Record(NamedTuple):
    name: str  # for errors, such as "line 3 of prompts.txt"
    prompt: Any  # not checked yet
    others: dict[str, Any]
    may_be_empty: bool = False  # if the tokenizer or the chat template gives it a token


def find(keys: Collection[str], fields: Iterable[str]) -> list[str]:
    """The keys that stand for the first field that is there, in any letter case."""
    for field in fields:
        if field in keys:
            return [field]
        if found := [key for key in keys if key.strip().casefold() == field.casefold()]:
            return found
    return []


def to_record(name: str, values: dict[str, Any], fields: Collection[str]) -> Record:
    found = find(values, fields)
    if len(found) != 1:
        wanted, known = " or ".join(map(repr, fields)), reprlib.repr(list(values))
        count = "more than one" if found else "no"
        advice = "--field names another"
        if not found and find(values, ["messages"]):
            advice = f"--chat reads the messages of JSON Lines, and {advice}"
        raise ValueError(f"{name} has {count} field {wanted} among {known}; {advice}")
    return Record(name, values.pop(found[0]), values)
