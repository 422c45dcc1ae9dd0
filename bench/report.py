"""Turns the archives of bench/gpu.sh into kernels/tile_table.py and the tables of docs/gpu.md."""

import argparse
import json
import re
import runpy
import tarfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from harness.tables import Row, best, grouped, markdown, peak_memory, races, subject, times

_ROOT = Path(__file__).parents[1]
_TABLE_FILE = "kernels/tile_table.py"
_MARKS = "<!-- bench/report.py writes from here -->\n", "<!-- to here -->\n"
# What is within this of the fastest counts as a tie, which a launch that fills the card wins.
_TIE = 1.03
_BUSY_WARPS = 1024
_TABLE = '''"""Hopper's tiles for Llama-3-8B's products. `bench/report.py` writes this file.

Measured on {where}.
"""

from typing import Any

MULTIPROCESSORS = {count}
# (tokens, N, K): the fields of tiles.Tiles
TILES: dict[tuple[int, int, int], tuple[Any, ...]] = {{
{table}}}
'''


def read(archive: Path) -> dict[str, Any]:
    """Each benchmark's saved results, by its name."""
    with tarfile.open(archive) as files:
        found = {
            Path(n).stem: files.extractfile(n) for n in files.getnames() if n.endswith(".json")
        }
        return {name: json.load(file) for name, file in found.items() if file}


def best_tiles(rows: Sequence[Row], multiprocessors: int) -> tuple[Any, ...]:
    """One product's fastest tiles, by the sum of the times with plain and with nested scales."""
    trials = grouped((row | {"tiles": tuple(row["tiles"])} for row in rows), "tiles")
    sums = {t: sum(row["seconds"] for row in own) for (t,), own in trials.items() if len(own) == 2}

    def cost(tiles: tuple[Any, ...]) -> float:
        _, tokens, tile_rows, _, warps, _, splits, _ = tiles
        programs = -(-rows[0]["tokens"] // tokens) * (rows[0]["N"] // tile_rows) * splits
        is_full = programs >= multiprocessors and programs * warps >= _BUSY_WARPS
        return sums[tiles] * (1 if is_full else _TIE)

    return min(sums, key=cost)


def tile_table(sweep: Any) -> str:
    machine = sweep["machine"]
    products = grouped(sweep["results"], "tokens", "N", "K")
    count = int(machine.get("multiprocessors", 1))
    lines = [f"    {key}: {best_tiles(products[key], count)},\n" for key in sorted(products)]
    table = "".join(lines).replace("'", '"')
    return _TABLE.format(where=where(machine), count=count, table=table)


def unfit(sweep: Any) -> str | None:
    machine, known = sweep["machine"], runpy.run_path(str(_ROOT / _TABLE_FILE))["TILES"]
    if machine["capability"] != "9.0":
        return f"only Hopper cards read that, and it is from {machine['gpu']}"
    missing = known.keys() - {(row["tokens"], row["N"], row["K"]) for row in sweep["results"]}
    return f"it lacks (tokens, N, K) = {min(missing)}" if missing else None


def where(machine: dict[str, str]) -> str:
    versions = ", ".join(f"{name} {machine[name]}" for name in ("torch", "triton", "bitsandbytes"))
    return f"{machine.get('gpu', 'a CPU, as a rehearsal')} ({versions})"


def speedup(race: Sequence[Row], peer: str) -> str:
    other = best(race, peer)
    return times(other["speedup"]) if other else ""


def models_table(rows: Sequence[Row]) -> str:
    lines = [
        [
            f"{subject(row)}: {row['work']}",
            row["contender"],
            f"{row['tokens_per_second']:,.0f}",
            "" if row is race[0] else times(row["speedup"]),
        ]
        for race in races(rows)
        for row in race
    ]
    table = markdown(["Work", "Contender", "tokens/s", "Speed-up over it"], lines)
    if peaks := races(rows, "peak_bytes"):
        table += "\n" + peak_memory(peaks, ["bitsandbytes"])
    return table


def kernels_table(peers: Sequence[str], rows: Sequence[Row]) -> str:
    """Times are within a graph. The speed-ups are within a graph, and then without one."""
    lines = []
    for race in races(rows):
        eager = [row for row in race if row["mode"] == "eager"]
        graph = [row for row in race if row["mode"] == "graph"] or eager  # in a rehearsal
        ours = f"{1e6 * graph[0]['seconds']:.1f}", f"{graph[0]['gigabytes_per_second']:,.0f}"
        speedups = [speedup(own, peer) for own in (graph, eager) for peer in peers]
        lines.append([subject(race[0]), race[0]["work"], *ours, *speedups])
    eager_peers = [f"{peer}, eager" for peer in peers]
    return markdown(["Model", "Work", "us", "GB/s", *peers, *eager_peers], lines)


def figures(found: dict[str, Any]) -> str:
    """A benchmark that failed before its first result is left out."""
    products_table = partial(kernels_table, ["bitsandbytes", "dense"])
    sections = {
        "generate": ("Whole models", models_table),
        "training": ("Training", models_table),
        "qkv": ("Q, K and V with rotary", products_table),
        "products": ("The products of a block", products_table),
        "attention": ("Attention", partial(kernels_table, ["SDPA"])),
    }
    present = [(*section, found[name]) for name, section in sections.items() if name in found]
    tables = [f"\n### {title}\n\n{write(saved['results'])}" for title, write, saved in present]
    return f"Measured on {where(present[0][2]['machine'])}.\n" + "".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the OUTDIR of bench/gpu.sh")
    parser.add_argument("--write", action="store_true", help="replace the project's; else print")
    args = parser.parse_args()
    archives = [args.folder / f"{stage}.tar.gz" for stage in ("tune", "measure")]
    found = {
        name: saved for path in archives if path.exists() for name, saved in read(path).items()
    }
    texts = {}
    if "tiles" in found:
        texts[_ROOT / _TABLE_FILE] = tile_table(found["tiles"])
    if found.keys() - {"tiles"}:
        texts[_ROOT / "docs" / "gpu.md"] = figures(found)
    if not texts:
        parser.error(f"{args.folder} has no results in a tune.tar.gz or a measure.tar.gz")
    if args.write and not all("gpu" in saved["machine"] for saved in found.values()):
        parser.error(f"{args.folder} holds a rehearsal, whose times mean nothing")
    if args.write and "tiles" in found and (flaw := unfit(found["tiles"])):
        parser.error(f"{archives[0]} cannot replace the table: {flaw}")
    for path, text in texts.items():
        if not args.write:
            print(text)
        elif path.suffix == ".md":
            before, _, after = re.split("|".join(_MARKS), path.read_text())
            path.write_text(before + _MARKS[0] + text + _MARKS[1] + after)
        else:
            path.write_text(text)


if __name__ == "__main__":
    main()
