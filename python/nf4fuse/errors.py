"""The errors and the warning of nf4fuse, and how to tell those of torch apart."""

import re
import warnings

import torch

_FATAL_ERRORS = re.compile(
    "(CUDA|HIP).*(illegal|misaligned|device-side assert|launch failure|uncorrectable)"
)


class FallbackWarning(UserWarning):
    """The result is right, but slower code than our kernels computed it."""


class ContextLengthError(ValueError):
    """A prompt is past the model's context. The server gives it a code, for clients to react."""


class LaunchError(RuntimeError):
    """A GPU kernel could not be compiled or launched."""


class ModelTooLargeError(MemoryError):
    """A model's weights do not fit. The message has the sizes and the remedy."""


class DeviceMemoryError(torch.OutOfMemoryError):
    """A GPU has run out of memory.

    It names the arguments to lower, and ends with torch's words, which programs may look for.
    """

    @classmethod
    def of(cls, cause: BaseException, where: str, arguments: str) -> "DeviceMemoryError":
        error = cls(f"out of memory {where}; lower {arguments} ({cause})")
        error.__cause__ = cause
        return error

    def with_flags(self) -> str:
        """The message for the user of a command."""
        names = r"max_cache_bytes|token_budget|micro_batch_size"
        return re.sub(names, lambda name: "--" + name[0].replace("_", "-"), str(self))


def is_out_of_memory(error: BaseException) -> bool:
    is_torchs = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_torchs or isinstance(error, (MemoryError, torch.OutOfMemoryError))


def is_device_lost(error: BaseException, device: torch.device) -> bool:
    """Whether every later call on the device will fail too, as after an illegal access."""
    if is_out_of_memory(error):
        return False
    if _FATAL_ERRORS.search(str(error)):
        return True
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # such an error comes again
    except RuntimeError:
        return True
    return False


def warn_of_reference(reason: str) -> None:
    warnings.warn(f"nf4fuse uses its slow reference code: {reason}", FallbackWarning, stacklevel=1)
