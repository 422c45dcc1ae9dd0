"""Finds the prompt among the fields of a JSON object or a table's row."""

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


def prompt_key(name: str, keys: Collection[str], fields: Collection[str]) -> str:
    """The one key that stands for the prompt."""
    if len(found := find(keys, fields)) != 1:
        raise no_prompt(name, keys, fields)
    return found[0]


def no_prompt(name: str, keys: Collection[str], fields: Collection[str]) -> ValueError:
    wanted = " or ".join(map(repr, fields))
    known = reprlib.repr(list(keys))
    count = "more than one" if find(keys, fields) else "no"
    advice = "--field names another"
    if count == "no" and find(keys, ["messages"]):
        advice = f"--chat reads the messages of JSON or Parquet, and {advice}"
    return ValueError(f"{name} has {count} field {wanted} among {known}; {advice}")


def to_record(name: str, values: dict[str, Any], fields: Collection[str]) -> Record:
    return Record(name, values.pop(prompt_key(name, values, fields)), values)
