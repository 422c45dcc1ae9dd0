"""Rows come in any order. These put them back into the input's."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from .fields import Record

Row = dict[str, Any]  # of the output, with its "index"
_BREAKS = re.compile("[\x85\u2028\u2029]")  # JSON allows them, and many readers split lines there


class Item(NamedTuple):
    index: int  # type: ignore[assignment]
    record: Record
    digest: str  # of the record
    before: str  # the digest of all earlier ones


def json_line(value: Any) -> bytes:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:  # Python reads and writes NaN and Infinity, and JSON has only null for them
        return json_line(json.loads(json.dumps(value), parse_constant=lambda _: None))
    text = _BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return text.encode(errors="backslashreplace") + b"\n"  # a lone surrogate becomes JSON's escape


@contextlib.contextmanager
def writing(name: object, advice: str = "") -> Iterator[None]:
    """The error of a full disk names no file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"cannot write {name}: {error.strerror or error}{advice}") from error


class InOrder:
    """Holds each row back until all earlier ones have come."""

    def __init__(self) -> None:
        self.next_index = 0
        self._waiting: dict[int, Row] = {}

    def release(self, rows: Iterable[Row]) -> list[Row]:
        self._waiting.update((row["index"], row) for row in rows if row["index"] >= self.next_index)
        ready = []
        while self.next_index in self._waiting:
            ready.append(self._waiting.pop(self.next_index))
            self.next_index += 1
        return ready


class Output:
    """Where a job's rows go. Only a `Journal` remembers an earlier run."""

    def begin(self, settings: dict[str, Any], tuning: dict[str, Any], seed: int) -> int:
        """Gives the seed to use."""
        return seed

    def done(self, items: Sequence[Item]) -> set[int]:
        """The indices among these that an earlier run finished. Call it in the input's order."""
        return set()

    def has_unchecked_rows(self) -> bool:
        return False

    def add(self, items: Sequence[Item], rows: Sequence[Row]) -> None:
        raise NotImplementedError

    def finish(self, count: int) -> None:
        pass


class JsonLines(Output):
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._order = InOrder()

    def add(self, items: Sequence[Item], rows: Sequence[Row]) -> None:
        with writing(self._name):
            self._file.writelines(map(json_line, self._order.release(rows)))
            self._file.flush()


class PlainText(Output):
    """Each completion and a line break, on standard output, as soon as its turn has come."""

    def __init__(self) -> None:
        self._order = InOrder()
        self._shown = 0

    @property
    def next_index(self) -> int:
        return self._order.next_index

    def preview(self, start: str) -> None:
        """Shows the start of the next row's text."""
        print(start[self._shown :], end="", flush=True)
        self._shown = len(start)

    def add(self, items: Sequence[Item], rows: Sequence[Row]) -> None:
        for row in self._order.release(rows):
            print(row["text"][self._shown :], flush=True)
            self._shown = 0
