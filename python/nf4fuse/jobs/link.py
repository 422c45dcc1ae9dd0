"""JSON messages between two ranks, which take turns to speak."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A killed process closes its sockets at once. A machine that loses power just falls silent.
SILENCE = timedelta(minutes=2)
_START = timedelta(minutes=10)
_BEAT_SECONDS = 1


def rank_and_count() -> tuple[int, int]:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def connect() -> None:
    stdout = os.dup(1)
    os.dup2(2, 1)  # some versions of gloo greet on standard output, where the results go
    try:
        dist.init_process_group("gloo", timeout=_START)
    except RuntimeError as error:
        raise ConnectionError(f"cannot reach the other ranks: {_first_line(error)}") from error
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def disconnect() -> None:
    dist.destroy_process_group()


class Link:
    """A message is its size and then its bytes. A size of 0 is a heartbeat."""

    def __init__(self, peer: int, given_up: threading.Event) -> None:
        self.peer, self._given_up = peer, given_up

    def send(self, message: Any) -> None:
        data = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        self._move(dist.isend, torch.tensor([len(data)]))
        self._move(dist.isend, data)

    def receive(self) -> Any:
        size = torch.tensor([0])
        while not size:
            self._move(dist.irecv, size)
        data = torch.empty(int(size), dtype=torch.uint8)
        self._move(dist.irecv, data)
        return json.loads(data.numpy().tobytes())

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Sends heartbeats to the peer, which is waiting for our next message."""
        over = threading.Event()

        def beat() -> None:
            with contextlib.suppress(ConnectionError):  # the next `send` will raise it
                while not over.wait(_BEAT_SECONDS):
                    self._move(dist.isend, torch.tensor([0]))

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _move(self, start: Callable[[Tensor, int], Any], tensor: Tensor) -> None:
        if self._given_up.is_set():
            raise ConnectionError("the job has stopped")
        try:
            start(tensor, self.peer).wait(SILENCE)
        except RuntimeError as error:
            raise ConnectionError(
                f"rank {self.peer} has stopped or cannot be reached ({_first_line(error)})"
            ) from error


def _first_line(error: Exception) -> str:
    """Without the C++ file before it, or the advice after it."""
    return str(error).partition("\n")[0].split("] ", 1)[-1].split(". ")[0]
