"""The prompts of an input file: text lines, JSON Lines or CSV."""

import itertools
import json
import re
import reprlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from . import tables
from .fields import Record, find, to_record
from .lines import describe, read_lines, suffix_of

_SUFFIXES = {".txt": "text", ".csv": "csv", ".tsv": "csv"}
_SUFFIXES |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl")
_FIELDS = ("prompt", "text")
_MEANINGS = {
    "text": "text, a prompt on each line",
    "jsonl": "JSON Lines",
    "csv": "CSV with a header",
}
_MAX_DEPTH = 100  # far below where Python's own JSON writer would fail


def read_records(
    path: str,
    format: str | None = None,
    field: str | None = None,
    encoding: str = "utf-8",
    on_share: Callable[[float], None] = lambda share: None,
    chats: bool = False,
) -> Iterator[Record]:
    """Yields a file's prompts. `path` may be "-". Blank lines are skipped."""
    source, lines = describe(path), read_lines(path, encoding, on_share)
    lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
    if (first := next(lines, None)) is None:
        return
    lines = itertools.chain([first], lines)
    fields: Sequence[str] = _FIELDS if field is None else (field,)
    format = format or _format(path, _guess(first[1], fields))
    if format == "csv":
        yield from tables.read_table(lines, source, fields, suffix_of(path) == ".csv")
        return
    if format == "text" and field is not None:
        raise ValueError(f"--field needs JSON Lines or CSV, and {source} is text; pass --format")
    if chats and field is None:
        fields = *fields, "messages"
    for number, line in lines:
        if not line.strip():
            continue
        name, text = f"line {number} of {source}", line.removesuffix("\n")
        record = Record(name, text, {}) if format == "text" else _json_record(name, text, fields)
        # Where a line has both, this file's "text" is no stand-in for its "prompt".
        fields = [fields[0], *(each for each in fields[1:] if not find(record.others, [each]))]
        yield record


def _guess(first: str, fields: Collection[str]) -> str:
    """The format that a first line suggests."""
    if re.match(r'\s*((\[\s*)?\{\s*"|[\[{]\s*\{?\s*$)', first):  # or a document, to be refused
        return "jsonl"
    cells = [cell.strip(' "\n') for cell in re.split(f"[{tables.SEPARATORS}]", first[:4096])]
    # As in "text, and more".
    is_sentence = re.search("[,;] ", first) and any(
        " " in c for c in cells if not find([c], fields)
    )
    is_header = find(cells, fields) and not is_sentence
    return "csv" if is_header or tables.HINT.fullmatch(first) else "text"


def _format(path: str, guess: str) -> str:
    by_suffix = _SUFFIXES.get(suffix_of(path))
    if by_suffix == "text" and guess != "text":
        message = f"{path} looks like {guess}, but is read as text; --format {guess} changes that"
        warnings.warn(message, stacklevel=1)
    elif by_suffix is None:
        others = " or ".join(f"--format {each}" for each in _MEANINGS if each != guess)
        message = f"{describe(path)} is read as {_MEANINGS[guess]}; {others} changes that"
        warnings.warn(message, stacklevel=1)
    return by_suffix or guess


def _json_record(name: str, text: str, fields: Collection[str]) -> Record:
    too_deep = ValueError(f"{name} is nested more than {_MAX_DEPTH} deep")
    advice = "JSON Lines has one object on each line"
    if text.lstrip().startswith("["):
        advice = f"it begins a JSON array, and {advice}, as `jq -c '.[]'` writes them"
    elif text.strip() == "{":
        advice = f"it begins an indented JSON object, and {advice}, as `jq -c` writes them"
    try:
        values = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        is_syntax = isinstance(error, json.JSONDecodeError)
        reason = f"{error.msg}: column {error.colno}" if is_syntax else error  # type: ignore[attr-defined]
        raise ValueError(f"{name} is not JSON ({reason}); {advice}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{name} is {reprlib.repr(values)}; {advice}")
    if text.count("[") + text.count("{") > _MAX_DEPTH and _depth(values) > _MAX_DEPTH:
        raise too_deep
    return to_record(name, values, fields)


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [each for each in level if isinstance(each, (list, dict))]:
        level = [
            inner for each in level for inner in (each.values() if type(each) is dict else each)
        ]
        depth += 1
    return depth
