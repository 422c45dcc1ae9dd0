"""Where the launchers send their work, so that it can be done at once or also be recorded."""

import functools
import math
import subprocess
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .. import features
from ..allocation import free_storage, restore_storage
from ..backends import trust
from ..errors import LaunchError, is_out_of_memory
from . import target


class Queue:
    """Does the work at once, and keeps nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.target = target.current(device)
        # Without the option, a kernel's own wait for the last launch does nothing.
        overlaps = self.target.overlaps_launches and "overlap" not in features.disabled()
        self.options = {"launch_pdl": True} if overlaps else {}

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory that is the caller's until that name is asked for again."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """A function of torch's, which writes to one of its arguments."""
        function(*arguments)

    def launch(
        self, kernel: Any, programs: int, arguments: tuple[Any, ...], **options: Any
    ) -> None:
        self._launch(kernel, programs, arguments, options)

    def _launch(
        self, kernel: Any, programs: int, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """Gives the compiled kernel."""
        try:
            return kernel[(programs,)](*arguments, **options, **self.options)
        except (triton.TritonError, subprocess.SubprocessError, OSError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            missing = target.missing_tool()
            cause = f"Triton lacks {missing}" if missing else trust.summary(error)
            raise LaunchError(f"{kernel.__name__} cannot compile or launch ({cause})") from error

    def contiguous(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The tensor, or a copy if a kernel cannot read it as it lies."""
        if tensor.is_contiguous() and not tensor.is_neg() and dtype in (None, tensor.dtype):
            return tensor
        return self.copy(name, tensor, dtype)

    def copy(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        copy = self.scratch(name, tensor.shape, dtype or tensor.dtype)
        self.call(Tensor.copy_, copy, tensor)
        return copy


class Work(NamedTuple):
    """A launch of a kernel as it was compiled, or a call of any function."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]
    # Its programs, its handle, its metadata, and the compiled kernel, which owns the handle. If
    # two threads compile at once, Triton's cache keeps only one of theirs.
    launch: tuple[int, Any, Any, Any] | None = None


class Workspace:
    """Scratch memory by name. `buffers` has all that were ever given out."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers: list[Tensor] = []
        self._latest: dict[tuple[str, torch.dtype], Tensor] = {}

    def buffer(self, name: str, size: int, dtype: torch.dtype) -> Tensor:
        """A vector of at least that size."""
        buffer = self._latest.get((name, dtype))
        if buffer is None or len(buffer) < size:
            # Earlier recordings keep the old one. Doubling bounds the sum of those.
            room = size if buffer is None else max(size, 2 * len(buffer))
            with torch.inference_mode(False):  # a later call may be outside that mode
                buffer = torch.empty(room, dtype=dtype, device=self.device)
            self._latest[name, dtype] = buffer
            self.buffers.append(buffer)
        restore_storage(buffer)
        return buffer

    def free(self) -> None:
        """Frees all memory. Recorded work can run again once its buffers are restored."""
        for buffer in self.buffers:
            free_storage(buffer)


class Recorder(Queue):
    """Does the work, and keeps it for `replay`."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace.device)
        self._workspace = workspace
        self.works: list[Work] = []
        self.buffers: set[Tensor] = set()  # of the workspace, which the works use

    def scratch(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape)
        buffer = self._workspace.buffer(name, size, dtype)
        self.buffers.add(buffer)
        return buffer[:size].view(shape)

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        function(*arguments)
        self.works.append(Work(function, arguments))

    def launch(
        self, kernel: Any, programs: int, arguments: tuple[Any, ...], **options: Any
    ) -> None:
        compiled = self._launch(kernel, programs, arguments, options)
        if target.INTERPRETED:
            work = Work(functools.partial(kernel[(programs,)], **options), arguments)
        else:
            function = compiled.run
            launch = programs, compiled.function, compiled.packed_metadata, compiled
            work = Work(function, arguments, launch)
        self.works.append(work)


def replay(works: Sequence[Work], device: torch.device) -> None:
    """Does recorded work again, on the current stream.

    It calls the launcher that Triton's own `kernel[grid]` ends in, at a sixth of the cost. Nothing
    checks what the compiler assumed of the arguments, so only their addresses may have changed,
    and not their alignment.
    """
    driver = target.driver()
    with target.guard(device):
        stream = driver and driver.get_current_stream(device.index or 0)
        for function, arguments, launch in works:
            if launch is None:
                function(*arguments)
            else:
                programs, handle, metadata, _ = launch
                function(programs, 1, 1, stream, handle, metadata, None, None, None, *arguments)
