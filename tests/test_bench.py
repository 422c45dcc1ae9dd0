"""The benchmark runs, and refuses to time a wrong result. No speed is asserted."""

import importlib
import json
from pathlib import Path

import pytest

from nf4fuse import linear


@pytest.fixture
def qkv(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    monkeypatch.setattr("contenders.cold_copies", lambda *_: 2)
    arguments = ["--shapes", "SmolLM2-135M", "--tokens", "2", "--seconds", "0.01", "--json"]
    monkeypatch.setattr("sys.argv", ["qkv.py", "--device", "cpu", *arguments, "qkv.json"])
    return importlib.import_module("qkv")


def test_every_contender_computes_the_same_thing(qkv, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    qkv.main()
    *rows, reading = json.loads(Path("qkv.json").read_text())["results"]
    names = {row["contender"] for row in rows}
    assert {"nf4fuse", "nf4fuse unfused", "dense fp32", "dense bf16"} <= names
    assert all(0 < row["error"] < 1e-2 for row in rows)
    assert (reading["contender"], reading["error"]) == ("reading the bytes", None)


def test_a_wrong_result_is_not_timed(qkv, monkeypatch):
    monkeypatch.setattr("contenders.linear", lambda x, weight: 1.001 * linear(x, weight))
    with pytest.raises(ArithmeticError, match="nf4fuse unfused is wrong"):
        qkv.main()
