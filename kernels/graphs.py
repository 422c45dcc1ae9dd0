"""Captures CUDA graphs, without the wait and the emptied allocator of `torch.cuda.graph`."""

import contextlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch

from .. import features
from . import target

Launch = Callable[[], None]


class _Capturer:
    """A stream to capture on, and a pool for what torch allocates meanwhile.

    That is cuBLAS's workspace, of which every stream gets its own. So both are used again, but by
    one caller at a time: its graphs never run at once, and may share that workspace.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph

    def capture(self, launch: Launch) -> Launch:
        first = self._first
        self._first = None  # a failure may spoil the pool
        with _ONE_CAPTURE, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if first is None:
                torch.cuda.empty_cache()  # a new pool cannot draw on what torch has cached
            graph = torch.cuda.CUDAGraph()
            # In stricter modes, other threads' work fails meanwhile, and so does the capture if
            # the garbage collector frees a graph.
            graph.capture_begin(first.pool() if first else None, "relaxed")
            try:
                launch()
            except BaseException:
                with contextlib.suppress(Exception):  # it would hide the cause
                    graph.capture_end()
                raise
            graph.capture_end()
        self._first = first or graph
        return graph.replay


_ONE_CAPTURE = threading.Lock()  # torch allows one in a process
_IDLE: dict[torch.device, list[_Capturer]] = defaultdict(list)


def graph_capturer(device: torch.device) -> Callable[[Launch], Launch] | None:
    """A function that turns launches into a graph's replay; None if there are no graphs.

    The caller must keep it for as long as it uses those graphs.
    """
    if device.type != "cuda" or target.INTERPRETED or "graphs" in features.disabled():
        return None
    try:
        capturer = _IDLE[device].pop()
    except IndexError:
        capturer = _Capturer(device)
    capture = capturer.capture  # a new object, which only the caller will hold
    weakref.finalize(capture, _IDLE[device].append, capturer)
    return capture
