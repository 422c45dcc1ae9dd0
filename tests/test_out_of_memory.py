"""A GPU that runs out of memory: the error names what to lower."""

import re

import pytest
import torch

import tiny
from nf4fuse import generate, load, score
from nf4fuse.cli import main

TORCHS = "CUDA out of memory. Tried to allocate 2.00 GiB."
POOL, LOGITS = "nf4fuse.engine.paged.pages.allocate", "nf4fuse.backends.step.allocate"
DRAW = "nf4fuse.backends.cpu.encode"
WARM_UPS = "nf4fuse.engine.paged.engine.Engine.warm_ups"


def no_room(*_, **__):
    raise torch.OutOfMemoryError(TORCHS)


@pytest.fixture(scope="module")
def model(byte_model):
    return load(byte_model, device_map="cpu")


@pytest.mark.parametrize(
    ("place", "options", "advice"),
    [
        (POOL, {}, "for the cache; lower max_cache_bytes from 65536 "),
        (LOGITS, {}, "in a step; lower max_cache_bytes from 65536, or token_budget from 4096 "),
        (LOGITS, {"micro_batch_size": 3}, "from 65536, or micro_batch_size from 3 "),
        (DRAW, {"temperature": 1, "token_budget": 99}, "from 65536, or token_budget from 99 "),
    ],
)
def test_on_the_engine(model, monkeypatch, place, options, advice):
    monkeypatch.setattr(place, no_room)
    with pytest.raises(torch.OutOfMemoryError, match=advice) as raised:
        generate(model, None, [[5, 6]], max_new_tokens=2, **options)
    (message,) = raised.value.args  # as accelerate's search for a batch size wants it
    assert TORCHS in message and str(raised.value.__cause__) == TORCHS


@pytest.mark.parametrize(
    ("call", "options", "advice"),
    [
        (generate, {}, "token_budget from 4096"),
        (score, {}, "token_budget from 512"),
        (score, {"micro_batch_size": 3}, "micro_batch_size from 3"),
    ],
)
def test_on_the_transformers_runner(call, options, advice):
    model = tiny.dense()
    model.get_input_embeddings().register_forward_hook(no_room)
    with pytest.raises(torch.OutOfMemoryError, match=f"in a step; lower {advice} "):
        call(model, None, [[5, 6]], **options)


@pytest.mark.parametrize(
    ("command", "place", "advice"),
    [
        ("generate", POOL, "prompt 0 ran out of memory for the cache; lower --max-cache-bytes "),
        ("generate", LOGITS, r"lower --max-cache-bytes from \d+, or --token-budget from 4096"),
        ("generate", "nf4fuse._C.quantize", "does not fit in memory"),
        ("generate", "nf4fuse.hf.loading.api.patch", "does not fit in memory"),
        ("serve", POOL, "out of memory for the cache; lower --max-cache-bytes "),
        ("serve", WARM_UPS, r"in a step; lower --max-cache-bytes from \d+, or --token-budget "),
    ],
)
def test_a_command_says_it_in_one_line(
    byte_model, monkeypatch, capfd, caplog, command, place, advice
):
    caplog.set_level("ERROR", "transformers")
    if command == "serve":
        pytest.importorskip("serving")
    monkeypatch.setattr(place, (lambda _: [no_room]) if place == WARM_UPS else no_room)
    flags = ["--port", "0"] if command == "serve" else ["--prompt", "a", "--max-new-tokens", "2"]
    assert main([command, str(byte_model), "--device", "cpu", *flags]) == 1
    err = capfd.readouterr().err
    assert re.match(f"nf4fuse: error: .*{advice}.*{TORCHS}", err.splitlines()[-1])
    assert "Traceback" not in err


def test_the_server_names_the_flag_and_goes_on(model, monkeypatch, caplog):
    from serving import serving

    monkeypatch.setattr("nf4fuse.server.worker._log.handlers", [caplog.handler])
    with serving(model, micro_batch_size=2) as client:
        with monkeypatch.context() as patches:
            patches.setattr(LOGITS, no_room)
            reply = client.put("/api", json={"prompts": ["a"], "tokens_to_generate": 1})
        assert reply.status_code == 500
        for text in (reply.json()["message"], caplog.text):
            assert re.search(r"--max-cache-bytes from \d+, or --micro-batch-size from 2", text)
        assert client.api(["a"])["text"]
