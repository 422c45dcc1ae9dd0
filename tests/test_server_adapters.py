"""`nf4fuse serve` with several adapters: each request gets the answers of its own alone."""

import functools
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse.cli import main, serve
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.engine import Engine
from nf4fuse.engine.runner import Limits
from nf4fuse.engine.scheduler import Scheduler
from nf4fuse.hf.loading.named_adapters import add_named
from nf4fuse.hf.loading.sources import Source
from serving import Client, good
from solo import row, solo_odds, solo_tokens

peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
PROMPT, NEW = list(range(5, 25)), 24


def save_adapter(base, folder, targets="all-linear", **options):
    model = tiny.add_lora(tiny.stock(base), targets, **options)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name or (name.endswith(".bias") and parameter.requires_grad):
            parameter.data += torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(monkeypatch):
    """Runs the command in this thread, and `use` with a client in another."""
    from nf4fuse.server.running import Server  # once `serving` has found its libraries

    monkeypatch.setattr(serve, "_stop_on_signals", lambda _: None)
    monkeypatch.setattr(serve, "_log_to_stderr", lambda: None)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    serve_until_stopped = Server.run

    def run(model, *flags, use):
        def beside(server):
            thread = threading.Thread(target=serve_until_stopped, args=[server])
            thread.start()
            try:
                with Client(base_url=server.url, timeout=120, trust_env=False) as client:
                    results.append(use(client))
            finally:
                server.stop()
                thread.join()

        results = []
        monkeypatch.setattr(Server, "run", beside)
        assert main(["serve", str(model), "--port", "0", "--device", "cpu", *flags]) == 0
        return results[0]

    return run


@pytest.mark.filterwarnings("ignore::nf4fuse.FallbackWarning", "ignore:Setting `save_embedding")
@pytest.mark.parametrize(
    ("second", "runner"),
    [
        ({"targets": ["q_proj", "lm_head"]}, "engine"),
        ({"targets": ["v_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}, "transformers"),
    ],
    ids=["engine", "transformers"],
)
def test_each_request_gets_its_own_adapter(run, byte_model, tmp_path, capsys, second, runner):
    folders = {"a.1": save_adapter(byte_model, tmp_path / "a")}
    folders["b/2"] = save_adapter(byte_model, tmp_path / "b", **second)
    stock = {
        name: peft.PeftModel.from_pretrained(tiny.stock(byte_model), folder)
        for name, folder in folders.items()
    }
    stock[str(byte_model)] = tiny.stock(byte_model)
    expected = {name: PROMPT + solo_tokens(own, PROMPT, NEW) for name, own in stock.items()}
    assert len({tuple(each) for each in expected.values()}) == 3

    def use(client):
        cards = good(client.get("/v1/models"))["data"]
        assert [card["id"] for card in cards] == [str(byte_model), *folders]
        assert good(client.get("/v1/models/b/2"))["parent"] == str(byte_model)
        ask, names = functools.partial(client.api, [PROMPT], tokens_to_generate=NEW), [*stock] * 3
        with ThreadPoolExecutor(9) as pool:
            found = list(pool.map(lambda name: ask(model=name)["tokens"][0], names))
        assert found == [expected[name] for name in names]
        for name in names:  # each time, another adapter has just scored the same tokens
            body = {"model": name, "prompt": PROMPT, "max_tokens": 0, "echo": True, "logprobs": 0}
            reply = good(client.post("/v1/completions", json=body))
            assert reply["model"] == name
            logprobs = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
            assert logprobs == pytest.approx(solo_odds(stock[name], PROMPT)[0], abs=2e-2)
        assert ask()["tokens"] == [expected[str(byte_model)]]
        chat = {"messages": [{"role": "user", "content": "a"}]}
        for refused in (
            client.post("/v1/completions", json={"model": "a.11", "prompt": "a"}),
            client.post("/v1/chat/completions", json={"model": "A.1"} | chat),
            client.put("/api", json={"model_name": "any", "prompts": ["a"]}),
            client.put("/tokenize", json={"model": 1, "prompts": ["a"]}),
            client.get("/v1/models/b"),
        ):
            error = refused.json()["error"]
            assert (refused.status_code, error["code"]) == (404, "model_not_found")
            assert error["message"].endswith(f"there are '{byte_model}', 'a.1', 'b/2'")

    run(byte_model, *(f"--adapter={name}={folder}" for name, folder in folders.items()), use=use)
    assert f"runner: {runner}" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.triton
def test_adapters_take_turns_on_the_triton_kernels(byte_model, tmp_path, triton_device):
    """Their recorded launches share one workspace."""
    base, sources = nf4fuse.load(byte_model, device_map=triton_device), {}
    sources["first"] = Source(save_adapter(byte_model, tmp_path, ["v_proj"]), {})
    alone = {None: tiny.stock(byte_model)}
    alone["first"] = peft.PeftModel.from_pretrained(tiny.stock(byte_model), tmp_path)
    rows = [row(PROMPT[:4], 3, adapter=adapter) for adapter in alone]
    with tiny.on_backend("triton"):
        engine = Engine(Model(add_named(base, sources), None, list(sources)), Limits())
        assert len(list(Scheduler(engine).run(rows))) == 6
    expected = [solo_tokens(own, PROMPT[:4], 3) for own in alone.values()]
    assert [each.tokens for each in rows] == expected and expected[0] != expected[1]


def test_an_adapter_has_its_own_chat_template(run, byte_model, tmp_path):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder := save_adapter(byte_model, tmp_path))
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}

    def use(client):
        replies = (
            client.post("/v1/chat/completions", json=body | own) for own in ({"model": "a"}, {})
        )
        return [good(reply)["usage"]["prompt_tokens"] for reply in replies]

    assert run(byte_model, f"--adapter=a={folder}", use=use) == [2, 19]


def test_a_path_that_exists_is_never_split(run, byte_model, tmp_path):
    folder = save_adapter(byte_model, tmp_path / "r=4")
    found = run(byte_model, "--adapter", folder, use=lambda client: client.api([PROMPT]))
    assert found["tokens"] == [
        PROMPT + solo_tokens(nf4fuse.load(byte_model, adapter=folder), PROMPT)
    ]


def test_a_server_takes_the_models_own_settings_on_request(run, byte_model, tmp_path, capsys):
    folder = shutil.copytree(byte_model, tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", repetition_penalty=0.1)

    def use(client):
        return [client.api([PROMPT], **own) for own in ({}, {"repetition_penalty": 1})]

    unset, neutral = run(folder, use=use)
    assert unset == neutral and "--generation-config" in capsys.readouterr().err
    unset, neutral_again = run(folder, "--generation-config", use=use)
    assert unset != neutral == neutral_again


def test_an_adapter_that_would_change_the_base_is_refused(tmp_path, capsys):
    tiny.byte_tokenizer().save_pretrained(base := tmp_path / "base")
    tiny.save_model(base, "qwen2", vocab_size=tiny.BYTE_VOCABULARY)
    folder = save_adapter(base, tmp_path / "biased", bias="all")
    assert main(["serve", str(base), "--port", "0", f"--adapter=a={folder}"]) == 1
    assert "cannot share its base: it changes the base's" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "values", "message"),
    [
        ("serve", ["x", "y"], "more than once"),
        ("serve", ["a=x", "y"], "more than once"),
        ("score", ["a=x", "b=y"], "more than once"),
        ("serve", ["a=x", "a=y"], "a name of its own and a path, got 'a=y'"),
        ("serve", ["model=x"], "another name than the model's"),
    ],
)
def test_no_adapter_is_dropped_in_silence(capsys, command, values, message):
    assert main([command, "model", *(f"--adapter={value}" for value in values)]) == 1
    assert message in capsys.readouterr().err


def test_the_start_says_how_chats_are_read(run, byte_model, tmp_path, capsys):
    manual = (Path(__file__).parents[1] / "docs" / "chat.md").read_text()
    path = tmp_path / "calls.json"
    path.write_text(manual.partition("```json")[2].partition("```")[0])
    run(byte_model, use=id)
    assert "are read with no response template" in capsys.readouterr().err
    run(byte_model, "--response-template", str(path), use=id)
    assert f"are read with the response template in {path}\n" in capsys.readouterr().err
