"""An output file that survives a kill. docs/jobs.md gives the working file's format.

Rows are appended to OUTPUT.partial as they finish. Only when all are there does OUTPUT appear.
"""

import contextlib
import fcntl
import filecmp
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..checks import differences
from .outputs import InOrder, Item, Output, Row, json_line, writing

VERSION = 1
_START = b'{"nf4fuse_job": '
_MAX_HEADER_BYTES = 2**24
# What a header that lacks a key ran with.
_OLDER_SETTINGS = {
    "--quantize-experts": False, "--min-p": 0.0, "--repetition-penalty": 1.0,
    "--presence-penalty": 0.0, "--frequency-penalty": 0.0, "--json-schema": None,
    "--generation-config": False,
}  # fmt: skip
_OLDER_TUNING = {
    "--max-cache-bytes": None,
    "--draft-tokens": None,
    "--draft-model": None,
    "--tensor-parallel": 1,
}


class _Entry(NamedTuple):
    index: int  # type: ignore[assignment]
    digest: str
    before: str
    row: Row


class Journal(Output):
    def __init__(self, output: Path, overwrite: bool) -> None:
        self.output = output
        self._overwrite = overwrite
        self.path = output.with_name(f"{output.name}.partial")
        self._file = self.path.open("a+b", buffering=0)
        try:
            self._lock()
            self._header = self._read_header()
        except BaseException:
            self._file.close()
            raise
        self._earlier = self._entries()
        self._unchecked: dict[int, _Entry] = {}  # read ahead of the input
        self._next = next(self._earlier, None)
        self._has_rows = self._next is not None
        self._has_warned = self._is_finished = False
        # With rows, the output may be this job's own, from a kill just before the end.
        if not self._has_rows and self._is_taken():
            self.close()
            raise FileExistsError(f"{output} exists; pass --overwrite to replace it")

    def close(self) -> None:
        if self._is_finished or not self._has_rows:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _is_taken(self) -> bool:
        return not self._overwrite and self.output.exists() and self.output.stat().st_size > 0

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another job is writing {self.path}") from None
        except OSError:  # some cluster file systems have no locks
            pass

    def _read_header(self) -> Any:
        with self.path.open("rb") as file:
            line = file.readline(_MAX_HEADER_BYTES)
        if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
            return None  # new, or killed while it wrote this line
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            header = json.loads(line)
            version = header["nf4fuse_job"]
            if version != VERSION:
                raise OSError(f"{self.path} has format version {version}; upgrade nf4fuse")
            kinds = {"settings": dict, "tuning": dict, "seed": int}
            if all(type(header[key]) is kind for key, kind in kinds.items()):
                return header
        raise OSError(f"{self.path} is no working file of nf4fuse, or is damaged; move it away")

    def _entries(self) -> Iterator[_Entry]:
        """The finished rows in the working file.

        A line that a kill or a full disk cut short is passed over, so its row is run again.
        """
        with self.path.open("rb") as file:
            for line in file:
                try:
                    fields = json.loads(line)
                    entry = _Entry(int(fields["row"]["index"]), **fields)
                except (ValueError, KeyError, TypeError, RecursionError):
                    continue
                yield entry

    def _write(self, data: bytes) -> None:
        with self._writing(self.path):
            while data:
                data = data[self._file.write(data) :]

    def _writing(self, path: Path) -> contextlib.AbstractContextManager[None]:
        return writing(path, f"; the finished rows are in {self.path}, so the job can resume")

    def _changed(self, what: str) -> ValueError:
        return ValueError(
            f"{what} since {self.path} was written; undo that, or delete that file to start again"
        )

    def begin(self, settings: dict[str, Any], tuning: dict[str, Any], seed: int) -> int:
        """Starts the working file, or checks that its job is this one. Gives the seed to use.

        Rows of other `settings` would be wrong. Another `tuning` only rounds otherwise.
        """
        if not self._has_rows:
            self._file.truncate(0)
            header = {"nf4fuse_job": VERSION, "settings": settings, "tuning": tuning, "seed": seed}
            self._write(json_line(header))
            return seed
        older = {key: value for key, value in _OLDER_SETTINGS.items() if key in settings}
        if change := differences(older | self._header["settings"], settings):
            raise self._changed(f"the job has changed ({change})")
        if change := differences(_OLDER_TUNING | self._header["tuning"], tuning):
            message = f"the job has changed ({change}), so the rows to come may round otherwise"
            warnings.warn(message, stacklevel=1)
        self._file.seek(-1, os.SEEK_END)
        if self._file.read(1) != b"\n":
            self._write(b"\n")
        return int(self._header["seed"])

    def done(self, items: Sequence[Item]) -> set[int]:
        found = set()
        for item in items:
            while item.index not in self._unchecked and self._next is not None:
                self._unchecked[self._next.index] = self._next._replace(row={})
                self._next = next(self._earlier, None)
            if entry := self._unchecked.pop(item.index, None):
                self._check(item, entry)
                found.add(item.index)
        return found

    def _check(self, item: Item, entry: _Entry) -> None:
        if entry.digest != item.digest:
            raise self._changed(f"the input has changed at {item.record.name}")
        # Batches run widest first, so a line that the model failed on lies among finished ones.
        if entry.before != item.before and not self._has_warned:
            self._has_warned = True
            message = f"the input has changed before {item.record.name}, in lines still to be run"
            warnings.warn(message, stacklevel=1)

    def has_unchecked_rows(self) -> bool:
        return bool(self._unchecked) or self._next is not None

    def add(self, items: Sequence[Item], rows: Sequence[Row]) -> None:
        self._has_rows = True
        pairs = zip(items, rows, strict=True)
        entries = ({"digest": i.digest, "before": i.before, "row": row} for i, row in pairs)
        self._write(b"".join(map(json_line, entries)))

    def finish(self, count: int) -> None:
        if self.has_unchecked_rows():
            raise self._changed(f"the input has become shorter, with {count} prompts,")
        ready = self.path.with_name(f"{self.path.name}.sorted")
        order = InOrder()
        try:
            with self._writing(self.output), ready.open("wb") as file:
                for entry in self._entries():
                    file.writelines(map(json_line, order.release([entry.row])))
                file.flush()
                os.fsync(file.fileno())
            if order.next_index != count:
                raise OSError(f"{self.path} has lost row {order.next_index}; run the job again")
            if self._is_taken() and not filecmp.cmp(ready, self.output, shallow=False):
                raise FileExistsError(
                    f"{self.output} exists; run the job again with --overwrite to replace it with "
                    f"the rows in {self.path}"
                )
            with self._writing(self.output):
                if self.output.exists():
                    shutil.copymode(self.output, ready)
                ready.replace(self.output)
        finally:
            ready.unlink(missing_ok=True)
        self._is_finished = True
