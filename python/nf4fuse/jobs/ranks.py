"""Shares a job's batches among ranks.

Rank 0 alone reads the input and writes the output, so machines need no shared disk. It runs batches
too, and has a thread for each other rank, which hands it the next batch as soon as it is free.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .journal import differences
from .link import Link
from .tasks import Task

Settings = dict[str, Any]
# From requests to each of them with its results, all as JSON holds them. It may read ahead.
Compute = Callable[[Iterator[Any]], Iterator[tuple[Any, Any]]]


class Work(NamedTuple):
    settings: Settings  # which every rank must share
    tasks: Iterator[Task]
    request: Callable[[Task], Any]
    record: Callable[[Task, Any], None]


def follow(prepare: Callable[[], tuple[Settings, Compute]]) -> None:
    """The whole life of a rank other than 0."""
    link = Link(0, threading.Event())
    with link.busy():
        message, compute = prepare()
    while True:
        link.send(message)
        if (request := link.receive()) is None:
            return
        with link.busy():
            ((_, message),) = compute(iter([request]))


class Leader:
    """Rank 0. Make it before loading the model, so that it hears of a rank that dies meanwhile."""

    def __init__(self, count: int) -> None:
        self._errors: list[Exception] = []
        self._settings: dict[int, Settings] = {}
        self._start = threading.Barrier(count, self._compare_settings)
        self._given_up = threading.Event()
        self._taking, self._recording = threading.Lock(), threading.Lock()
        links = [Link(peer, self._given_up) for peer in range(1, count)]
        self._threads = [threading.Thread(target=self._feed, args=[x], daemon=True) for x in links]
        for thread in self._threads:
            thread.start()

    def run(self, work: Work, compute: Compute) -> None:
        """After an error, the batches that are under way are still recorded."""
        self._work, taken = work, dict[int, Task]()

        def requests() -> Iterator[Any]:
            while task := self._take():
                taken[id(request := work.request(task))] = task
                yield request

        try:
            self._start.wait()
            for request, results in compute(requests()):
                self._record(taken.pop(id(request)), results)
        except Exception as error:
            self._fail(error)
        for thread in self._threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def close(self) -> None:
        self._given_up.set()
        self._start.abort()
        deadline = time.monotonic() + 3  # a thread notices at its next heartbeat
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        # One that waits for input, or for a silent rank, would abort Python's own shutdown.
        if any(thread.is_alive() for thread in self._threads):
            atexit.register(os._exit, 1)

    def _feed(self, link: Link) -> None:
        try:
            self._settings[link.peer] = link.receive()
            with link.busy():
                self._start.wait()
                task = self._take()
            while task:
                link.send(self._work.request(task))
                results = link.receive()
                with link.busy():
                    self._record(task, results)
                    task = self._take()
            # After an error it gets no word. Were it to fail first, torchrun would kill this
            # process before it had said why.
            if not self._errors:
                link.send(None)
        except Exception as error:
            self._fail(error)

    def _compare_settings(self) -> None:
        for peer, settings in self._settings.items():
            if change := differences(self._work.settings, settings):
                self._errors.append(ValueError(f"rank {peer} differs from rank 0: {change}"))

    def _fail(self, error: Exception) -> None:
        self._errors.append(error)
        self._start.abort()

    def _take(self) -> Task | None:
        with self._taking:
            try:
                return None if self._errors else next(self._work.tasks, None)
            except Exception as error:  # noted at once, or others would take it for the end
                self._errors.append(error)
                return None

    def _record(self, task: Task, results: Any) -> None:
        with self._recording:
            self._work.record(task, results)
