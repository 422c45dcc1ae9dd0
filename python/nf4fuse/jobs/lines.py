"""The numbered lines of a file or of standard input."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

MAX_LINE_BYTES = 16 * 2**20
_PIECE_LETTERS = 2**20
# UTF-32's marks come first, since one of them starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32", codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16",
}  # fmt: skip
# What a file with such a suffix is, which no encoding makes text.
_NOT_TEXT = {
    **dict.fromkeys((".arrow", ".feather"), "an Arrow file"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), "an Excel workbook"),
    **dict.fromkeys((".ods", ".numbers"), "a spreadsheet"), ".docx": "a Word document",
    ".pdf": "a PDF document", **dict.fromkeys((".zip", ".tar", ".tgz", ".7z"), "an archive"),
    **dict.fromkeys((".bz2", ".xz", ".zst"), "compressed, and not by gzip"),
}  # fmt: skip

Line = tuple[int, str]  # its number, and its text or a piece of that
Lines = Iterator[Line]


def describe(path: str) -> str:
    return "standard input" if path == "-" else path


def suffix_of(path: str) -> str:
    """The suffix of a file's content, under any compression."""
    return Path(path.lower().removesuffix(".gz")).suffix


def read_whole(path: str, name: str) -> bytes:
    """A file that holds one value, and so has a line's limit. `name` is for that error."""
    with Path(path).open("rb") as file:
        data = file.read(MAX_LINE_BYTES + 1)
    if len(data) > MAX_LINE_BYTES:
        raise ValueError(f"{name} is longer than the limit of 16 MiB")
    return data


def whole_lines(pieces: Lines, source: str) -> Lines:
    number = 0
    parts: list[str] = []
    size = 0
    for number, piece in pieces:
        parts.append(piece)
        size += len(piece.removesuffix("\n").encode())
        if size > MAX_LINE_BYTES:
            raise ValueError(f"line {number} of {source} is longer than the limit of 16 MiB")
        if piece.endswith("\n"):
            yield number, "".join(parts)
            parts = []
            size = 0
    if parts:
        yield number, "".join(parts)


def read_pieces(path: str, encoding: str, on_share: Callable[[float], None]) -> Lines:
    """A file's lines, with long ones in pieces: a JSON array may be one line of any length.

    Lines end at LF, CRLF or CR, each of which becomes LF; not at U+2028 and its kin.
    `on_share` is called with the share of the file that has been read, if it has a size.
    """
    if path == "-":
        if sys.stdin is None:
            raise OSError("standard input is closed")
        yield from _decode(sys.stdin.buffer, describe(path), encoding)  # type: ignore[arg-type]
        return
    with open(path, "rb") as file:
        if kind := _NOT_TEXT.get(suffix := suffix_of(path)):
            advice = "save its prompts as text, JSON, CSV or Parquet"
            raise ValueError(f"{path} is {kind}, and nf4fuse reads no {suffix}; {advice}")
        size = os.fstat(file.fileno()).st_size if file.seekable() else 0
        content = gzip.GzipFile(fileobj=file) if path.lower().endswith(".gz") else file
        try:
            for line in _decode(content, path, encoding):
                if size:
                    on_share(min(file.tell() / size, 1))
                yield line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is no whole gzip file: {error}") from None


def _decode(file: io.BufferedReader | gzip.GzipFile, source: str, encoding: str) -> Lines:
    start = file.peek(4)
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), encoding)
    # Bad bytes become surrogates. An error from the decoder would not tell their line.
    try:
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
    except LookupError:
        raise ValueError(f"--encoding must name a text encoding, got {encoding!r}") from None
    advice = f"is not {encoding} text; save it as UTF-8, or name its encoding with --encoding"
    advice += ". If it is compressed or no text at all, unpack or convert it"
    number = 1
    is_line_start = True
    try:
        while True:
            try:
                piece = text.readline(_PIECE_LETTERS)
                piece.encode()
            except UnicodeEncodeError:
                raise ValueError(f"line {number} of {source} {advice}") from None
            except UnicodeError:
                raise ValueError(f"{source}, at or after line {number}, {advice}") from None
            if not piece:
                return
            if "\0" in piece:
                raise ValueError(f"line {number} of {source} holds a NUL byte, so it {advice}")
            # Files that were joined have a mark each.
            yield number, piece.lstrip("\ufeff") if is_line_start else piece
            is_line_start = piece.endswith("\n")
            number += is_line_start
    finally:
        if not file.closed:
            text.detach()  # or it would close standard input
