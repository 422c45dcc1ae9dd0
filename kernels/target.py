"""What the kernels are compiled for.

The answer comes from Triton's active driver and not from torch.cuda, so that the interpreter and
the tests' emulator run the real launchers on CPU tensors.
"""

import ctypes
import functools
import os
import shutil
import sysconfig
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)  # `triton.jit` too reads it at import
_STAY = nullcontext()
_FAILED_STARTS: dict[torch.device, str] = {}  # kept, since each try may run a compiler


class Target(NamedTuple):
    backend: str  # "cuda", "hip" or "interpreter"
    arch: Any  # 90 for sm_90; a name such as "gfx942" on AMD
    device_type: str  # of the tensors that it takes
    multiprocessors: int = 2
    shared_bytes: int = 2**20  # the most for a program

    @property
    def is_hopper(self) -> bool:
        return self.backend == "cuda" and self.arch == 90 and self.shared_bytes >= 227 * 1024

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch: see `portable.await_inputs`."""
        return self.backend == "cuda" and self.arch >= 90

    @property
    def before_ampere(self) -> bool:
        return self.backend == "cuda" and self.arch < 80

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether `tl.dot` uses them. For float32 it must not, as they round to 10 bits."""
        return dtype is not torch.float32 and not self.before_ampere


def driver() -> Any:
    return None if INTERPRETED else triton.runtime.driver.active


def current(device: torch.device) -> Target:
    if INTERPRETED:
        return Target("interpreter", None, "cpu")
    return _target(triton.runtime.driver.active, device)


def guard(device: torch.device) -> AbstractContextManager[object]:
    """Makes the device current: Triton launches on that one, wherever the tensors are."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return _STAY


def why_unsupported(x: Tensor) -> str | None:
    if x.device in _FAILED_STARTS:
        return _FAILED_STARTS[x.device]
    hint = "use a GPU tensor, or set TRITON_INTERPRET=1 before Triton is imported"
    try:
        target = current(x.device)
    except Exception as error:  # it builds a C module here, and asserts that it finds libcuda
        cause = str(error).partition("\n")[0]
        if not x.is_cuda:
            return f"Triton finds no GPU ({cause}); {hint}"
        missing = missing_tool() or _missing_driver(error)
        reason = (
            f"lacks {missing}" if missing else f"cannot start ({type(error).__name__}: {cause})"
        )
        return _FAILED_STARTS.setdefault(x.device, f"Triton {reason}")
    if x.device.type != target.device_type and not (INTERPRETED and x.is_cuda):
        return f"x is on device {x.device}; {hint}"
    if target.backend == "cuda" and target.arch < 75:
        return f"the kernels need sm_75 or later, got sm_{target.arch}"
    if target.before_ampere and x.dtype is torch.bfloat16:
        return f"bfloat16 needs sm_80 or later, got sm_{target.arch}; use float16"
    # All tiles fit the least that a whole card of its generation has, but for Hopper's own.
    needed = 99 if target.backend == "cuda" and not target.before_ampere else 64
    if target.shared_bytes < 1024 * needed:
        return f"the kernels need {needed} KB of shared memory, got {target.shared_bytes // 1024}"
    return None


def missing_tool() -> str | None:
    """What Triton needs to build its launchers, if this machine is without it, and the remedy."""
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "a C compiler; install gcc, or name one in CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h; install Python's headers, such as the package python3-dev"
    return None


def _missing_driver(error: Exception) -> str | None:
    missing = "libcuda.so.1; name its folder in TRITON_LIBCUDA_PATH and LD_LIBRARY_PATH"
    if torch.version.hip:
        return None
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return missing
    return missing if "libcuda" in str(error) else None


@functools.cache
def _target(driver: Any, device: torch.device) -> Target:
    with guard(device):
        found = driver.get_current_target()
        card = driver.utils.get_device_properties(driver.get_current_device())
        sizes = card["multiprocessor_count"], card["max_shared_mem"]
        return Target(found.backend, found.arch, driver.get_active_torch_device().type, *sizes)
