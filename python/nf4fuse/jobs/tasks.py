"""Cuts a stream of records into batches, one window at a time.

Windows depend on the input and the micro-batch size alone. So a resumed job, on any number of
ranks, runs the very batches of an uninterrupted one.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..engine.prompts import PromptReader
from .fields import Record
from .outputs import Item, Output

WINDOW_ROWS = 1024
_WINDOW_BYTES = 2**22


class Task(NamedTuple):
    """One batch. A row that is `done` still runs with it, so that the others round as before."""

    items: list[Item]
    prompts: list[list[int]]
    done: set[int]
    ends_window: bool = False


def windows(records: Iterable[Record], size: int | None) -> Iterator[list[Item]]:
    rows = WINDOW_ROWS + -WINDOW_ROWS % (size or 1)  # so that only the last needs fillers
    window = []
    held = 0
    so_far = hashlib.sha256()
    for index, record in enumerate(records):
        content = json.dumps([record.prompt, record.others]).encode()
        digest = hashlib.sha256(content).hexdigest()[:16]
        window.append(Item(index, record, digest, so_far.hexdigest()[:16]))
        so_far.update(content)
        held += len(content)
        if len(window) == rows or held >= _WINDOW_BYTES:
            yield window
            window = []
            held = 0
    if window:
        yield window


def tasks(
    windows: Iterable[list[Item]],
    reader: PromptReader,
    encode: Callable[[Record], list[int]],
    output: Output,
    on_window: Callable[[int, int], None],
) -> Iterator[Task]:
    """The batches that are left to run. `on_window` gets its count of rows, and of done ones."""
    ready: list[Task] = []
    for window in windows:
        done = output.done(window)
        if len(done) < len(window):
            prompts = [encode(item.record) for item in window]
            for places in reader.plan(prompts):
                items = [window[place] for place in places]
                if not done.issuperset(item.index for item in items):
                    ready.append(Task(items, [prompts[place] for place in places], done))
        on_window(len(window), len(done))
        # Ranks run ahead of each other. Add nothing to their rows until all have met their input.
        if not output.has_unchecked_rows():
            yield from ready[:-1]
            yield from (task._replace(ends_window=True) for task in ready[-1:])
            ready = []
