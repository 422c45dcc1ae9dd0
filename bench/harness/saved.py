"""The results that are checked in: one file for each run, and one for other machines."""

import json
from pathlib import Path

from . import tables
from .tables import Race, Row

# A virtual machine hides its CPU's name.
_CPUS = {"(family 6, model 106)": "an Intel Ice Lake CPU"}


class Saved:
    def __init__(self, folder: Path) -> None:
        self.runs = {
            path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))
        }
        self.other_machines: list[Row] = self.runs.pop("other-machines")["results"]
        first, *others = self.runs
        self.machine: dict[str, str] = self.runs[first]["machine"]
        for name in others:
            if self.runs[name]["machine"] != self.machine:
                raise ValueError(
                    f"{name}.json and {first}.json differ in their machine or libraries"
                )

    @property
    def cpu(self) -> str:
        cores = self.machine["threads"].split()[0]
        names = [name for ending, name in _CPUS.items() if self.machine["cpu"].endswith(ending)]
        return f"{cores} cores of {names[0] if names else self.machine['cpu']}"

    def rows(self, *names: str) -> list[Row]:
        return [row for name in names for row in self.runs[name]["results"]]

    def races(self, *names: str, measure: str = "seconds") -> list[Race]:
        return tables.races(self.rows(*names), measure)

    def race(self, name: str, work: str, model: str = "") -> Race:
        """The one of that run whose work and model start like that."""
        rows = self.rows(name)
        rows = [r for r in rows if r["work"].startswith(work) and r["model"].startswith(model)]
        (race,) = tables.grouped(rows, "model", "dtype", "work").values()
        return race
