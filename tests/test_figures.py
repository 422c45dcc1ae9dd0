"""The figures in the README and on the benchmarks' page are those of bench/results."""

import importlib
import re
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = "README.md", "docs/benchmarks.md"
MEASUREMENT = re.compile(r"\b\d[\d.,]*(?:x\b|%|e-\d| (?:times|tokens/s|[mu]?s|[MG]B)\b)")


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("figures")


@pytest.fixture
def saved(figures):
    return figures.Saved(ROOT / "bench/results")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_has_the_saved_figures_and_no_others(figures, saved, name):
    page = (ROOT / name).read_text()
    assert page == figures.rewritten(page, saved), "run python bench/figures.py"
    assert MEASUREMENT.search(page)
    assert MEASUREMENT.findall(figures.BLOCK.sub("", page)) == []


def test_the_charts_are_of_the_saved_results(figures, saved):
    for name in figures.CHARTS:
        is_current = figures.fingerprint(saved).encode() in (ROOT / name).read_bytes()
        assert is_current, "run python bench/figures.py"


def test_every_result_is_quoted(figures, saved):
    page = (ROOT / "docs/benchmarks.md").read_text()
    for name in list(saved.runs):
        run = saved.runs.pop(name)
        with pytest.raises(KeyError, match=re.escape(name)):
            figures.rewritten(page, saved)
        saved.runs[name] = run


@pytest.mark.parametrize("name", PAGES)
def test_a_changed_result_changes_the_page(figures, saved, name):
    page = (ROOT / name).read_text()
    saved.race("generate-1.7B", "decode, batch 1")[0]["tokens_per_second"] *= 1.03
    assert page != figures.rewritten(page, saved)


@pytest.mark.parametrize("name", PAGES)
def test_each_speedup_follows_from_the_cells_beside_it(name):
    def speed(cell):
        value, *unit = cell.replace(",", "").split()
        return {"s": 1, "ms": 1000}[unit[0]] / float(value) if unit else float(value)

    checked = 0
    for line in (ROOT / name).read_text().splitlines():
        ours = re.search(r"\| ([\d.,]+(?: m?s)?) \|", line)
        for peer, printed in re.findall(r"\| ([\d.,]+(?: m?s)?) \(\**([\d.]+)x", line):
            decimals = len(printed.partition(".")[2])
            assert abs(speed(ours[1]) / speed(peer) - float(printed)) <= 0.5001 / 10**decimals, line
            checked += 1
    assert checked


def test_a_race_in_which_the_machine_drifted_is_refused(figures, saved):
    for row in saved.race("generate-1.7B", "decode, batch 1")[1:]:
        row["speedup"] *= 1.3
    with pytest.raises(ValueError, match="with more rounds"):
        figures.rewritten((ROOT / "README.md").read_text(), saved)


def test_results_of_two_machines_are_refused(figures, tmp_path):
    folder = shutil.copytree(ROOT / "bench/results", tmp_path / "results")
    (folder / "qkv.json").write_text(
        (folder / "qkv.json").read_text().replace('"cpu": "', '"cpu": "x')
    )
    with pytest.raises(ValueError, match=r"qkv\.json and .* differ"):
        figures.Saved(folder)


@pytest.mark.slow
def test_the_command_fills_an_empty_block(figures, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib", reason="needs matplotlib: install nf4fuse[bench]")
    shutil.copytree(ROOT / "bench/results", tmp_path / "bench/results")
    (tmp_path / "docs").mkdir()
    for name in PAGES:
        (tmp_path / name).write_text(figures.BLOCK.sub(r"\1\3", (ROOT / name).read_text()))
    monkeypatch.setattr(figures, "ROOT", tmp_path)
    monkeypatch.setattr("sys.argv", ["figures.py"])
    figures.main()
    assert all((tmp_path / name).read_text() == (ROOT / name).read_text() for name in PAGES)
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in figures.CHARTS)
