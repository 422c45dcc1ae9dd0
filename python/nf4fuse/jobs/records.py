"""The prompts of an input file: text lines, JSON Lines or CSV."""

import csv
import itertools
import json
import re
import reprlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .lines import MAX_LINE_BYTES, describe, read_lines

FORMATS = ("text", "jsonl", "csv")
_SUFFIXES = {".txt": "text", ".csv": "csv", ".tsv": "csv"}
_SUFFIXES |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl")
_FIELDS = ("prompt", "text")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # no line has one
_MAX_DEPTH = 100  # far below where Python's own JSON writer would fail

Lines = Iterator[tuple[int, str]]


class Record(NamedTuple):
    name: str  # for errors, such as "line 3 of prompts.txt"
    prompt: Any  # not checked yet
    others: dict[str, Any]
    may_be_empty: bool = False  # if the tokenizer or the chat template gives it a token


def read_records(
    path: str,
    format: str | None = None,
    field: str | None = None,
    encoding: str = "utf-8",
    on_share: Callable[[float], None] = lambda share: None,
) -> Iterator[Record]:
    """`path` may be "-". Blank lines are skipped."""
    source, lines = describe(path), read_lines(path, encoding, on_share)
    lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
    if (first := next(lines, None)) is None:
        return
    lines = itertools.chain([first], lines)
    fields = _FIELDS if field is None else (field,)
    format = format or _format(path, first[1], fields)
    if format == "csv":
        yield from _csv_records(lines, source, fields)
        return
    if format == "text" and field is not None:
        raise ValueError(f"--field needs JSON Lines or CSV, and {source} is text; pass --format")
    for number, line in lines:
        if line.strip():
            name, text = f"line {number} of {source}", line.removesuffix("\n")
            yield Record(name, text, {}) if format == "text" else _json_record(name, text, fields)


def _format(path: str, first: str, fields: Collection[str]) -> str:
    """By the file's suffix. Without a known one, by its first line."""
    if re.match(r'\s*\{\s*"', first):
        guess = "jsonl"
    else:
        cells = [cell.strip(' "\n') for cell in re.split(f"[{_SEPARATORS}]", first[:4096])]
        # A sentence may well start with "text,", and then goes on with spaces.
        is_header = fields is not _FIELDS or not any(" " in cell for cell in cells)
        guess = "csv" if is_header and _find(cells, fields) else "text"
    format = _SUFFIXES.get(Path(path).suffix.lower(), guess)
    if format == "text" != guess:
        message = f"{path} looks like {guess}, but is read as text; --format {guess} changes that"
        warnings.warn(message, stacklevel=1)
    elif format == "csv" and Path(path).suffix.lower() not in _SUFFIXES:
        message = f"{describe(path)} is read as CSV with a header; --format text changes that"
        warnings.warn(message, stacklevel=1)
    return format


def _find(keys: Collection[str], fields: Iterable[str]) -> list[str]:
    """The keys that stand for the first field that is there, in any letter case."""
    for field in fields:
        if field in keys:
            return [field]
        if found := [key for key in keys if key.strip().casefold() == field.casefold()]:
            return found
    return []


def _split(name: str, values: dict[str, Any], fields: Collection[str]) -> Record:
    found = _find(values, fields)
    if len(found) != 1:
        wanted, known = " or ".join(map(repr, fields)), reprlib.repr(list(values))
        count = "more than one" if found else "no"
        raise ValueError(f"{name} has {count} field {wanted} among {known}; --field names another")
    return Record(name, values.pop(found[0]), values)


def _json_record(name: str, text: str, fields: Collection[str]) -> Record:
    too_deep = ValueError(f"{name} is nested more than {_MAX_DEPTH} deep")
    advice = "JSON Lines has one object on each line"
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
    return _split(name, values, fields)


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [each for each in level if isinstance(each, (list, dict))]:
        level = [
            inner for each in level for inner in (each.values() if type(each) is dict else each)
        ]
        depth += 1
    return depth


def _csv_records(lines: Lines, source: str, fields: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    first = next(lines)
    if named := re.fullmatch(r"sep=(.)\n", first[1]):  # Excel's own hint
        first = next(lines, first)
    separator = named[1] if named else _separator(first[1], fields)
    spaced = f"{separator} " in first[1]
    rows = _csv_rows(itertools.chain([first], lines), source, separator, spaced)
    name, header = next(rows, ("", []))
    if not header:
        return
    keys = [cell.strip() for cell in header]
    _split(f"the header on {name}", dict.fromkeys(keys), fields)
    if len(set(named_keys := [key for key in keys if key])) < len(named_keys):
        raise ValueError(f"the header on {name} has a name twice: {reprlib.repr(keys)}")
    needed = max(column for column, key in enumerate(keys) if key) + 1
    for name, cells in rows:
        if len(cells) < needed or any(cell.strip() for cell in cells[len(keys) :]):
            raise ValueError(
                f"{name} has {len(cells)} cells, and the header {len(keys)}; a cell that holds "
                f"{separator!r} or a line break needs quotes"
            )
        columns = enumerate(zip(keys, cells, strict=False), 1)
        yield _split(name, {k or f"column {n}": v for n, (k, v) in columns if k or v}, fields)


def _separator(header: str, fields: Collection[str]) -> str:
    """The one that gives the most columns, with the prompt's among them."""
    best, columns = _NO_SEPARATOR, 1
    for separator in _SEPARATORS:
        cells = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
        if len(cells) > columns and _find(cells, fields):
            best, columns = separator, len(cells)
    # With no such column, any that splits the header serves to list the names in the error.
    if best == _NO_SEPARATOR and not _find([header.strip(' "\n')], fields):
        return max(_SEPARATORS, key=header.count)
    return best


def _csv_rows(
    lines: Lines, source: str, separator: str, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the name of its first line."""
    name, size = "", 0

    def watched() -> Iterator[str]:
        nonlocal name, size
        for number, line in lines:
            name, size = name or f"line {number} of {source}", size + len(line)
            if size > MAX_LINE_BYTES + 1:
                raise ValueError(f"{name} starts a row past the limit of 16 MiB; is a quote open?")
            yield line

    try:
        for cells in csv.reader(
            watched(), delimiter=separator, skipinitialspace=spaced, strict=True
        ):
            if any(cell.strip() for cell in cells):
                yield name, cells
            name, size = "", 0
    except csv.Error as error:
        raise ValueError(
            f"{name} has a quote that is not closed at its cell's end; a quote within a quoted "
            "cell must be doubled"
        ) from error
