"""The memory and the cores that this process may use. In a container, the host's are far more."""

import ctypes
import functools
import math
import os
import resource
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import torch

PROCESS = Path("/proc/self")
_LIBC = ctypes.CDLL(None)
_NO_LIMIT = 2**62  # version 1 says nearly 2**63 bytes
_M_ARENA_MAX = -8  # of glibc's mallopt


class _MemoryFiles(NamedTuple):
    """What one version of cgroups calls them."""

    limits: tuple[str, ...]
    usage: str
    file_pages: tuple[str, ...]  # in memory.stat, like the next
    mapped_pages: str


_VERSIONS = {
    2: _MemoryFiles(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file"),
        "file_mapped",
    ),
    1: _MemoryFiles(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
        "total_mapped_file",
    ),
}


def free_memory(device: torch.device, with_swap: bool = False) -> int:
    """The bytes that this process can still allocate there."""
    if device.type == "cuda":  # what torch has cached is free too
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    swap = psutil.swap_memory().free if with_swap else 0
    bounds = [psutil.virtual_memory().available + swap]
    for version, folder in _cgroup_folders("memory"):
        bounds.append(_cgroup_room(folder, _VERSIONS[version]))
    for kind, usage in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used = getattr(psutil.Process().memory_info(), usage, 0)  # only Linux reports "data"
            bounds.append(limit - used)
    return max(int(min(bounds)), 0)


def usable_cores() -> int:
    """The cores that this process may use, rounded down: a quota pauses all threads past it."""
    has_affinity = hasattr(os, "sched_getaffinity")
    bounds: list[float] = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for _, folder in _cgroup_folders("cpu"):
        version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or version_1:
            case [quota, period] if quota.isdecimal():  # with no quota it is "max" or -1
                bounds.append(int(quota) / int(period))
    return max(int(min(bounds)), 1)


def trim_heap() -> None:
    """Returns freed memory to the system. glibc keeps what lies between blocks that are in use."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def spare_address_space() -> None:
    """Under `ulimit -v`, keeps glibc from reserving 64 MB of it for each new thread."""
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if is_limited and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def _cgroup_room(folder: Path, files: _MemoryFiles) -> float:
    limits = [int(word) for name in files.limits for word in _words(folder / name) if word != "max"]
    if min(limits, default=_NO_LIMIT) >= _NO_LIMIT:
        return math.inf
    words = _words(folder / "memory.stat")
    stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    # The kernel drops cached files to make room, but the program's own code is among them.
    cached = sum(stat.get(name, 0) for name in files.file_pages)
    kept = stat.get(files.mapped_pages, 0)
    usage = sum(map(int, _words(folder / files.usage)))
    return min(limits) - usage + max(cached - kept, 0)


def _cgroup_folders(controller: str) -> list[tuple[int, Path]]:
    """This process's cgroups and those above them, whose limits hold too, with their versions."""
    return _folders_in(controller, _text(PROCESS / "cgroup"), _text(PROCESS / "mountinfo"))


@functools.lru_cache(4)  # every call of `generate` asks
def _folders_in(controller: str, cgroups: str, mounts: str) -> list[tuple[int, Path]]:
    folders = []
    paths: dict[str, PurePosixPath] = {}  # by the controller, which is empty in version 2
    for line in cgroups.splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in mounts.splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        is_version_1 = kind == "cgroup" and controller in options.split(",")
        if not is_version_1 and kind != "cgroup2":
            continue
        if (own := paths.get(controller if is_version_1 else "")) is None:
            continue
        # A container may have only its own part of the tree mounted.
        inner = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
        version = 1 if is_version_1 else 2
        folders += [(version, Path(mount, each)) for each in (inner, *inner.parents)]
    return folders


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    """A file's text, or "" if this system has no such file."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
