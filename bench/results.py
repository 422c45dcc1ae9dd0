"""Checks contenders, times them, and presents the rows."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from contenders import Contender, Inputs, Workload
from timing import SAMPLE_SECONDS, Call, Timing, measure

Row = dict[str, Any]
# Ours must be within these, or its speed means nothing. They include rounding the input.
ERROR_LIMITS = {torch.float32: 3e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
HEADER = (
    f"  {'':32}{'tokens/s':>11}{'GB/s':>9}{'us':>11}{'p20-p80':>20}{'runs':>5}"
    f"{'our lead':>10}{'error':>10}"
)


class Entry(NamedTuple):
    """A contender that has been checked, ready to be timed."""

    name: str
    calls: Sequence[Call]  # one for each copy of its data
    bytes_read: int
    error: float | None
    repeats: int = 1  # how many times a call does the work


def check(
    workload: Workload, contenders: Sequence[Contender], inputs: Inputs
) -> list[float | None]:
    """Each contender's error. Raises ArithmeticError if one of ours is wrong."""
    exact, errors = torch.cat(list(workload.exact(inputs)), 1), []
    for name, dtype, _, copies in contenders:
        outputs = copies[0](inputs.to(dtype))
        joined = outputs and torch.cat(list(outputs), 1)
        errors.append(outputs and error_of(name, joined, exact, ERROR_LIMITS[dtype]))
    return errors


def compare(
    workload: Workload,
    contenders: Sequence[Contender],
    tokens: int,
    seconds: float,
    modes: Sequence[str],
) -> list[Row]:
    inputs = workload.inputs(tokens)
    errors = check(workload, contenders, inputs)
    cast = {dtype: inputs.to(dtype) for dtype in ERROR_LIMITS}
    calls = [[functools.partial(f, cast[c.dtype]) for f in c.copies] for c in contenders]
    pairs = zip(contenders, calls, errors, strict=True)
    entries = [Entry(c.name, own, c.weight_bytes, error) for c, own, error in pairs]
    return race(entries, tokens, workload.device, seconds, modes)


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
    entries: Sequence[Entry], timings: Sequence[Timing], tokens: int, mode: str
) -> list[Row]:
    rows = []
    for entry, timing in zip(entries, timings, strict=True):
        median = timing.quantile(0.5)
        rows.append({
            "tokens": tokens, "mode": mode, "contender": entry.name,
            "seconds": median, "p20": timing.quantile(0.2), "p80": timing.quantile(0.8),
            "runs": len(timing.samples), "tokens_per_second": tokens / median,
            "gigabytes_per_second": entry.bytes_read / median / 1e9,
            "our_lead": timing.times_slower_than(timings[0]), "error": entry.error,
        })  # fmt: skip
    return rows


def error_of(name: str, actual: torch.Tensor, exact: torch.Tensor, limit: float) -> float:
    """RMS error over the output's RMS. Raises ArithmeticError if one of ours is wrong."""
    error = float((actual.double() - exact).norm() / exact.norm())
    if name.startswith("nf4fuse") and not error <= limit:
        raise ArithmeticError(f"{name} is wrong on {tuple(exact.shape)}: error {error}")
    return error


def show(title: str, rows: Sequence[Row]) -> None:
    modes = dict.fromkeys(row["mode"] for row in rows)
    for mode in modes:
        print(f"\n{title}, {rows[0]['tokens']} token(s){f', {mode}' if 'graph' in modes else ''}")
        print(HEADER)
        for row in (row for row in rows if row["mode"] == mode):
            spread = f"{1e6 * row['p20']:.1f}-{1e6 * row['p80']:.1f}"
            error = "" if row["error"] is None else f"{row['error']:.1e}"
            speed = f"{row['gigabytes_per_second']:.2f}" if row["gigabytes_per_second"] else ""
            print(
                f"  {row['contender']:32}{row['tokens_per_second']:11,.1f}"
                f"{speed:>9}{1e6 * row['seconds']:11.1f} {spread:>19}"
                f"{row['runs']:5}{row['our_lead']:9.2f}x{error:>10}",
                flush=True,
            )


def show_titled(title: str, rows: Sequence[Row]) -> list[Row]:
    """Shows a race's rows, and gives them with its title, as `save` and the charts take them."""
    show(title, rows)
    return [{"title": title, **row} for row in rows]


def save(path: Path, machine: dict[str, str], rows: Sequence[Row]) -> None:
    path.write_text(json.dumps({"machine": machine, "results": rows}, indent=1) + "\n")


def plot_lines(path: Path, machine: dict[str, str], rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["mode"] == rows[-1]["mode"]]
    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    names = list(dict.fromkeys(row["contender"] for row in rows))
    figure = Figure(figsize=(3 + 4 * len(shapes), 4.5), layout="constrained")
    lines = {}
    for axes, shape in zip(figure.subplots(1, len(shapes), squeeze=False)[0], shapes, strict=True):
        for i, name in enumerate(names):
            own = [row for row in rows if (row["shape"], row["contender"]) == (shape, name)]
            points = [row["tokens"] for row in own], [row["tokens_per_second"] for row in own]
            (lines[name],) = axes.loglog(*points, "o-", color=f"C{i}", linewidth=1 if i else 3)
        axes.set(title=shape, xlabel="tokens in the call", ylabel="tokens/s")
    figure.legend(lines.values(), lines.keys(), loc="outside right center")
    figure.suptitle(f"Q, K, V with rotary on {machine.get('gpu', machine['cpu'])}")
    figure.savefig(path)


def plot_bars(path: Path, machine: dict[str, str], rows: Sequence[Row]) -> None:
    """A panel for each title, with a bar for the fastest variant of each contender."""
    from matplotlib.figure import Figure

    titles = list(dict.fromkeys(row["title"] for row in rows))
    figure = Figure(figsize=(9, (len(titles) + 1) // 2 * 1.2 + 0.4), layout="constrained")
    for place, title in enumerate(titles, 1):
        axes = figure.add_subplot((len(titles) + 1) // 2, 2, place)
        best: dict[str, float] = {}
        for row in (row for row in rows if row["title"] == title):
            name = row["contender"].split()[0]
            best[name] = max(best.get(name, 0), row["tokens_per_second"])
        best = dict(sorted(best.items(), key=lambda item: item[1]))
        colours = ["C0" if name == "nf4fuse" else "0.7" for name in best]
        axes.bar_label(axes.barh([*best], [*best.values()], color=colours), fmt="%.0f", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.15 * max(best.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"tokens/s on {machine.get('gpu', machine['cpu'])}, {machine['kernels']}")
    figure.savefig(path)
