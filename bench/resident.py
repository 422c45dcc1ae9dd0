"""This process's memory, on Linux."""

from pathlib import Path


def resident(field: str) -> int:
    """In bytes: "VmRSS" is the present size, and "VmHWM" the peak."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
