"""The charts. They import matplotlib only when they are drawn."""

from collections.abc import Sequence
from typing import Any

from . import tables
from .tables import Race, Row

_COLOURS = {"nf4fuse": "#1565c0", "bitsandbytes": "#e08a1e", "llama.cpp": "0.55", "Unsloth": "0.55"}
_SMOOTHED_STEPS = 10


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def headline(title: str, panels: dict[str, Sequence[Race]]) -> Any:
    """A column for each heading, and in it a panel for each model, with each peer at its best."""
    height = max(map(len, panels.values()))
    figure = _figure(11, 1.1 + 1.35 * height)
    grid = figure.subplots(height, len(panels), squeeze=False)
    for column, (heading, races) in zip(grid.T, panels.items(), strict=True):
        for axes, race in zip(column, races, strict=True):
            _bars(axes, race)
        place = {"xy": (0, 1), "xycoords": "axes fraction", "textcoords": "offset points"}
        column[0].annotate(heading, xytext=(0, 22), weight="bold", size=11.5, **place)
    figure.suptitle(title, size=12)
    return figure


def _bars(axes: Any, race: Race) -> None:
    rows = {name: row for name in _COLOURS if (row := tables.best(race, name))}
    rows["nf4fuse"] = race[0]
    speeds = [row["tokens_per_second"] for row in rows.values()]
    bars = axes.barh(list(rows), speeds, color=[_COLOURS[name] for name in rows])
    axes.bar_label(bars, [tables.speed(row) for row in rows.values()], padding=3)
    axes.set_title(tables.subject(race[0]), loc="left", size=10, color="0.25")
    axes.set(xticks=[], xlim=(0, 1.2 * max(speeds)))
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def loss_curves(curves: Sequence[Row]) -> Any:
    figure = _figure(9, 3.4)
    by_time, by_step = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    for curve, width in zip(curves, (2.5, 1.2), strict=True):
        losses = curve["loss"]
        windows = [losses[max(0, i + 1 - _SMOOTHED_STEPS) : i + 1] for i in range(len(losses))]
        means = [sum(window) / len(window) for window in windows]
        style = {"color": _COLOURS[curve["contender"]], "linewidth": width}
        by_time.plot(curve["elapsed"], means, label=curve["contender"], **style)
        by_step.plot(range(1, len(means) + 1), means, **style)
    by_time.set(xlabel="seconds", ylabel=f"loss, mean of {_SMOOTHED_STEPS} steps")
    by_step.set(xlabel="step")
    by_time.legend()
    figure.suptitle(f"The same QLoRA run with and without nf4fuse: {tables.subject(curves[0])}")
    return figure


def qkv(machine: dict[str, str], rows: Sequence[Row]) -> Any:
    """Tokens/s by the tokens in a call, with a panel for each model. On a GPU, within graphs."""
    models = tables.grouped((row for row in rows if row["mode"] == rows[-1]["mode"]), "model")
    figure = _figure(3 + 4 * len(models), 4.5)
    panels = figure.subplots(1, len(models), squeeze=False)[0]
    for axes, ((model,), own) in zip(panels, models.items(), strict=True):
        for (name,), line in tables.grouped(own, "contender").items():
            tokens = [row["tokens"] for row in line]
            speeds = [row["tokens_per_second"] for row in line]
            axes.loglog(tokens, speeds, "o-", label=name, linewidth=3 if name == "nf4fuse" else 1)
        axes.set(title=model, xlabel="tokens in the call", ylabel="tokens/s")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"Q, K, V with rotary on {machine.get('gpu', machine['cpu'])}")
    return figure
