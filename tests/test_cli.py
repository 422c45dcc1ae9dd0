"""The `nf4fuse` command."""

import json
import re
import shutil
import subprocess
import sys
import warnings

import pytest
import torch

import nf4fuse
from nf4fuse import FallbackWarning, backends
from nf4fuse.backends import cases, cpu
from nf4fuse.backends.program import Angles
from nf4fuse.backends.step import Inputs
from nf4fuse.cli import check_engine, main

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


@pytest.mark.slow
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
    assert "outside the vocabulary of 96 tokens" in capsys.readouterr().err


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


def test_check_needs_no_extra():
    hidden = ["transformers", "bitsandbytes", "peft", "accelerate", "psutil", "tqdm"]
    program = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({hidden}))
runpy.run_module("nf4fuse", run_name="__main__")
"""
    command = [sys.executable, "-c", program, "check", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(
        r"torch: \d.*device: cpu.*back end: cpu \(\w+\).*all 117 checks passed", done.stdout, re.S
    )


@pytest.mark.parametrize(
    "op",
    ["project", "attend", "dequantize", "project_backward", "rotary_backward", "attend_backward"],
)
@pytest.mark.parametrize("factor", [1.01, float("nan"), None], ids=["1%", "nan", "raises"])
def test_check_finds_a_wrong_kernel(monkeypatch, capsys, op, factor):
    right = getattr(cpu, op)

    def wrong(*arguments):
        result = right(*arguments)
        out = arguments[-1] if result is None else result
        (out if torch.is_tensor(out) else out[0]).mul_(factor)
        return result

    monkeypatch.setattr(cpu, op, wrong)
    assert main(["check", "--device", "cpu", "--dtype", "float32"]) == 1
    assert re.search(r"\d+ of 39 checks FAILED", capsys.readouterr().out)


def _with_one_page(inputs):
    return inputs._replace(tables=inputs.tables[..., :1].repeat(inputs.tables.shape[2], 2))


def _with_other_angles(inputs):
    return inputs._replace(angles=inputs.angles // 2)


@pytest.mark.parametrize("fault", [_with_one_page, _with_other_angles])
def test_check_finds_a_wrong_engine_step(monkeypatch, capsys, fault):
    run = cpu.Program.run

    def wrong(program, inputs, outputs):
        if inputs[0].is_floating_point():  # an op's case, and no step of the engine
            return run(program, inputs, outputs)
        changed = fault(Inputs(*(tensor.numpy() for tensor in inputs)))
        return run(program, tuple(map(torch.from_numpy, changed)), outputs)

    monkeypatch.setattr(cpu.Program, "run", wrong)
    assert main(["check", "--device", "cpu", "--dtype", "bfloat16"]) == 1
    pattern = r"engine, prefill and decode +\S+  FAILED\n.*graph +skipped.*\n\n1 of 39 checks"
    assert re.search(pattern, capsys.readouterr().out)


@pytest.mark.triton
@pytest.mark.slow
def test_check_fails_a_graph_that_the_engine_would_give_up(monkeypatch, triton_device):
    for module in ("replay", "graphs"):  # or a first import of replay would keep the stand-in
        name = f"nf4fuse.kernels.{module}.graph_capturer"
        monkeypatch.setattr(name, lambda _: lambda launch: lambda: None)
    monkeypatch.setenv("NF4FUSE_BACKEND", "triton")
    monkeypatch.setattr(check_engine, "_STEPS", [[1]])
    monkeypatch.setattr(check_engine, "_ROWS", 1)
    _, graphed = check_engine.cases(torch.device(triton_device), torch.float32)
    with warnings.catch_warnings(action="ignore"), pytest.raises(FallbackWarning, match="other"):
        graphed.run(backends.find(None, torch.empty(0, device=triton_device)))


@pytest.mark.triton
@pytest.mark.slow
def test_checks_cases_pass_on_triton(triton_device):
    where = torch.device(triton_device), torch.float16
    kernels = backends.choose("triton", torch.empty(0, device=triton_device))
    for case in (*cases.every_case(*where), *check_engine.cases(*where)):
        assert cases.difference(case, kernels) <= cases.LIMITS[torch.float16], case.name


def test_check_on_a_model(tiny_model, monkeypatch, capsys):
    arguments = ["check", tiny_model, "--dtype", "float32"]
    assert main(arguments) == 0
    pattern = (
        r"fused: model.layers.0.self_attn and 1 more\n  runner: engine\n"
        r"  logits against stock's.* \d\.\de-0[3-7]  ok\n  the runner's .* ok"
    )
    assert re.search(pattern, capsys.readouterr().out)
    monkeypatch.setattr(
        "nf4fuse.hf.description.ops.Angles", lambda cos, sin, *rest: Angles(sin, cos, *rest)
    )
    assert main([*arguments, "--device", "cpu"]) == 1
    assert re.search(r"logits against stock's.*FAILED\n.*runner's.*FAILED", capsys.readouterr().out)


def test_check_says_what_is_skipped(folder, capsys):
    from tiny import save_model

    save_model(folder, "olmo", vocab_size=49152, intermediate_size=64)
    assert main(["check", str(folder), "--dtype", "float32"]) == 0
    assert "skipped, as OlmoAttention is not supported: model.layers.0" in capsys.readouterr().out


@pytest.mark.parametrize(("command", "is_told"), [("quantize", True), ("generate", False)])
def test_a_log_hears_of_a_saving_command_before_torch_is_imported(command, is_told):
    program = (
        "import sys; from nf4fuse import cli; "
        "cli._parse = lambda _: sys.exit('torch' in sys.modules); cli.main()"
    )
    words = [sys.executable, "-c", program, command, "model", "more"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, "loading PyTorch" in done.stderr) == (0, is_told)


def test_a_mistral_checkpoint_runs_where_mistral_common_is_installed(tmp_path, capsys, bnb):
    """transformers then prefers that library's tokenizer, which lacks half of its interface."""
    library = pytest.importorskip("mistral_common", reason="needs mistral-common")
    import tiny

    folder = tiny.save_model(tmp_path, "mistral", vocab_size=131072)
    shutil.copy(f"{library.__path__[0]}/data/tekken_240911.json", f"{folder}/tekken.json")
    assert main(["generate", str(folder), "--prompt", "Bonjour", "--max-new-tokens", "2"]) == 0

    model = nf4fuse.load(folder)
    mistrals = tiny.transformers.AutoTokenizer.from_pretrained(folder)
    (made,) = nf4fuse.generate(model, mistrals, ["Bonjour"], max_new_tokens=2, draft_model=model)
    assert type(mistrals).__name__ == "MistralCommonBackend"
    assert capsys.readouterr().out.strip() == made.text.strip()
