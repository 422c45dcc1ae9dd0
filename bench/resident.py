"""This process's memory, on Linux."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any


def resident(field: str) -> int:
    """This process's memory in bytes: "VmRSS" is the present size, and "VmHWM" the peak."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def own_peak(work: Callable[[], Any]) -> tuple[Any, int]:
    """Runs `work`, and gives its result and the most bytes that it added, mapped files aside."""
    before, peak, done = resident("RssAnon"), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, resident("RssAnon") - before)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    result = work()
    done.set()
    watcher.join()
    return result, peak


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
