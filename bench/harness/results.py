"""Checks contenders, races them, and prints and saves the rows."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from .tables import Row
from .timing import SAMPLE_SECONDS, Call, Timing, measure

# Ours must be within these, or its speed means nothing. They include rounding the input.
ERROR_LIMITS = {torch.float32: 3e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_HEADER = (
    f"  {'':42}{'tokens/s':>11}{'GB/s':>7}{'us':>12}{'p20-p80':>22}{'runs':>5}"
    f"{'speed-up':>10}{'error':>9}"
)


class Entry(NamedTuple):
    """A contender that has been checked, ready to be timed."""

    name: str
    calls: Sequence[Call]  # one for each copy of its data
    bytes_read: int = 0
    error: float | None = None
    repeats: int = 1  # how many times a call does the work


def error_of(name: str, actual: torch.Tensor, exact: torch.Tensor, limit: float) -> float:
    """RMS error over the output's RMS. Raises ArithmeticError if one of ours is wrong."""
    error = float((actual.double() - exact).norm() / exact.norm())
    if name.startswith("nf4fuse") and not error <= limit:
        raise ArithmeticError(f"{name} is wrong on {tuple(exact.shape)}: error {error}")
    return error


def race(
    entries: Sequence[Entry],
    tokens: int,
    device: torch.device,
    seconds: float,
    modes: Sequence[str] = ("eager",),
    sample_seconds: float = SAMPLE_SECONDS,
) -> list[Row]:
    """A row for each mode ("eager", "graph") and entry. The first entry is the base."""
    rows = []
    for mode in modes:
        calls = [entry.calls for entry in entries]
        timings = measure(calls, device, seconds, mode == "graph", sample_seconds)
        timings = [timing.per(e.repeats) for timing, e in zip(timings, entries, strict=True)]
        rows += rows_of(entries, timings, tokens, mode)
    return rows


def rows_of(
    entries: Sequence[Entry], timings: Sequence[Timing], tokens: int, mode: str = "eager"
) -> list[Row]:
    rows = []
    for entry, timing in zip(entries, timings, strict=True):
        median = timing.quantile(0.5)
        rows.append(
            {
                "contender": entry.name,
                "tokens": tokens,
                "mode": mode,
                "seconds": median,
                "p20": timing.quantile(0.2),
                "p80": timing.quantile(0.8),
                "runs": len(timing.samples),
                "tokens_per_second": tokens / median,
                "gigabytes_per_second": entry.bytes_read / median / 1e9,
                "speedup": timing.times_slower_than(timings[0]),
                "error": entry.error,
            }
        )
    return rows


class Results:
    """The rows of one run. They are saved as they come, so a run that is cut short keeps them."""

    def __init__(self, path: Path | None, machine: dict[str, str], argv: Sequence[str]) -> None:
        self.machine = machine
        self.rows: list[Row] = []
        self._path = path
        self._command = shlex.join(["python", f"bench/{Path(argv[0]).name}", *argv[1:]])

    def add(self, rows: Sequence[Row], model: str, dtype: str, work: str) -> None:
        """Prints and saves one comparison: rows of times, or rows of `peak_bytes`."""
        print(f"\n{model}, {dtype}: {work}")
        if "seconds" in rows[0]:
            print(_HEADER)
        for row in rows:
            print(_line(row), flush=True)
        self.keep([{"model": model, "dtype": dtype, "work": work} | row for row in rows])

    def keep(self, rows: Sequence[Row]) -> None:
        self.rows += rows
        if self._path:
            about = json.dumps({"command": self._command, "machine": self.machine}, indent=1)
            lines = ",\n  ".join(json.dumps(_rounded(row)) for row in self.rows)  # one a line
            self._path.write_text(f'{about[:-2]},\n "results": [\n  {lines}\n ]\n}}\n')


def _rounded(row: Row) -> Row:
    return {key: float(f"{x:.5g}") if isinstance(x, float) else x for key, x in row.items()}


def _line(row: Row) -> str:
    name = row["contender"] + ", in a graph" * (row.get("mode") == "graph")
    if "seconds" not in row:
        return f"  {name:42}{row['peak_bytes'] / 1e6:11,.0f} MB"
    spread = f"{1e6 * row['p20']:.1f}-{1e6 * row['p80']:.1f}"
    error = "" if row["error"] is None else f"{row['error']:.1e}"
    bandwidth = f"{row['gigabytes_per_second']:.1f}" if row["gigabytes_per_second"] else ""
    return (
        f"  {name:42}{row['tokens_per_second']:11,.1f}{bandwidth:>7}{1e6 * row['seconds']:12.1f}"
        f" {spread:>21}{row['runs']:5}{row['speedup']:9.2f}x{error:>9}"
    )
