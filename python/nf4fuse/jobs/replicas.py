"""Shares a job's batches among replicas of the model. Each is a rank, or the first of a group.

Rank 0 alone reads the input and writes the output, so machines need no shared disk. It runs batches
too, and has a thread for each other replica, which hands it the next batch as soon as it is free.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..distributed.link import FOREVER, Link
from ..distributed.world import check_alike
from .tasks import Task

Settings = dict[str, Any]
# From requests to each of them with its results, all as JSON holds them. It may read ahead.
Compute = Callable[[Iterator[Any]], Iterator[tuple[Any, Any]]]


class Work(NamedTuple):
    settings: Settings  # which every replica must share
    tasks: Iterator[Task]
    request: Callable[[Task], Any]
    record: Callable[[Task, Any], None]


def serve(settings: Settings, compute: Compute) -> None:
    """The work of a replica other than rank 0's."""
    link = Link(0, FOREVER)
    link.send(settings)
    while (request := link.receive()) is not None:
        ((_, results),) = compute(iter([request]))
        link.send(results)


def lead(peers: Sequence[int], work: Work, compute: Compute) -> None:
    """The work of rank 0. After an error, the batches that are under way are still recorded."""
    links = [Link(peer, FOREVER) for peer in peers]
    for link in links:
        check_alike(0, work.settings, link.peer, link.receive())
    dealer = _Dealer(work)
    threads = [threading.Thread(target=dealer.feed, args=[link], daemon=True) for link in links]
    for thread in threads:
        thread.start()
    dealer.run(compute)
    for thread in threads:
        thread.join()
    if dealer.errors:
        raise dealer.errors[0]


class _Dealer:
    """Hands out tasks until there are none, or there is an error."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self.errors: list[Exception] = []
        self._taking = threading.Lock()
        self._recording = threading.Lock()

    def run(self, compute: Compute) -> None:
        taken = dict[int, Task]()

        def requests() -> Iterator[Any]:
            while task := self._take():
                taken[id(request := self._work.request(task))] = task
                yield request

        try:
            for request, results in compute(requests()):
                self._record(taken.pop(id(request)), results)
        except Exception as error:
            self.errors.append(error)

    def feed(self, link: Link) -> None:
        try:
            while task := self._take():
                link.send(self._work.request(task))
                self._record(task, link.receive())
            # After an error it gets no word. Were it to fail first, torchrun would kill this
            # process before it had said why.
            if not self.errors:
                link.send(None)
        except Exception as error:
            self.errors.append(error)

    def _take(self) -> Task | None:
        with self._taking:
            try:
                return None if self.errors else next(self._work.tasks, None)
            except Exception as error:  # noted at once, or others would take it for the end
                self.errors.append(error)
                return None

    def _record(self, task: Task, results: Any) -> None:
        with self._recording:
            self._work.record(task, results)
