"""The command gives one line and a status, and never a traceback."""

import errno
import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from nf4fuse import __version__
from nf4fuse.cli import main

CHECK = [sys.executable, "-m", "nf4fuse", "check", "--device", "cpu", "--dtype", "float32"]
SCRIPT = Path(sysconfig.get_path("scripts"), "nf4fuse")
COMMANDS = {
    "generate": ["--prompt", "a"], "score": ["--input", __file__], "serve": ["--port", "0"],
    "throughput": [], "check": ["--dtype", "float32"],
}  # fmt: skip


@pytest.mark.parametrize("program", [["-m", "nf4fuse"], [SCRIPT]], ids=["module", "script"])
@pytest.mark.parametrize("words", ["--version", "--help", *(f"{name} -h" for name in COMMANDS)])
def test_help_does_not_import_torch(program, words):
    if program == [SCRIPT] and not SCRIPT.exists():
        pytest.skip("the nf4fuse script is not installed")
    command = [sys.executable, "-X", "importtime", *program, *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(("usage: nf4fuse", f"nf4fuse {__version__}"))
    assert "argparse" in done.stderr and not re.search(r"\b(torch|numpy)\b", done.stderr)


@pytest.mark.slow
def test_another_program_gets_the_public_names(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").write_text("from nf4fuse import linear")
    (tmp_path / "app" / "__main__.py").write_text("print('ran')")
    command = [sys.executable, "-m", "app", "nf4fuse"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).stdout == b"ran\n"


@pytest.mark.slow
def test_a_script_named_nf4fuse_gets_them_too(tmp_path):
    (tmp_path / "nf4fuse").write_text("from nf4fuse import linear; print('ran')")
    assert subprocess.check_output([sys.executable, tmp_path / "nf4fuse"]) == b"ran\n"


@pytest.mark.slow
def test_a_closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(CHECK, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (done.returncode, len(done.stderr.splitlines())) == (141, 1)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("command", [CHECK, [*CHECK, "--help"]], ids=["check", "help"])
@pytest.mark.slow
def test_a_full_disk(command):
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.endswith(os.strerror(errno.ENOSPC))) == (1, True)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("model", ["./absent", "no such/model!", "offline/model"])
def test_a_model_that_cannot_be_had(byte_model, monkeypatch, capsys, command, model):
    if command == "serve":
        pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[serve]")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    capsys.readouterr()
    assert main([command, model, *COMMANDS[command]]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("nf4fuse: error: ") and model in line


@pytest.mark.parametrize("stream", ["stdin", "stdout"])
def test_a_closed_stream(byte_model, monkeypatch, capsys, stream):
    monkeypatch.setattr(sys, stream, None)
    assert main(["score", str(byte_model), "--input", "-"]) == 1
    assert capsys.readouterr().err.endswith("put is closed\n")


def test_ctrl_c_while_torch_is_imported(tmp_path):
    swallows = "import signal\ntry: signal.raise_signal(2)\nexcept KeyboardInterrupt: pass"
    (tmp_path / "torch.py").write_text(swallows)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    done = subprocess.run(CHECK, cwd=tmp_path, capture_output=True)
    signal.signal(signal.SIGINT, before)
    assert (done.returncode, done.stderr) == (130, b"")


def test_a_lack_of_memory(monkeypatch, capsys):
    monkeypatch.setattr("nf4fuse.cli.check.run", lambda _: torch.empty(2**55))
    assert main(["check"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("nf4fuse: error: out of memory")
