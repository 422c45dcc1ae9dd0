"""Whether a device's own kernels may run by default. Where we have not run, they are checked first.

That is on every GPU, and with any library outside the tested range.
"""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..checks import FLOAT_DTYPES
from ..errors import FallbackWarning, LaunchError, is_device_lost, is_out_of_memory
from . import cases, ground

HOW_TO_REPORT = "please report this to nf4fuse's maintainers, with the output of `nf4fuse check`"

_log = logging.getLogger("nf4fuse")
_lock = threading.Lock()
# By the back end, the device and the dtype: why its kernels may not run, or "".
_verdicts: dict[tuple[Any, torch.device, torch.dtype], str] = {}
_passed: set[tuple[Any, torch.device, torch.dtype]] = set()
_told: set[str] = set()
_IS_QUIET = ContextVar("is_quiet", default=False)


def why_not(backend: Any, x: Tensor) -> str:
    """Why that back end may not take input like x, or ""."""
    key = backend, x.device, x.dtype if x.dtype in FLOAT_DTYPES else torch.float32
    if key not in _verdicts:
        with _lock:
            if key not in _verdicts:
                _verdicts[key] = _judge(*key)
                if not _verdicts[key]:
                    _passed.add(key)
    return _verdicts[key]


def withdraw(device: torch.device, dtype: torch.dtype, failure: str) -> bool:
    """Ends the use of GPU kernels that had passed. False if none had, as when they were named."""
    keys = [
        key for key in list(_passed) if key[0].TRAITS.is_on_trial and key[1:] == (device, dtype)
    ]
    for key in keys:
        _verdicts[key] = _verdicts[key] or f"{failure}; {HOW_TO_REPORT}"
        warn_once(_verdicts[key])
    return bool(keys)


def withdraw_or_raise(error: LaunchError, like: Tensor) -> None:
    if not withdraw(like.device, like.dtype, str(error)):
        raise error


def warn_once(reason: str) -> None:
    if reason not in _told:
        warn(reason)


def warn(reason: str) -> None:
    if _IS_QUIET.get():
        return
    _told.add(reason)
    message = f"nf4fuse runs stock code, or where there is none its slow reference: {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=1)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Holds this thread's `warn` back, for a caller that will give the reason itself."""
    token = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(token)


def summary(error: BaseException) -> str:
    """An error in one line.

    A compiler's message begins with the source, and ends with the cause.
    """
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    line = lines[-1] if type(error).__name__ == "CompilationError" else lines[0]
    return f"{type(error).__name__}: {line[:300]}"


def verdict_on(error: Exception, what: str, device: torch.device, key: str) -> str:
    """The message for an error in the check with that key.

    A lack of memory is no failure of the check, and is raised again.
    """
    if is_out_of_memory(error):
        raise error
    failure = f"{what} ({summary(error)}); {HOW_TO_REPORT}"
    if is_device_lost(error, device):  # so that the next process has a device to use
        ground.remember(key, failure)
    return failure


def key_of(backend: Any, device: torch.device, dtype: torch.dtype) -> str:
    return ground.key_of(device, dtype, backend.__name__)


def _judge(backend: Any, device: torch.device, dtype: torch.dtype) -> str:
    if not backend.TRAITS.is_on_trial and not ground.untested_libraries():
        return ""
    if (known := ground.recall(key_of(backend, device, dtype))) is not None:
        return known
    where = f"{ground.device_name(device)} in {dtype}"
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # an earlier error is not the kernels'
        _log.warning("nf4fuse compiles and checks its kernels for %s, once", where)
    outcome = Future[str]()

    def check() -> None:
        try:
            outcome.set_result(_first_failure(backend, device, dtype, where))
        except BaseException as error:
            outcome.set_exception(error)

    # On a thread of its own, where the caller's autocast, transforms and modes do not reach.
    threading.Thread(target=check, daemon=True).start()
    return outcome.result()


def _first_failure(backend: Any, device: torch.device, dtype: torch.dtype, where: str) -> str:
    key = key_of(backend, device, dtype)
    limit = cases.LIMITS[cases.rounding_of(dtype, device)]
    subject = "the check"
    try:
        for case in cases.every_case(device, dtype):
            subject = f"'{case.name}'"
            difference = cases.difference(case, backend)
            if not difference <= limit:
                return f"{subject} is off by {difference:.1e} on {where}; {HOW_TO_REPORT}"
    except Exception as error:  # compilers and drivers have kinds of their own
        return verdict_on(error, f"{subject} cannot run on {where}", device, key)
    ground.remember(key)
    return ""
