"""The one thread that runs the model: it steps the scheduler, and reports to each submission."""

import logging
import threading
from collections.abc import Iterable
from typing import Any

import torch
from fastapi import HTTPException

from ..engine.grammar import SchemaError
from ..engine.rows import Request, Row
from ..engine.runner import Runner
from ..engine.scheduler import Scheduler
from ..errors import DeviceMemoryError, is_device_lost
from .metrics import Metrics
from .submission import Submission

_log = logging.getLogger("nf4fuse.server")


class Worker:
    def __init__(self, runner: Runner[Any], max_queue: int) -> None:
        with torch.inference_mode():
            runner.reserve(None)
        scheduler = self._scheduler = Scheduler(runner)
        self._max_queue = max_queue
        self._is_stopped = False
        self._changed = threading.Condition()
        self.failure: str | None = None  # why no step can run any more
        self.metrics = Metrics(lambda: scheduler.waiting_rows, lambda: scheduler.running_rows)

    def check_alive(self) -> None:
        if self.failure:
            raise HTTPException(503, self.failure)

    def check_room(self, count: int) -> None:
        self.check_alive()
        if (queued := self._scheduler.waiting_rows) + count > self._max_queue:
            message = f"the queue holds {queued} of at most {self._max_queue} prompts"
            raise HTTPException(429, f"{message}, and got {count} more", {"Retry-After": "1"})

    def submit(self, submission: Submission) -> None:
        with self._changed:
            self.check_room(len(submission.rows))
            self._scheduler.submit(submission)
            self._changed.notify()

    def cancel(self, submission: Submission, error: HTTPException | None = None) -> None:
        self._scheduler.cancel(submission)
        submission.end(error)

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def run(self) -> None:
        while self._wait():
            with torch.inference_mode():
                step = self._scheduler.step()
            self.metrics.note_step(step)
            if step.error and is_device_lost(step.error, self._scheduler.runner.model.device):
                self._fail(step.error, step.rows)
                return
            for submission, rows in step.rows.items():
                assert isinstance(submission, Submission)
                self._report(submission, rows)

    def _fail(self, error: Exception, stepped: Iterable[Request]) -> None:
        """Ends every submission. Only a new process can use the device again."""
        cause = str(error).partition("\n")[0]
        with self._changed:
            self.failure = f"the device has failed, and the server must be restarted: {cause}"
        for submission in {*stepped, *self._scheduler.requests()}:
            assert isinstance(submission, Submission)
            self.cancel(submission, HTTPException(503, self.failure))

    def _wait(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: not self._scheduler.is_idle or self._is_stopped)
            return not self._is_stopped

    def _report(self, submission: Submission, rows: list[Row]) -> None:
        if failed := next((row for row in rows if row.error), None):
            if isinstance(error := failed.error, SchemaError):
                reason = str(error)
            elif isinstance(error, DeviceMemoryError):
                reason = f"{failed.name} failed: the server ran {error.with_flags()}"
                _log.error("%s", reason)
            else:
                reason = f"{failed.name} failed: {type(error).__name__}: {error}"
                _log.error("the model failed", exc_info=error)
            self.cancel(
                submission, HTTPException(400 if isinstance(error, SchemaError) else 500, reason)
            )
            for row in rows:  # a traceback holds the step's tensors
                row.is_cancelled = True
                row.error = None
        else:
            submission.note(rows)
