"""Decides which rows run. It refills the batch at every step, and lets requests take turns."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .rows import Group, Request, Row
from .runner import Capacity, Load, Runner

MAX_SKIPPED_REQUESTS = 64  # requests that a step looks past, so that a long queue slows none
_LOOK_AHEAD = 256  # groups that an idle runner makes ready for
# A preempted row is prefilled again. So that this takes no longer than its steps do, its turn is
# that many tokens, or that share of its length.
_TURN_TOKENS = 16
_TURN_SHARE = 1 / 8


class Step(NamedTuple):
    rows: dict[Request, list[Row]]  # that ran
    load: Load
    prompt_tokens: int  # of the rows that started
    new_tokens: int
    error: Exception | None  # of the step, or else of any one row


class Scheduler:
    """Takes requests through a runner, a step at a time.

    One thread calls `step`. Any may call `submit` and `cancel`.
    """

    def __init__(self, runner: Runner[Any]) -> None:
        self.runner = runner
        self._lock = threading.Lock()  # guards the next two, and the requests' `waiting`
        self._queue: dict[Request, None] = {}  # those with waiting groups, in the order of turns
        self.waiting_rows = 0
        self._running: list[Group] = []  # the oldest first
        self._prompt_tokens = 0

    @property
    def is_idle(self) -> bool:
        return not (self._queue or self._running)

    @property
    def running_rows(self) -> int:
        return sum(len(group.rows) for group in list(self._running))

    def requests(self) -> set[Request]:
        """The requests that have rows running or waiting."""
        with self._lock:
            return {*self._queue, *(group.request for group in self._running)}

    def submit(self, request: Request) -> None:
        with self._lock:
            if request.waiting:
                self._queue[request] = None
                self.waiting_rows += sum(len(group.rows) for group in request.waiting)

    def extend(self, request: Request, rows: Iterable[Row]) -> None:
        """Adds rows to a request, which need not have been submitted."""
        with self._lock:
            for row in rows:
                request.waiting.append(Group([row], request))
                self._queue[request] = None
                self.waiting_rows += 1

    def cancel(self, request: Request) -> None:
        """Drops a request's waiting rows. Its running ones end at the next step."""
        with self._lock:
            for group in (*request.waiting, *request.running):
                for row in group.rows:
                    row.is_cancelled = True
            self.waiting_rows -= sum(len(group.rows) for group in request.waiting)
            request.waiting.clear()
            self._queue.pop(request, None)

    def step_or_raise(self) -> list[Row]:
        """Runs a step and gives its rows. It raises the error of any one of them."""
        rows = [row for own in self.step().rows.values() for row in own]
        for row in rows:
            if row.error:
                raise row.error
        return rows

    def run(self, rows: Iterable[Row]) -> Iterator[None]:
        """Takes the rows to their ends, and yields after each step."""
        request = Request([row] for row in rows)
        if self.is_idle:
            self.runner.reserve(list(request.waiting))
        self.submit(request)
        while not self.is_idle:
            self.step_or_raise()
            yield

    def step(self) -> Step:
        """Runs one step.

        If the model fails, the rows of one request get the error. Several go on, each alone.
        """
        with torch.no_grad():
            self._prompt_tokens = 0
            self._retire()
            self._fill()
            plan = self.runner.plan(self._running) if self._running else None
            groups = plan.groups if plan else []
            load = Load()
            rows: dict[Request, list[Row]] = defaultdict(list)
            for group in groups:
                rows[group.request] += group.rows
            before = _count_tokens(groups)
            failure = None
            try:
                load = self.runner.run(plan) if groups else load
            except Exception as error:
                failure = error
                self._isolate(groups, error)
            else:
                # A piece of a prompt proves too little: it is computed again after each failure.
                if _count_tokens(groups) > before or not all(group.is_live for group in groups):
                    for request in rows:
                        request.is_suspect = False
            for row in itertools.chain.from_iterable(rows.values()):
                failure = failure or row.error
                if isinstance(cause := row.error, torch.OutOfMemoryError):
                    row.error = self.runner.explained(cause, row.params.max_new_tokens > 0)
            self._retire()
        return Step(rows, load, self._prompt_tokens, _count_tokens(groups) - before, failure)

    def _fill(self) -> None:
        memory = self.runner.memory()
        for group in list(self._running):  # they have grown
            if not memory.try_add(group) and self.runner.can_preempt:
                self._preempt(group)
        if not self._queue:
            return
        if not self._running:
            self._reserve()
        with self._lock:
            # Those with nothing running come first, or a request could keep its memory for ever.
            requests = sorted(self._queue, key=lambda request: bool(request.running))
        skipped = 0
        for request in requests:
            if skipped and not self._head(request, must_be_prefill_only=True):
                continue
            memory = self._admit(request, memory)
            if not request.running and (head := self._head(request)):
                # Memory that comes free is now this one's. Only prefill-only rows may borrow it.
                skipped += 1
                if skipped == MAX_SKIPPED_REQUESTS or head.rows[0].is_prefill_only:
                    break

    def _reserve(self) -> None:
        with self._lock:
            waiting = itertools.chain.from_iterable(request.waiting for request in self._queue)
            groups = list(itertools.islice(waiting, _LOOK_AHEAD))
        self.runner.reserve(groups)

    def _head(self, request: Request, must_be_prefill_only: bool = False) -> Group | None:
        with self._lock:
            head = request.waiting[0] if request.waiting else None
        return head if head and (head.rows[0].is_prefill_only or not must_be_prefill_only) else None

    def _admit(self, request: Request, memory: Capacity) -> Capacity:
        """Starts as many of its groups as fit. Gives the memory that is then in use."""
        batch = self.runner.batch(request.running)
        while batch and (group := self._head(request)) and batch.try_add(group):
            if not memory.try_add(group):
                if request.running or not (freed := self._make_room(group)):
                    break
                memory = freed
            self._start(group)
        return memory

    def _make_room(self, newcomer: Group) -> Capacity | None:
        """Preempts the youngest rows: any for a prefill-only row, else those whose turn is over."""
        if not self.runner.can_preempt:
            return None
        is_urgent = newcomer.rows[0].is_prefill_only
        memory = self.runner.memory()
        yielding = []
        for group in self._running:
            first = group.rows[0]
            if not first.is_prefill_only and (is_urgent or first.length >= (group.turn_ends or 0)):
                yielding.append(group)
            else:
                memory.try_add(group)
        if not memory.try_add(newcomer):
            return None
        for group in yielding:
            if not memory.try_add(group):
                self._preempt(group)
        return memory

    def _start(self, group: Group) -> None:
        request = group.request
        length = group.rows[0].length
        with self._lock:
            if not request.waiting:  # it has just been cancelled
                return
            request.running.append(request.waiting.popleft())
            self.waiting_rows -= len(group.rows)
            del self._queue[request]
            if request.waiting:  # behind all others
                self._queue[request] = None
        if group.turn_ends is None:
            self._prompt_tokens += length * len(group.rows)
        group.turn_ends = length + max(_TURN_TOKENS, int(length * _TURN_SHARE))
        self._running.append(group)

    def _preempt(self, group: Group) -> None:
        """Frees a group's memory. It keeps its tokens, and is the next of its request to run."""
        self._running.remove(group)
        self.runner.release(group)
        with self._lock:
            group.request.running.remove(group)
            if group.is_live:
                group.request.waiting.appendleft(group)
                self._queue.setdefault(group.request)
                self.waiting_rows += len(group.rows)

    def _retire(self) -> None:
        for group in [group for group in self._running if not group.is_live]:
            self._preempt(group)

    def _isolate(self, groups: list[Group], error: Exception) -> None:
        """Handles a failed step.

        Any request in the step may be to blame, so each goes on alone from where it was.
        """
        is_shared = len({group.request for group in groups}) > 1
        for group in reversed(groups):
            if is_shared:
                group.request.is_suspect = True
            else:
                group.rows[0].error = error
            self._preempt(group)


def _count_tokens(groups: Iterable[Group]) -> int:
    return sum([len(row.tokens) for group in groups for row in group.rows])
