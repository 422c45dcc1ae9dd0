"""The dry run. No speed is asserted."""

import json
import re
from types import SimpleNamespace

import pytest
import torch

import tiny
from nf4fuse import patch
from nf4fuse.backends import cpu
from nf4fuse.cli import dry_run, main, memory
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.engine import Engine
from nf4fuse.engine.runner import Limits
from nf4fuse.hf.weights.synthetic import linear4bit, random_causal_lm, random_weight

SMALL = ["--device", "cpu", "--inference-steps", "6", "--forward-steps", "2", "--forward-tokens"]
KINDS_OF_ATTENTION = {"gemma4_text": 4, "gemma4_text-experts": 2, "gemma4_unified_text": 2}


def config_only(folder, name="llama", **changes):
    tiny.config(name, **changes).save_pretrained(folder)
    assert [path.name for path in folder.iterdir()] == ["config.json"]
    return str(folder)


@pytest.mark.filterwarnings("error::FutureWarning")
@tiny.mostly_slow()
def test_every_family_runs_from_its_config(tmp_path, capsys, name):
    tiny.skip_if_old(name)
    with tiny.counting() as calls:
        folder = config_only(tmp_path, name, hidden_size=192)  # whole blocks, for any heads
        assert main(["throughput", folder, *SMALL, "9", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["dtype"], found["quantization"]) == ("float32", "nf4")
    for phase, sizes in (("inference", (1, 6)), ("forward", (9, 2))):
        result = found[phase]
        assert (result["tokens_per_batch"], result["steps"]) == sizes
        overall = result["nf4fuse_tokens_per_second"] / result["stock_tokens_per_second"]
        assert result["lowest_ratio"] <= overall <= result["highest_ratio"]
    steps = 2 * (2 + 6) + 2 + 2  # trial, recording, warm-up and timing
    assert calls.count("attention") == steps * KINDS_OF_ATTENTION.get(name, 1)


def test_each_kind_of_block_counts_by_its_share(tmp_path, capsys, monkeypatch):
    now = [0.0]
    time = dry_run.DryRun._time

    def block_taking(seconds, block):
        def call(*args, **kwargs):
            now[0] += seconds
            return block(*args, **kwargs)

        return call

    def modelled(self, blocks, calls):
        costs = [4.0 if hasattr(block, "self_attn") else 1.0 for block in blocks]
        return time(self, list(map(block_taking, costs, blocks)), calls)

    monkeypatch.setattr(dry_run.DryRun, "_time", modelled)
    monkeypatch.setattr(dry_run, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    folder = config_only(tmp_path, "qwen3_5_text", num_hidden_layers=4, layer_types=kinds)
    assert main(["throughput", folder, *SMALL, "9", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["inference"]
    assert found["stock_tokens_per_second"] == pytest.approx(4 / (3 * 1.0 + 4.0))


@pytest.mark.parametrize("name", ["qwen3_next", "gemma4_text", "gemma4_unified_text", "gpt_oss"])
def test_the_cache_is_as_large_as_the_engines(name):
    tiny.skip_if_old(name)
    config = tiny.config(name)
    model = random_causal_lm(config, config.num_hidden_layers, torch.float32, torch.device("cpu"))
    patch(model, strict=True)
    layout = Engine(Model(model), Limits()).cache.layout
    needed = memory.needed(memory.empty_model(config, torch.float32), 1000, 1)
    assert needed.cache == layout.need(1000) * layout.page_bytes


def test_a_width_that_stock_cannot_run_on_this_cpu_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    assert main(["throughput", config_only(tmp_path, "bloom"), *SMALL, "9"]) == 1
    assert "multiple of 64, got 96" in capsys.readouterr().err


def test_stock_keeps_its_fused_kernel_only_for_the_layers_that_it_can_run(monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    weights = [random_weight(rows, 64, torch.device("cpu")) for rows in (16, 32)]
    narrow, wide = (linear4bit(weight, torch.float32) for weight in weights)
    assert wide.support_avx512bf16_for_cpu
    x = torch.randn(3, 64)
    torch.testing.assert_close(narrow(x), x @ weights[0].dequantize(torch.float32).T)


def test_a_model_that_also_sees_gives_its_dtype_to_its_text_block(tmp_path, capsys):
    text = tiny.config("gemma3_text").to_diff_dict()
    config = {"model_type": "gemma3", "dtype": "bfloat16", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert main(["throughput", str(tmp_path), *SMALL, "9", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dtype"] == "bfloat16"


def test_serve_starts_no_server(tmp_path, capsys):
    folder = config_only(tmp_path, dtype="bfloat16")
    assert main(["serve", folder, "--throughput", "dry_run", "--port", "-1", *SMALL, "9"]) == 0
    pattern = (
        r"device: cpu.*dtype: bfloat16, quantization: nf4.*"
        r"Inference throughput \(1 tokens/batch, 6 steps\).*tokens/sec per block.*"
        r"Forward pass throughput \(9 tokens/batch, 2 steps\).*stock.*ratio"
    )
    assert re.search(pattern, capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("fixed", "per_token", "expected"),
    [(1e-4, 1e-6, (False, False)), (0.1, 2e-3, (True, False)), (1, 0.02, (True, True))],
)
def test_steps_are_cut_before_tokens(tmp_path, capsys, monkeypatch, fixed, per_token, expected):
    spent = []

    def modelled(_self, _block, calls):
        x = calls[0][0][0][0]
        spent.append(len(calls) * (fixed + per_token * x.shape[1]))
        return spent[-1], x

    monkeypatch.setattr(dry_run.DryRun, "_time", modelled)
    assert main(["throughput", config_only(tmp_path), "--device", "cpu", "--json"]) == 0
    forward = json.loads(capsys.readouterr().out)["forward"]
    assert (forward["steps"] < 10, forward["tokens_per_batch"] < 1024) == expected
    assert sum(spent) < 60


def test_a_wrong_block_gets_no_figure(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(cpu.Program, "run", lambda _, x, outs, *rest: outs[-1].zero_())
    assert main(["throughput", config_only(tmp_path), *SMALL, "9"]) == 1
    out, err = capsys.readouterr()
    assert (out, "from stock, so its speed means nothing" in err) == ("", True)


_SMALL_MIXTRAL = '{"model_type": "mixtral", "hidden_size": 256, "intermediate_size": 64, %s}'


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (None, [], "holds no config.json"),
        ("{", [], "not a valid JSON"),
        ("\ufeff{}", [], "no byte-order mark"),
        ('{"model_type": "llama", "num_key_value_heads": 3}', [], "divide the 32 heads, got 3"),
        ("{}", [], "model_type"),
        ('{"model_type": "bert"}', [], "'bert' is not supported; these are: bloom"),
        ('{"model_type": "llama", "hidden_size": "wide"}', [], "hidden_size"),
        (_SMALL_MIXTRAL % '"num_experts_per_tok": -1', [], "cannot load"),
        (_SMALL_MIXTRAL % '"sliding_window": -1', [], "cannot load"),
        ('{"model_type": "llama"}', ["--forward-tokens", "2049"], "length of 2048, got 2049"),
        ('{"model_type": "llama"}', ["--forward-steps", "0"], "--forward-steps must be positive"),
        ('{"model_type": "llama"}', ["--seconds", "nan"], "--seconds must be positive"),
    ],
)
def test_bad_input_gives_one_line(tmp_path, capsys, config, flags, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    assert main(["throughput", str(tmp_path), *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.match(f"nf4fuse: error: .*{message}", line)
