"""bench/report.py, on archives with made-up times."""

import importlib
import json
import shutil
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CPU = {"cpu": "any", "torch": "1", "triton": "2", "bitsandbytes": "3"}
GPU = CPU | {"gpu": "Card", "multiprocessors": "132", "capability": "9.0"}
FULL, THIN = ("few", 2, 16, 16, 4, 3, 1, None), ("few", 2, 32, 8, 4, 3, 1, None)


@pytest.fixture
def write(monkeypatch, tmp_path):
    """Runs the command on one benchmark's rows, in a miniature project."""
    monkeypatch.syspath_prepend(ROOT / "bench")
    report = importlib.import_module("report")
    for folder in ("kernels", "docs"):
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / "docs/gpu.md", tmp_path / "docs")
    (tmp_path / "kernels/tile_table.py").write_text("TILES = {(1, 4096, 4096): ()}")
    monkeypatch.setattr(report, "_ROOT", tmp_path)
    monkeypatch.setattr("sys.argv", ["report.py", str(tmp_path), "--write"])

    def run(stage, name, rows, machine=GPU):
        (tmp_path / "saved").write_text(json.dumps({"machine": machine, "results": rows}))
        with tarfile.open(tmp_path / f"{stage}.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / "saved", f"{stage}/{name}.json")
        report.main()

    return run


def sweep(times):
    """The times of each tile size, with plain scales and with nested ones."""
    place = {"tokens": 1, "N": 4096, "K": 4096}
    return [place | {"tiles": tiles, "seconds": time} for tiles in times for time in times[tiles]]


@pytest.mark.parametrize(
    ("thin_times", "best"),
    [((8, 8), THIN), ((8, 13), FULL), ((9.9, 9.9), FULL)],
    ids=["faster", "slower-if-nested", "a-tie"],
)
def test_the_fastest_tiles_become_the_table(write, tmp_path, thin_times, best):
    write("tune", "tiles", sweep({THIN: thin_times, FULL: (10, 10)}))
    exec((tmp_path / "kernels/tile_table.py").read_text(), table := {})
    assert (table["TILES"], table["MULTIPROCESSORS"]) == ({(1, 4096, 4096): best}, 132)
    assert "Measured on Card" in table["__doc__"]


@pytest.mark.parametrize(
    ("times", "machine", "cause"),
    [
        ({FULL: (10, 10)}, CPU, "rehearsal"),
        ({FULL: (10, 10)}, GPU | {"capability": "8.0"}, "only Hopper"),
        ({}, GPU, "lacks"),
    ],
)
def test_a_sweep_that_is_of_no_use_is_not_written(write, capsys, times, machine, cause):
    with pytest.raises(SystemExit):
        write("tune", "tiles", sweep(times), machine)
    assert cause in capsys.readouterr().err


def test_the_docs_get_the_speedup_over_each_peer_at_its_best(write, tmp_path):
    speedups = {"nf4fuse": 1, "bitsandbytes": 3, "bitsandbytes merged": 2, "dense bf16": 0.5}
    figures = {
        "model": "any",
        "dtype": "bfloat16",
        "work": "8 tokens",
        "gigabytes_per_second": 1400,
    }
    rows = [
        figures
        | {
            "mode": mode,
            "contender": name,
            "speedup": factor * speedup,
            "seconds": 1e-5 * factor * speedup,
        }
        for mode, factor in (("eager", 3), ("graph", 1))
        for name, speedup in speedups.items()
    ]
    for _ in range(2):
        write("measure", "qkv", rows)
    text, before = ((root / "docs/gpu.md").read_text() for root in (tmp_path, ROOT))
    assert text.count("| 8 tokens | 10.0 | 1,400 | 2.0x | **0.50x** | 6.0x | 1.50x |") == 1
    assert text.split("<!--")[0] == before.split("<!--")[0]
    assert text.split("-->")[-1] == before.split("-->")[-1]
