"""The records of a CSV file, whose separator follows from its header."""

import csv
import itertools
import re
import reprlib
import warnings
from collections.abc import Collection, Iterator

from .fields import Record, find, to_record
from .lines import MAX_LINE_BYTES, Lines

SEPARATORS = ",;\t|"
HINT = re.compile(r"sep=(.)\n")  # Excel's own first line
_NO_SEPARATOR = "\0"  # no line has one


def read_table(
    lines: Lines, source: str, fields: Collection[str], is_csv: bool
) -> Iterator[Record]:
    """Unless its suffix says that it `is_csv`, a lone column may be one of TSV."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    first = next(lines)
    if hint := HINT.fullmatch(first[1]):
        first = next(lines, (0, ""))
    separator = hint[1] if hint else _separator(first[1], fields)
    # Spaces after the separators belong to the cells, unless the header has them too.
    spaced = any(cell.startswith(" ") for cell in _cells(first[1], separator, spaced=False)[1:])
    rows = _rows(itertools.chain([first], lines), source, separator, spaced)
    name, header = next(rows, ("", []))
    if not header:
        return
    keys = [cell.strip() for cell in header]
    to_record(f"the header, which is taken to be {name},", dict.fromkeys(keys), fields)
    while not keys[-1]:  # spreadsheets add empty columns
        keys.pop()
    keys = [key or f"column {number}" for number, key in enumerate(keys, 1)]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the header on {name} has a name twice: {reprlib.repr(keys)}")
    has_warned = False
    for name, cells in rows:
        if len(cells) < len(keys) or any(cell.strip() for cell in cells[len(keys) :]):
            raise ValueError(
                f"{name} has {len(cells)} cells, and the header {len(keys)}; a cell that holds "
                f"{separator!r} or a line break needs quotes"
            )
        # Many programs write TSV without quoting, and then a stray quote swallows the next rows.
        if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            message = (
                f"{name} has a quoted cell with tabs and line breaks; is its quote a stray one?"
            )
            warnings.warn(message, stacklevel=1)
        elif separator == _NO_SEPARATOR and not (is_csv or has_warned) and "\n" in cells[0]:
            has_warned, count = True, cells[0].count("\n") + 1
            message = (
                f"{name} has a quote that makes one prompt of {count} lines; is it a stray one?"
            )
            warnings.warn(f"{message} Later ones get no warning", stacklevel=1)
        yield to_record(name, dict(zip(keys, cells, strict=False)), fields)


def _cells(line: str, separator: str, spaced: bool) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=spaced))


def _separator(header: str, fields: Collection[str]) -> str:
    """The one that gives the most columns, with the prompt's among them."""
    columns = {each: _cells(header, each, spaced=True) for each in _NO_SEPARATOR + SEPARATORS}
    # Without such a column, the error should still list the others.
    return max(columns, key=lambda each: (bool(find(columns[each], fields)), len(columns[each])))


def _rows(
    lines: Lines, source: str, separator: str, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not blank, each with the name of its first line."""
    name, size = "", 0

    def watched() -> Iterator[str]:
        nonlocal name, size
        for number, line in lines:
            name, size = name or f"line {number} of {source}", size + len(line.encode())
            if size > MAX_LINE_BYTES + 1:
                raise ValueError(f"{name} starts a row past the limit of 16 MiB; is a quote open?")
            yield line

    try:
        for cells in csv.reader(
            watched(), delimiter=separator, skipinitialspace=spaced, strict=True
        ):
            is_empty_prompt = cells == [""] and separator == _NO_SEPARATOR  # two quotes
            if is_empty_prompt or any(cell.strip() for cell in cells):
                yield name, cells
            name, size = "", 0
    except csv.Error as error:
        raise ValueError(
            f"{name} has a quote that is not closed at its cell's end; a quote within a quoted "
            "cell must be doubled"
        ) from error
