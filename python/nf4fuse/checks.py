"""Validates arguments. An error names the argument and its value."""

import importlib.util
import numbers
import operator
from collections.abc import Collection
from typing import Any, cast

import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
INDEX_DTYPES = (torch.int64, torch.int32)


def check_tensor(
    name: str, value: object, dtypes: Collection[torch.dtype], device: torch.device | None = None
) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        allowed = " or ".join(dict.fromkeys(str(dtype) for dtype in dtypes))
        raise TypeError(f"{name} must have dtype {allowed}, got {value.dtype}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on device {device}, got {value.device}")
    check_storage(name, value)


def check_storage(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose storage is too small, as FSDP and offloading leave one."""
    if torch.compiler.is_compiling():  # the registered ops check it when they run
        return
    try:
        held = tensor.untyped_storage().nbytes()
    except NotImplementedError:  # a wrapper of torch.func, which no kernel gets to see
        return
    if tensor.is_contiguous():  # as every empty tensor is
        extent = tensor.numel()
    else:
        extent = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + extent) * tensor.itemsize
    if extent and held < needed:
        raise ValueError(f"{name} needs {needed} bytes of storage, and has {held}; was it freed?")


def integer(name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return operator.index(value)


def positive_int(name: str, value: Any) -> int:
    number = value if type(value) is int else integer(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return number


def real(name: str, value: Any, positive: bool = False) -> float:
    """A number that the kernels can hold in float32."""
    if type(value) is not float and (
        isinstance(value, bool) or not isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not (1e-30 if positive else -1e30) <= cast(float, value) <= 1e30:
        kind = "positive and finite (1e-30" if positive else "finite (-1e30"
        raise ValueError(f"{name} must be {kind} to 1e30), got {value}")
    return float(value)


def check_room(length: int, tokens: int, capacity: int | None) -> None:
    if capacity is not None and not 0 <= length <= capacity - tokens:
        raise ValueError(
            f"the cache is full: it holds {length} of {capacity} tokens, and got {tokens} more; "
            "make a larger one"
        )


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Names the settings that differ. It goes by the keys of `old`, so `new` may have more."""
    changed = [key for key in old if old[key] != new.get(key)]
    return "; ".join(f"{key} from {old[key]!r} to {new.get(key)!r}" for key in changed)


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ImportError(f"{', '.join(missing)} not found: pip install 'nf4fuse[{extra}]'")
