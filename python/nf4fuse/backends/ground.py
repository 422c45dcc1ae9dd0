"""What our tests have run on, and which checks have passed elsewhere on this machine."""

import contextlib
import functools
import hashlib
import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import torch

from .. import _C, features
from . import cpu

# The oldest and the newest release that the test suite has passed with, on CPUs.
TESTED = {
    "torch": ((2, 11), (2, 16)),
    "transformers": ((5, 17), (5, 27)),
    "bitsandbytes": ((0, 50), (0, 51)),
    "peft": ((0, 22), (0, 22)),
}
_DRIVER = Path("/proc/driver/nvidia/version")


def versions(*libraries: str) -> dict[str, str]:
    """The versions of those of the libraries that have been imported."""
    modules: dict[str, Any] = {name: sys.modules.get(name) for name in libraries}
    return {name: str(m.__version__) for name, m in modules.items() if hasattr(m, "__version__")}


def untested_libraries() -> dict[str, str]:
    """The versions of those in use that are outside the tested range."""
    found = {}
    for name, version in versions(*TESTED).items():
        oldest, newest = TESTED[name]
        if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
            found[name] = version
    return found


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({cpu.instruction_set()})"


def key_of(device: torch.device, dtype: torch.dtype, *subject: Any) -> str:
    """Names a check, by all that its result depends on. `subject` is what JSON can hold."""
    driver = _DRIVER.read_text() if device.type == "cuda" and _DRIVER.exists() else None
    libraries = versions("torch", "triton") if device.type == "cuda" else versions("torch")
    machine = [device_name(device), driver, sorted(features.disabled())]
    facts = [_own_code(), libraries, machine, dtype, subject]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:32]


def recall(key: str) -> str | None:
    """The stored result of a check: its failure, "" for a pass, or None if there is none."""
    try:
        return _path(key).read_text("utf-8")
    except (OSError, RuntimeError, ValueError):
        return None


def remember(key: str, failure: str = "") -> None:
    """Stores a check's result. Without a writable home folder, the next process checks again."""
    with contextlib.suppress(OSError, RuntimeError):
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        _path(key).write_text(failure, "utf-8")


def forget(key: str) -> None:
    with contextlib.suppress(OSError):
        _path(key).unlink()


def _path(key: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "nf4fuse", "checks", key)


@functools.cache
def _own_code() -> str:
    """A digest of the package, whose version stays the same from one commit to the next."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for path in sorted({*package.glob("*.py"), *package.glob("*/**/*.py"), Path(_C.__file__)}):
        digest.update(path.read_bytes())
    return digest.hexdigest()
