"""The prompts of an input file: text lines, JSON Lines, a JSON array, CSV or Parquet."""

import contextlib
import itertools
import json
import os
import re
import reprlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from . import arrays, parquet, tables
from .fields import Record, find, to_record
from .lines import Lines, describe, read_pieces, suffix_of, whole_lines

_SUFFIXES = {".txt": "text", ".parquet": "parquet"}
_SUFFIXES |= dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv")
_SUFFIXES |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl")
_FIELDS = ("prompt", "text")
_MEANINGS = {
    "text": "text, a prompt on each line",
    "jsonl": "JSON Lines, or a JSON array",
    "csv": "CSV with a header",
}
_STARTS_JSON = re.compile(r'\s*((\[\s*)?\{\s*"|[\[{]\s*\{?\s*$)')
_MAX_DEPTH = 100  # far below where Python's own JSON writer would fail

Values = Iterator[tuple[str, Any]]  # each with its name


def read_records(
    path: str,
    format: str | None = None,
    field: str | None = None,
    encoding: str = "utf-8",
    on_share: Callable[[float], None] = lambda share: None,
    chats: bool = False,
) -> Iterator[Record]:
    """Yields a file's prompts. `path` may be "-". Blank lines are skipped."""
    fields: Sequence[str] = _FIELDS if field is None else (field,)
    nested_fields = (*fields, "messages") if chats and field is None else fields
    source = describe(path)
    kind = format or _SUFFIXES.get(suffix_of(path))
    if kind == "parquet" or (kind is None and _is_parquet(path)):
        yield from parquet.read_parquet(path, nested_fields, on_share)
        return
    pieces = read_pieces(path, encoding, on_share)
    pieces = itertools.dropwhile(lambda piece: not piece[1].strip(), pieces)
    if (first := next(pieces, None)) is None:
        return
    pieces = itertools.chain([first], pieces)
    lines = whole_lines(pieces, source)
    if kind is None:
        kind = "jsonl"
        if not _STARTS_JSON.match(first[1]):
            kind, lines = _table_or_text(path, lines, fields)
        others = " or ".join(f"--format {each}" for each in _MEANINGS if each != kind)
        warnings.warn(f"{source} is read as {_MEANINGS[kind]}; {others} changes that", stacklevel=1)
    elif kind == "text" and format is None:
        lines = _checked_as_text(lines, source, fields)

    if kind == "csv":
        is_csv = format == "csv" or suffix_of(path) == ".csv"
        yield from tables.read_table(lines, source, fields, is_csv)
    elif kind == "text":
        if field is not None:
            raise ValueError(f"--field needs JSON or a table, and {source} is text; pass --format")
        yield from (Record(name, text, {}) for name, text in _named(lines, source))
    elif first[1].lstrip().startswith("["):
        items = arrays.read_items((text for _, text in pieces), source)
        yield from _json_records(_objects_in_array(items, nested_fields[0]), nested_fields)
    else:
        yield from _json_records(_objects_on_lines(lines, source), nested_fields)


def _is_parquet(path: str) -> bool:
    if path == "-" or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(parquet.MAGIC)) == parquet.MAGIC


def _table_or_text(path: str, lines: Lines, fields: Collection[str]) -> tuple[str, Lines]:
    """Gives the format, and the lines again. On standard input, the first line alone decides."""
    start = tables.first_rows(lines, 1 if path == "-" else tables.HEADER_ROWS)
    # Further down, a lone word is more likely a prompt than a header.
    is_table = tables.is_header(start[0][1], fields)
    is_table = is_table or any(tables.is_header(text, fields, 2) for _, text in start[1:])
    return "csv" if is_table else "text", itertools.chain(start, lines)


def _checked_as_text(lines: Lines, source: str, fields: Collection[str]) -> Lines:
    """Refuses a .txt that has the prompt's field, as a table that a spreadsheet saved does."""
    start = tables.first_rows(lines, tables.HEADER_ROWS)
    kind = "csv" if any(tables.is_header(text, fields, 2) for _, text in start) else None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(start[0][1]), dict):
            kind = "jsonl" if find(value, fields) else None
    if kind:
        raise ValueError(
            f"{source} is named as text, and looks like {_MEANINGS[kind]}; pass --format {kind} "
            "or --format text"
        )
    return itertools.chain(start, lines)


def _named(lines: Lines, source: str) -> Iterator[tuple[str, str]]:
    for number, line in lines:
        if line.strip():
            yield f"line {number} of {source}", line.removesuffix("\n")


def _json_records(objects: Values, fields: Sequence[str]) -> Iterator[Record]:
    for name, values in objects:
        record = to_record(name, values, fields)
        # Where an object has both, this file's "text" is no stand-in for its "prompt".
        fields = [fields[0], *(each for each in fields[1:] if not find(record.others, [each]))]
        yield record


def _objects_in_array(items: Values, field: str) -> Values:
    for name, item in items:
        if not isinstance(item, (dict, str)):
            raise ValueError(f"{name} must be an object or a string, got {reprlib.repr(item)}")
        _check_depth(name, item)
        # The parser gives decimals, so that no integer overflows.
        values = json.loads(json.dumps(item, default=float))
        yield name, {field: values} if isinstance(values, str) else values


def _objects_on_lines(lines: Lines, source: str) -> Values:
    for name, text in _named(lines, source):
        advice = "JSON Lines has one object on each line"
        if text.strip() == "{":
            advice = f"it begins an indented JSON object, and {advice}, as `jq -c` writes them"
        try:
            values = json.loads(text)
        except RecursionError:
            raise _too_deep(name) from None
        except ValueError as error:
            is_syntax = isinstance(error, json.JSONDecodeError)
            reason = f"{error.msg}: column {error.colno}" if is_syntax else error  # type: ignore[attr-defined]
            raise ValueError(f"{name} is not JSON ({reason}); {advice}") from None
        if not isinstance(values, dict):
            raise ValueError(f"{name} is {reprlib.repr(values)}; {advice}")
        if text.count("[") + text.count("{") > _MAX_DEPTH:
            _check_depth(name, values)
        yield name, values


def _check_depth(name: str, value: Any) -> None:
    level: Iterable[Any] = [value]
    for _ in range(_MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, (list, dict))]
        if not containers:
            return
        level = [x for each in containers for x in (each.values() if type(each) is dict else each)]
    raise _too_deep(name)


def _too_deep(name: str) -> ValueError:
    return ValueError(f"{name} is nested more than {_MAX_DEPTH} deep")
