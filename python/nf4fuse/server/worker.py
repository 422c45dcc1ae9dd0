"""The one thread that runs the model.

A few batches run at a time, and take turns step by step. A request has one batch's worth of rows
among them, and then goes to the back of the queue, so a large one delays a small one very little.
New rows are read as a batch of their own, which then joins any other that has room.
"""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from fastapi import HTTPException

from ..inference.decoding import Decoding
from ..inference.model import Model
from ..inference.rows import Row
from .job import Job
from .metrics import Metrics
from .room import Room, is_brief

MOST_BATCHES = 4  # at a time; each holds a cache
_MOST_MISFITS = 64  # requests that a batch looks past, so that a long queue slows no step
_log = logging.getLogger("nf4fuse.server")


class Worker:
    def __init__(self, model: Model, size: int | None, budget: int | None, max_queue: int) -> None:
        self.model, self.size, self.budget, self._max_queue = model, size, budget, max_queue
        # The lock guards these three.
        self._changed = threading.Condition()
        self._waiting: dict[Job, deque[list[Row]]] = {}  # in the order of their turns
        self._queued, self._is_stopped = 0, False
        # The rest is the worker's own.
        self._batches: deque[Decoding] = deque()
        self._owners: dict[Row, Job] = {}  # of the rows in those batches
        self.metrics = Metrics(queued=lambda: self._queued, running=lambda: len(self._owners))

    def check_room(self, count: int) -> None:
        if self._queued + count > self._max_queue:
            message = f"the queue holds {self._queued} of at most {self._max_queue} prompts"
            raise HTTPException(429, f"{message}, and got {count} more", {"Retry-After": "1"})

    def submit(self, job: Job) -> None:
        groups = deque(sorted(job.groups, key=lambda group: -group[0].length))
        with self._changed:
            self.check_room(len(job.rows))
            self._waiting[job] = groups
            self._queued += len(job.rows)
            self._changed.notify()

    def cancel(self, job: Job, error: HTTPException | None = None) -> None:
        with self._changed:
            self._queued -= sum(map(len, self._waiting.pop(job, ())))
        job.end(error)

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def run(self) -> None:
        # Reading prompts takes far longer than a step. So that a stream of new ones does not stall
        # the running batches, those then get as many seconds.
        owed = 0.0
        while self._wait():
            is_idle = not self._batches
            if (is_idle or owed <= 0) and (rows := self._admit()):
                seconds = self._step(Decoding(self.model, rows, self.size))
                owed = 0.0 if is_idle else seconds
            elif self._batches:
                owed -= self._step(self._batches.popleft())

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._batches or self._is_stopped)
            return not self._is_stopped

    def _admit(self) -> list[Row]:
        if not all(batch.may_pause for batch in self._batches):
            return []
        room, running = self._room(), set(self._owners.values())
        is_full = len(self._batches) >= MOST_BATCHES  # of caches, which a brief row never keeps
        misfits = 0
        with self._changed:
            for job, groups in list(self._waiting.items()):
                if job in running or (job.is_suspect and room.rows):
                    continue
                before = len(room.rows)
                while groups and (not is_full or is_brief(groups[0][0])) and room.take(groups[0]):
                    self._owners |= dict.fromkeys(groups.popleft(), job)
                if not groups:
                    del self._waiting[job]
                if len(room.rows) == self.size or (job.is_suspect and len(room.rows) > before):
                    break
                misfits += 0 < before == len(room.rows)
                if misfits == _MOST_MISFITS:
                    break
            self._queued -= len(room.rows)
        self.metrics.note_admitted(room.rows)
        return room.rows

    def _step(self, batch: Decoding) -> float:
        """Gives the seconds that it took."""
        start, rows = time.perf_counter(), list(batch.rows)
        try:
            with torch.inference_mode():
                for other in list(self._batches):
                    if self._may_join(batch, other):
                        self._batches.remove(other)
                        rows += other.rows
                        batch.absorb(other)
                self.metrics.note_step(batch.step())
        except Exception as error:
            self._isolate(rows, error)
        else:
            self._batches.append(batch)
        self._report(rows)
        self._batches = deque(b for b in self._batches if any(r in self._owners for r in b.rows))
        return time.perf_counter() - start

    def _may_join(self, batch: Decoding, other: Decoding) -> bool:
        room, rows = self._room(), (row for row in batch.rows + other.rows if row.is_live)
        fits = (not self._owners[row].is_suspect and room.take([row]) for row in rows)
        return batch.may_join(other) and all(fits)

    def _room(self) -> Room:
        return Room(self.model, self.size, self.budget)

    def _isolate(self, rows: Sequence[Row], error: Exception) -> None:
        """Any request in the batch may be to blame, so each goes on alone from where it was."""
        jobs = self._by_job(rows)
        for job, own in jobs.items():
            if len(jobs) == 1:
                own[0].error = error
                continue
            job.is_suspect, live = True, {row for row in own if row.is_live}
            for group in job.groups:
                if live.issuperset(group):
                    with self._changed:
                        self._waiting.setdefault(job, deque()).appendleft(group)
                        self._queued += len(group)
                    for row in group:
                        del self._owners[row]

    def _report(self, rows: Sequence[Row]) -> None:
        for job, own in self._by_job(rows).items():
            if failed := next((row for row in own if row.error), None):
                _log.error("the model failed", exc_info=failed.error)
                reason = f"{failed.name} failed: {type(failed.error).__name__}: {failed.error}"
                self.cancel(job, HTTPException(500, reason))
                failed.error = None  # its traceback holds the batch's tensors
            else:
                job.note(own)
            for row in own:
                if not row.is_live:
                    del self._owners[row]
            with self._changed:
                if job in self._waiting:  # behind all that came while it ran
                    self._waiting[job] = self._waiting.pop(job)

    def _by_job(self, rows: Sequence[Row]) -> dict[Job, list[Row]]:
        jobs = defaultdict(list)
        for row in rows:
            if row in self._owners:  # a batch of a fixed size keeps its finished rows
                jobs[self._owners[row]].append(row)
        return jobs
