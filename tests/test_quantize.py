"""`nf4fuse quantize`, and what the commands say of a checkpoint that is damaged."""

import json
import re
import resource
import shutil
import signal
import sys

import pytest
import torch

import tiny
from nf4fuse import load
from nf4fuse.cli import main
from tiny import BYTE_VOCABULARY, CLOSE, distance, edit_json, edit_tensors, logits, transformers


@pytest.fixture
def folder(byte_model, tmp_path):
    return shutil.copytree(byte_model, tmp_path / "model")


def error_of(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments), "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("nf4fuse: error: ")
    return line


@pytest.mark.parametrize("nested", [False, True])
def test_a_dense_model_loads_with_transformers_alone(byte_model, tmp_path, capsys, nested):
    out = tmp_path / "new/nf4"
    assert main(["quantize", str(byte_model), str(out), *["--nested"] * nested]) == 0
    sizes = [round((each / "model.safetensors").stat().st_size / 1e3) for each in (byte_model, out)]
    assert capsys.readouterr().out == f"saved {out}: {sizes[0]}kB before, {sizes[1]}kB after\n"
    assert list(out.parent.iterdir()) == [out]
    (plain := tmp_path / "plain").touch()
    assert {path.stat().st_mode for path in out.iterdir()} == {plain.stat().st_mode}
    model = transformers.AutoModelForCausalLM.from_pretrained(out).train()  # eval may use bfloat16
    expected = tiny.stock(byte_model, tiny.nf4(bnb_4bit_use_double_quant=nested))
    assert torch.equal(logits(model), logits(expected))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template


def test_experts_are_always_quantized(tmp_path, capsys):
    folder = tiny.save_model(tmp_path / "float", "olmoe", vocab_size=BYTE_VOCABULARY)
    tiny.byte_tokenizer().save_pretrained(folder)
    out = tmp_path / "nf4"
    assert main(["quantize", str(folder), str(out)]) == 0
    assert capsys.readouterr().out.endswith("it needs nf4fuse to load\n")
    assert distance(logits(load(out)), logits(tiny.stock(folder))) < CLOSE
    texts = []
    for source in ([str(out)], [str(folder), "--quantize-experts"]):
        assert main(["generate", *source, "--prompt", "Hi", "--max-new-tokens", "9"]) == 0
        texts.append(found := capsys.readouterr())
        assert "runner: engine" in found.err and "warning" not in found.err
    assert texts[0].out == texts[1].out


def test_an_existing_folder_is_left_alone(byte_model, tmp_path, capsys):
    assert error_of(capsys, "quantize", byte_model, tmp_path).endswith("exists; name a new folder")
    assert not list(tmp_path.iterdir())


def test_a_full_disk_leaves_nothing(byte_model, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        line = error_of(capsys, "quantize", byte_model, tmp_path / "nf4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert re.search("cannot write .*nf4: .*File too large", line)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_being_stopped_leaves_nothing(byte_model, tmp_path, monkeypatch, number):
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(number))
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    handler = signal.signal(number, usual)  # a shell may ignore it
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            sys.exit(main(["quantize", str(byte_model), str(tmp_path / "new/nf4")]))
    finally:
        signal.signal(number, handler)
    assert not list(tmp_path.iterdir())


def test_under_nohup_a_hangup_is_ignored(byte_model, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGHUP))
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert main(["quantize", str(byte_model), str(tmp_path / "nf4")]) == 0
    finally:
        signal.signal(signal.SIGHUP, handler)


def _without_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


def _with_nan(tensors):
    return tensors | {"model.norm.weight": tensors["model.norm.weight"] * torch.nan}


def _config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


DAMAGES = {
    "the tokenizer is missing": _without_tokenizer,
    "the tokenizer cannot be read": lambda f: (f / "tokenizer.json").write_text("{}"),
    "holds no config.json": lambda f: (f / "config.json").unlink(),
    "lacks model.layers.2": _config(num_hidden_layers=3),
    "embed_tokens.weight has shape": _config(vocab_size=300),
    "'SILU' is unknown": _config(hidden_act="SILU"),
    "no causal language model": lambda f: (f / "config.json").write_text('{"model_type": "vit"}'),
    "eos_token_id must be": lambda f: edit_json(f / "generation_config.json", eos_token_id="</s>"),
    "generation_config.json must be": lambda f: (f / "generation_config.json").write_text("{,}"),
}


@pytest.mark.parametrize("message", DAMAGES)
@pytest.mark.parametrize("command", ["generate", "serve", "quantize"])
def test_a_damaged_checkpoint_gives_one_line(folder, capsys, command, message):
    if command == "serve":
        pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[serve]")
    DAMAGES[message](folder)
    rest = {"generate": ["--prompt", "a"], "serve": ["--port", "0"], "quantize": [f"{folder}4"]}
    assert message in error_of(capsys, command, folder, *rest[command])
    assert list(folder.parent.iterdir()) == [folder]


def test_a_server_that_could_not_answer_does_not_start(folder, capsys):
    pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[serve]")
    edit_tensors(folder, _with_nan)
    assert "cannot load" in error_of(capsys, "serve", folder, "--port", "0")


def test_a_server_with_another_models_tokenizer_does_not_start(tmp_path, capsys):
    pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[serve]")
    tiny.byte_tokenizer().save_pretrained(tiny.save_llama(tmp_path))
    assert "outside the vocabulary of 96" in error_of(capsys, "serve", tmp_path, "--port", "0")


def test_a_chat_ends_at_the_tokenizers_end_token(folder, capsys):
    def made(*flags):
        words = ["generate", str(folder), "--prompt", "Hi", "--output", "-", *flags]
        words += ["--max-new-tokens", "6"]
        assert main(words) == 0
        return json.loads(capsys.readouterr().out)

    chat, tokenizer = made("--chat"), tiny.byte_tokenizer()
    edit_json(
        folder / "tokenizer_config.json",
        eos_token=tokenizer.convert_ids_to_tokens(chat["tokens"][2]),
    )
    stopped = made("--chat")
    assert (stopped["tokens"], stopped["finish_reason"]) == (chat["tokens"][:3], "stop")
