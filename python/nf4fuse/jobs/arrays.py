"""The items of a JSON array, read as they come, so that memory does not grow with the file."""

import decimal
from collections.abc import Iterable, Iterator
from typing import Any

from ..checks import require_extra
from .lines import MAX_LINE_BYTES

_FEED_LETTERS = 2**16


def read_items(pieces: Iterable[str], source: str) -> Iterator[tuple[str, Any]]:
    """Each item's name and value. `pieces` are the file's text, cut anywhere."""
    require_extra("hf", "ijson")
    import ijson

    # Its C parser turns a lone surrogate into a question mark, which would change a user's text.
    backend = ijson.get_backend("python")
    items = ijson.sendable_list()
    parser = backend.items_coro(items, "item")
    count = 0
    size = 0
    for data in _chunks(pieces):
        fault = None
        try:
            if data:
                parser.send(data)
            else:
                parser.close()
        except (ijson.JSONError, ValueError, decimal.InvalidOperation) as error:
            fault = str(error).partition(" at ")[0]  # its position is not the file's
        size = 0 if items else size + len(data)
        for item in items:
            count += 1
            yield f"item {count} of {source}", item
        items.clear()
        if fault:
            advice = "it must be one JSON array, or JSON Lines with an object on each line"
            raise ValueError(f"{source} is not JSON after {count} items ({fault}); {advice}")
        if size > MAX_LINE_BYTES:
            raise ValueError(f"item {count + 1} of {source} is longer than the limit of 16 MiB")


def _chunks(pieces: Iterable[str]) -> Iterator[bytes]:
    """The text in small chunks, which keep few parsed items in memory. The last is empty."""
    for piece in pieces:
        for start in range(0, len(piece), _FEED_LETTERS):
            yield piece[start : start + _FEED_LETTERS].encode()
    yield b""
