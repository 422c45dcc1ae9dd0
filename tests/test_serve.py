"""`nf4fuse serve` as a process."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from nf4fuse.cli import main
from serving import Client, until


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.fixture(scope="module")
def server(byte_model):
    command = [sys.executable, "-m", "nf4fuse", "serve", byte_model, "--port", "0"]
    command += ["--micro-batch-size", "4", "--max-length", "512", "--device", "cpu"]
    env = os.environ | {"NF4FUSE_API_KEY": "sesame"}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("serving"))
            yield process, re.search(r"http://127\.0\.0\.1:\d+", line)[0]
        finally:
            process.kill()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.slow
def test_the_manuals_curl_calls(server):
    text = (Path(__file__).parents[1] / "docs" / "serving.md").read_text()
    calls = re.findall(r"^curl .*?'$", text, re.DOTALL | re.MULTILINE)
    assert len(calls) == 2
    for call in calls:
        call = call.replace("http://127.0.0.1:5000", server[1])
        call += " --fail --noproxy '*' -H 'Authorization: Bearer sesame'"
        reply = json.loads(subprocess.run(call, shell=True, check=True, capture_output=True).stdout)
        assert reply.keys() & {"text", "choices"}


@pytest.mark.slow
def test_sigterm_finishes_running_work_and_refuses_new_work(server):
    process, url = server
    body = {"prompt": ["a"] * 5, "max_tokens": 200, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with Client(base_url=url, timeout=120, trust_env=False) as client:
        assert client.get("/v1/models").status_code == 401
        client.headers["authorization"] = "Bearer sesame"
        with client.stream("POST", "/v1/completions", json=body) as response:
            process.send_signal(signal.SIGTERM)
            until(lambda: is_refused(client.base_url.port))
            *_, usage, last = filter(None, response.iter_lines())
    assert last == "data: [DONE]"
    assert json.loads(usage.removeprefix("data: "))["usage"]["completion_tokens"] == 1000
    assert process.wait(60) == 0
    log = process.stderr.read()
    assert " POST /v1/completions 200 " in log
    assert "Traceback" not in log


def test_the_port_is_closed_and_signals_are_left_alone_during_the_warm_up(
    byte_model, monkeypatch, capsys
):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    numbers, seen = (signal.SIGINT, signal.SIGTERM), []

    def step():
        seen.append((is_refused(port), *map(signal.getsignal, numbers)))
        raise KeyboardInterrupt

    monkeypatch.setattr("nf4fuse.engine.paged.engine.Engine.warm_ups", lambda _: [step, step])
    before = True, *map(signal.getsignal, numbers)
    assert main(["serve", str(byte_model), "--port", str(port), "--device", "cpu"]) == 130
    err = capsys.readouterr().err
    assert seen == [before]
    assert re.search("compiling kernels.*0/2", err) and "serving" not in err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([], (None, True)), (["--draft-tokens", "0", "--no-prefix-cache"], (0, False))],
)
def test_the_flags_of_drafts_and_prefixes_reach_the_engine(
    byte_model, monkeypatch, flags, expected
):
    seen = []

    def warm_ups(engine):
        seen.append((engine.limits.draft_tokens, engine.cache.blocks.shares_prefixes))
        raise KeyboardInterrupt

    monkeypatch.setattr("nf4fuse.engine.paged.engine.Engine.warm_ups", warm_ups)
    assert main(["serve", str(byte_model), "--port", "0", "--device", "cpu", *flags]) == 130
    assert seen == [expected]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "70000"], "--port must be from 0 to 65535"),
        (["--api-key", ""], "the API key is empty"),
        (["--max-queue", "0"], "--max-queue must be positive"),
        (["--draft-tokens", "-1"], "--draft-tokens must not be negative, got -1"),
        ([], "cannot listen on 127.0.0.1, port"),
    ],
)
def test_a_mistake_is_found_before_the_model_loads(flags, message, capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(tmp_path), "--port", str(taken.getsockname()[1]), *flags]) == 1
    assert message in capsys.readouterr().err
