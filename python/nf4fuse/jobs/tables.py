"""The records of a CSV file, whose separator follows from its header."""

import csv
import itertools
import re
import reprlib
from collections.abc import Collection, Iterator, Sequence

from .fields import Record, find, no_prompt, prompt_key, to_record
from .lines import MAX_LINE_BYTES, Line, Lines

HEADER_ROWS = 10  # among which the header is looked for, below any title
_MOST_LINES_AHEAD = 1000
_SEPARATORS = ",;\t|"
_OFTEN_UNQUOTED = "\t|"  # many programs write these with no quoting, so a quote may be a stray one
_HINT = re.compile(r"sep=(.)\n")  # Excel's own first line
_NO_SEPARATOR = "\0"  # no line has one


def first_rows(lines: Lines, count: int) -> list[Line]:
    """Takes lines until that many are not blank."""
    taken = list[Line]()
    for line in itertools.islice(lines, _MOST_LINES_AHEAD):
        taken.append(line)
        count -= bool(line[1].strip())
        if not count:
            break
    return taken


def is_header(line: str, fields: Collection[str], least_columns: int = 1) -> bool:
    """Whether a line begins a table, in a file that may as well be text."""
    if _HINT.fullmatch(line):
        return True
    cells = _cells(line, _separator(line, fields))
    others = [cell for cell in cells if not find([cell], fields)]
    is_sentence = re.search("[,;] ", line) and any(" " in cell.strip() for cell in others)
    return len(others) < len(cells) >= least_columns and not is_sentence


def read_table(
    lines: Lines, source: str, fields: Collection[str], is_csv: bool
) -> Iterator[Record]:
    """Unless its suffix or a flag says that it `is_csv`, a lone column may be one of TSV."""
    start = first_rows(lines, HEADER_ROWS)
    place, separator = _find_header(start, source, fields)
    if place is None:
        return
    # Spaces after the separators belong to the cells, unless the header has them too.
    cells = _cells(start[place][1], separator, spaced=False)
    spaced = any(cell.startswith(" ") for cell in cells[1:])
    rows = _rows(itertools.chain(start[place:], lines), source, separator, spaced)
    name, header, _ = next(rows)
    keys = [cell.strip() for cell in header]
    prompt_key(f"the header on {name}", dict.fromkeys(keys), fields)
    while not keys[-1]:  # spreadsheets add empty columns
        keys.pop()
    keys = [key or f"column {number}" for number, key in enumerate(keys, 1)]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the header on {name} has a name twice: {reprlib.repr(keys)}")
    may_be_unquoted = separator in _OFTEN_UNQUOTED or (separator == _NO_SEPARATOR and not is_csv)
    for name, cells, texts in rows:
        if may_be_unquoted:
            _check_unambiguous(name, cells, texts, separator, len(keys))
        if len(cells) < len(keys) or any(cell.strip() for cell in cells[len(keys) :]):
            raise ValueError(
                f"{name} has {len(cells)} cells, and the header {len(keys)}; a cell that holds "
                f"{separator!r} or a line break needs quotes"
            )
        yield to_record(name, dict(zip(keys, cells, strict=False)), fields)


def _find_header(
    start: Sequence[Line], source: str, fields: Collection[str]
) -> tuple[int | None, str]:
    """The place of the first line that has the prompt's field, and its separator."""
    hint = _HINT.fullmatch(start[0][1])
    texts = {place: text for place, (_, text) in enumerate(start) if text.strip()}
    if hint:
        del texts[0]
    if not texts:
        return None, _NO_SEPARATOR
    separators = {place: hint[1] if hint else _separator(t, fields) for place, t in texts.items()}
    rows = {place: _cells(text, separators[place]) for place, text in texts.items()}
    place = next((place for place, cells in rows.items() if find(cells, fields)), None)
    if place is None or _continues_a_table(texts, place, separators[place]):
        widest = max(rows, key=lambda each: len(rows[each]) * (place is None or each < place))
        name = f"the header, which is taken to be line {start[widest][0]} of {source},"
        raise no_prompt(name, [cell.strip() for cell in rows[widest]], fields)
    wider = (other for other, text in texts.items() if other > place and is_header(text, fields, 2))
    if len(rows[place]) == 1 and (other := next(wider, None)):
        raise ValueError(
            f"lines {start[place][0]} and {start[other][0]} of {source} could each be its header; "
            "delete the first if it is a title, or else put the second in quotes"
        )
    if texts[place].count('"') % 2:  # a name in the header has a line break
        opening = [other for other in texts if other < place and texts[other].count('"') % 2]
        return max(opening, default=place), separators[place]
    return place, separators[place]


def _continues_a_table(texts: dict[int, str], place: int, separator: str) -> bool:
    """Whether a line is data: a title has fewer cells than the table, or a blank line below it."""
    own = _cells(texts[place], separator, spaced=False)
    for other in itertools.takewhile(texts.__contains__, range(place - 1, -1, -1)):
        cells = _cells(texts[other], separator, spaced=False)
        is_full = len(cells) == len(own) > 1 and all(map(str.strip, cells[1:]))
        if is_full and cells[1].startswith(" ") == own[1].startswith(" "):
            return True
    return False


def _check_unambiguous(
    name: str, cells: Sequence[str], texts: Sequence[str], separator: str, columns: int
) -> None:
    """Refuses a quoted cell that has swallowed what could be a whole row."""
    is_lone = separator == _NO_SEPARATOR
    has_separators = is_lone or any("\n" in cell and separator in cell for cell in cells)
    if has_separators and any(text.count(separator) >= columns - 1 for text in texts[1:]):
        remedy = "pass --format csv" if is_lone else "use commas or JSON Lines"
        raise ValueError(
            f"{name} opens a quote that makes one row of {len(texts)} lines, which may as well be "
            f"rows of their own; if so, quote its cell and double that quote, or else {remedy}"
        )


def _cells(line: str, separator: str, spaced: bool = True) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    return next(csv.reader([line], delimiter=separator, skipinitialspace=spaced))


def _separator(header: str, fields: Collection[str]) -> str:
    """The one that gives the most columns, with the prompt's among them."""
    columns = {each: _cells(header, each) for each in _NO_SEPARATOR + _SEPARATORS}
    # Without such a column, the error should still list the others.
    return max(columns, key=lambda each: (bool(find(columns[each], fields)), len(columns[each])))


def _rows(
    lines: Lines, source: str, separator: str, spaced: bool
) -> Iterator[tuple[str, list[str], list[str]]]:
    """The rows that are not blank, each with the name of its first line, and its lines' texts."""
    name = ""
    size = 0
    texts: list[str] = []

    def watched() -> Iterator[str]:
        nonlocal name, size
        for number, line in lines:
            name = name or f"line {number} of {source}"
            size = size + len(line.encode())
            if size > MAX_LINE_BYTES + 1:
                raise ValueError(f"{name} starts a row past the limit of 16 MiB; is a quote open?")
            texts.append(line)
            yield line

    try:
        for cells in csv.reader(
            watched(), delimiter=separator, skipinitialspace=spaced, strict=True
        ):
            is_empty_prompt = cells == [""] and separator == _NO_SEPARATOR  # two quotes
            if is_empty_prompt or any(cell.strip() for cell in cells):
                yield name, cells, texts
            name = ""
            size = 0
            texts = []
    except csv.Error as error:
        raise ValueError(
            f"{name} has a quote that is not closed at its cell's end; a quote within a quoted "
            "cell must be doubled"
        ) from error
