"""Markdown tables of saved rows. A race is the rows of one model, dtype and work, ours first."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]
Race = list[Row]
# How far the ratio of two medians may be from the median of the ratios within each round.
_AGREEMENT = 1.1


def grouped(rows: Iterable[Row], *fields: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[field] for field in fields)].append(row)
    return groups


def races(rows: Iterable[Row], measure: str = "seconds") -> list[Race]:
    """Those that have this measure: "seconds" or "peak_bytes"."""
    return list(grouped((row for row in rows if measure in row), "model", "dtype", "work").values())


def best(race: Race, contender: str) -> Row | None:
    """The fastest, or the smallest, of the variants whose names start like that."""
    variants = [row for row in race if row["contender"].startswith(contender)]
    return min(variants, key=_cost, default=None)


def _cost(row: Row) -> float:
    return row["seconds"] if "seconds" in row else row["peak_bytes"]


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


def number(value: float) -> str:
    """With three significant digits."""
    value = rounded(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def speed(row: Row) -> str:
    return number(row["tokens_per_second"])


def duration(seconds: float) -> str:
    return f"{number(seconds)} s" if rounded(seconds) >= 1 else f"{number(1e3 * seconds)} ms"


def megabytes(row: Row) -> str:
    return f"{row['peak_bytes'] / 1e6:,.0f} MB"


def ratio(ours: Row, other: Row, of_times: bool = False) -> float:
    """Our speed-up, from the two speeds or times as they are printed, so a reader can check it.

    Raises ValueError if the machine drifted so much that the rounds tell another story.
    """
    if of_times:
        of_medians = rounded(other["seconds"]) / rounded(ours["seconds"])
    else:
        of_medians = rounded(ours["tokens_per_second"]) / rounded(other["tokens_per_second"])
    within_rounds = other["speedup"] / ours["speedup"]
    if not 1 / _AGREEMENT <= of_medians / within_rounds <= _AGREEMENT:
        raise ValueError(
            f"{ours['model']}, {ours['work']}: the speed-up over {other['contender']} is "
            f"{of_medians:.2f} by the medians and {within_rounds:.2f} within rounds. "
            "Measure it again, with more rounds."
        )
    return of_medians


def times(value: float) -> str:
    """A loss is bold."""
    decimals = 2 if value < 2 else 1 if value < 10 else 0
    text = f"{value:.{decimals}f}x"
    return f"**{text}**" if round(value, 2) < 1 else text


def speedup(race: Race, peer: str) -> str:
    return times(ratio(race[0], best(race, peer)))


def cells(race: Race, peers: Sequence[str], of_times: bool = False) -> list[str]:
    """Our speed or time, and each peer's at its best, with our speed-up over it."""

    def shown(row: Row) -> str:
        return duration(row["seconds"]) if of_times else speed(row)

    found = [shown(race[0])]
    for peer in peers:
        other = best(race, peer)
        found.append(f"{shown(other)} ({times(ratio(race[0], other, of_times))})" if other else "")
    return found


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """A first cell that repeats the one above is left empty."""
    text = "| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|\n"
    above = None
    for first, *others in lines:
        text += "| " + " | ".join([first * (first != above), *others]) + " |\n"
        above = first
    return text


def subject(row: Row) -> str:
    return f"{row['model']}, {row['dtype']}"


def against_peers(found: Iterable[Race], peers: Sequence[str], of_times: bool = False) -> str:
    lines = [[subject(race[0]), race[0]["work"], *cells(race, peers, of_times)] for race in found]
    return markdown(["Model", "Work", "nf4fuse", *peers], lines)


def peak_memory(found: Iterable[Race], peers: Sequence[str]) -> str:
    lines = []
    for race in found:
        sizes = [
            megabytes(row) if (row := best(race, name)) else "" for name in ("nf4fuse", *peers)
        ]
        lines.append([subject(race[0]), race[0]["work"].removeprefix("peak memory, "), *sizes])
    return markdown(["Model", "Peak memory", "nf4fuse", *peers], lines)
