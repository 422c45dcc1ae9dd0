"""The charts. They import matplotlib only when they are drawn."""

from collections.abc import Sequence
from typing import Any

from . import tables
from .saved import Saved
from .tables import Race, Row

_COLOURS = {"nf4fuse": "#1565c0", "bitsandbytes": "#e08a1e", "llama.cpp": "0.5", "Unsloth": "0.75"}
_SMOOTHED_STEPS = 10


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def headline(saved: Saved) -> Any:
    """A column for each work, and in it a panel for each trained model."""
    columns = {
        "QLoRA training (TRL's SFT)": ("training", "SFT, 4 padded"),
        "Generation, 1 sequence": ("generate", "decode, batch 1"),
        "Generation, 8 sequences": ("generate", "decode, batch 8"),
        "Prefill of 256 tokens": ("generate", "prefill of 256"),
    }
    sizes = "135M", "1.7B"
    figure = _figure(12, 4.2)
    grid = figure.subplots(len(sizes), len(columns))
    for panels, (heading, (benchmark, work)) in zip(grid.T, columns.items(), strict=True):
        for axes, size in zip(panels, sizes, strict=True):
            _bars(axes, saved.race(f"{benchmark}-{size}", work))
        place = {"xy": (0, 1), "xycoords": "axes fraction", "textcoords": "offset points"}
        panels[0].annotate(heading, xytext=(0, 22), weight="bold", size=10.5, **place)
    figure.suptitle(f"Tokens per second with 4-bit models on {saved.cpu}. Longer is faster.\n")
    notes = (
        "Each panel has its own scale, and names nf4fuse's dtype. Each peer runs at its fastest "
        "setting, which for Unsloth is float weights."
    )
    figure.supxlabel(notes, size=9, color="0.25")
    return figure


def _bars(axes: Any, race: Race) -> None:
    peers = [name for name in _COLOURS if name != "nf4fuse" and tables.best(race, name)]
    rows = {"nf4fuse": race[0]} | {name: tables.best(race, name) for name in peers}
    speeds = [row["tokens_per_second"] for row in rows.values()]
    bars = axes.barh(list(rows), speeds, color=[_COLOURS[name] for name in rows])
    axes.bar_label(bars, [tables.speed(row) for row in rows.values()], padding=3)
    axes.set_title(tables.subject(race[0]), loc="left", size=10, color="0.25")
    axes.set(xticks=[], xlim=(0, 1.2 * max(speeds)))
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def loss_curves(saved: Saved) -> Any:
    curves = saved.rows("loss-curve")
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
