"""The ranks that torchrun has started, and the connections between them."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..checks import differences

# A killed process closes its sockets at once. A machine that loses power just falls silent.
SILENCE = timedelta(minutes=2)
_START = timedelta(minutes=10)


def rank_and_count() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def gpu_of_this_rank() -> torch.device | None:
    if "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        return None
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def check_size(name: str, size: int) -> None:
    """Refuses a size of group into which the ranks do not divide."""
    if (count := rank_and_count()[1]) % size:
        raise ValueError(
            f"{name} must divide the count of ranks, which is {count}, got {size}; start the "
            f"program with torchrun --nproc-per-node {size}"
        )


def check_alike(leader: int, settings: dict[str, Any], peer: int, own: dict[str, Any]) -> None:
    """Refuses a peer whose `own` settings are not the leader's."""
    if change := differences(dict.fromkeys(own) | settings, own):
        raise ValueError(f"rank {peer} differs from rank {leader}: {change}")


def connect() -> None:
    """Starts torch's default process group, unless the program has."""
    if not dist.is_initialized():
        with _connecting():
            dist.init_process_group("gloo", timeout=_START)


def new_group(parts: Sequence[range], backend: str = "gloo") -> Any:
    """The process group of the part that has this rank. Every rank of the world must call it."""
    timeout = _START if backend == "gloo" else SILENCE  # gloo's waits each name their own
    with _connecting(), _as_batch_work():
        groups = [dist.new_group(list(part), timeout, backend) for part in parts]
    (own,) = (group for group, part in zip(groups, parts, strict=True) if dist.get_rank() in part)
    return own


@contextlib.contextmanager
def reaching(whom: str) -> Iterator[None]:
    """Turns torch's error into a short one."""
    try:
        yield
    except RuntimeError as error:
        message = f"{whom} has stopped or cannot be reached ({_first_line(error)})"
        raise ConnectionError(message) from error


@contextlib.contextmanager
def _connecting() -> Iterator[None]:
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)  # some versions of gloo greet on standard output, where the results go
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"cannot reach the other ranks: {_first_line(error)}") from error
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextlib.contextmanager
def _as_batch_work() -> Iterator[None]:
    """Threads that start meanwhile will not take a core from the thread that wakes them.

    gloo's own would, and then spin on a lock which that thread holds. With all cores busy, that
    doubles the time of an all-reduce.
    """
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # some sandboxes forbid it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _first_line(error: Exception) -> str:
    """torch's message, without the C++ file before it or the advice after it."""
    return str(error).partition("\n")[0].split("] ", 1)[-1].split(". ")[0]
