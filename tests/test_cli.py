"""The `nf4fuse` command."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from nf4fuse.cli import main

PROMPT = "The Eiffel Tower is in the city of"


@pytest.fixture(scope="module")
def tiny_model(real_model, tmp_path_factory):
    """Random weights, with the trained model's tokenizer."""
    from tiny import save_llama, transformers

    folder, tokenizer = tmp_path_factory.mktemp("tiny"), transformers.AutoTokenizer
    tokenizer.from_pretrained(real_model).save_pretrained(folder)
    return str(save_llama(folder, vocab_size=49152, max_position_embeddings=64))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "changed")


def generate(folder):
    return main(["generate", str(folder), "--prompt", "Hello", "--max-new-tokens", "8"])


def test_a_trained_model_answers_paris(real_model):
    arguments = ["generate", real_model, "--prompt", PROMPT, "--max-new-tokens", "4"]
    done = subprocess.run([sys.executable, "-m", "nf4fuse", *arguments], capture_output=True)
    assert (done.returncode, done.stdout.split()[0].strip(b",.")) == (0, b"Paris")
    assert re.search(rb"4 tokens, [\d.]+ tokens/s.*kernels: (cpu|triton)", done.stderr)


@pytest.mark.parametrize("chat", [False, True])
def test_the_text_is_that_of_stock_generate(tiny_model, capsys, chat):
    from tiny import stock, transformers

    model, tokenizer = stock(tiny_model), transformers.AutoTokenizer.from_pretrained(tiny_model)
    expected = ""
    for prompt in ("Grüße", "1, 2,"):
        inputs = tokenizer(prompt, return_tensors="pt")
        if chat:
            messages = [{"role": "user", "content": prompt}]
            options = {"add_generation_prompt": True, "return_tensors": "pt"}
            inputs = tokenizer.apply_chat_template(messages, **options)
        new = model.generate(**inputs, max_new_tokens=3)[0, -3:]
        expected += tokenizer.decode(new) + "\n"
    arguments = ["--prompt", "Grüße", "--prompt", "1, 2,", "--max-new-tokens", "3"]
    assert main(["generate", tiny_model, *arguments, *["--chat"] * chat]) == 0
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", ""], "at least one token"),
        (["--prompt", "\udcff"], "UTF-8"),
        (["--prompt", "a", "--max-new-tokens", "0"], "--max-new-tokens must be positive, got 0"),
        (["--prompt", "a", "--max-new-tokens", "64"], "context length of 64"),
        (["--prompt", "a", "--adapter", "./absent"], "absent"),
    ],
)
def test_bad_input_gives_one_line(tiny_model, capsys, arguments, message):
    assert main(["generate", tiny_model, *arguments]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert re.match(f"nf4fuse: error: .*{message}", err.splitlines()[-1])


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_gives_an_error_that_names_the_model(folder, capsys, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    assert generate(folder) == 1
    assert re.search("nf4fuse: error: .*changed", capsys.readouterr().err)


def test_a_checkpoints_own_settings_do_not_change_the_text(folder, capsys):
    generate(folder)
    expected = capsys.readouterr().out
    settings = {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 0.1}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"stop_strings": ["e"]}))
    assert (generate(folder), capsys.readouterr().out) == (0, expected)


def test_a_tokenizer_that_outgrows_the_model_is_named(folder, capsys):
    from tiny import save_llama

    assert generate(save_llama(folder)) == 1
    assert "the model has only 96" in capsys.readouterr().err


@pytest.mark.filterwarnings("default::nf4fuse.FallbackWarning")
def test_our_kernels_get_no_credit_for_an_fp4_model(tiny_model, folder, capsys):
    from tiny import nf4, stock

    stock(tiny_model, nf4(bnb_4bit_quant_type="fp4")).save_pretrained(folder)
    assert generate(folder) == 0
    assert re.search("warning: .*FP4.*kernels: stock", capsys.readouterr().err, re.DOTALL)


def test_an_unusable_device_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["generate", "model", "--prompt", "a", "--device", "cuda:99"])
    assert "cannot use device 'cuda:99'" in capsys.readouterr().err


def test_a_missing_extra_names_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["generate", "model", "--prompt", "a"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("pip install 'nf4fuse[hf]'")
