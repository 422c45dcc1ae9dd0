"""The benchmarks run, and refuse to time a wrong result. No speed is asserted."""

import contextlib
import functools
import importlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import nf4fuse
from nf4fuse import linear
from nf4fuse.backends import cpu
from nf4fuse.backends.program import Mixture

pytestmark = pytest.mark.slow
BENCH = Path(__file__).parents[1] / "bench"


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs a benchmark in a temporary folder, and gives its rows."""
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.chdir(tmp_path)

    def run(command):
        name, *flags = command.split()
        flags += [] if name in ("training", "loss_curve") else ["--seconds", "0.01"]
        monkeypatch.setattr("sys.argv", [f"{name}.py", *flags, "--json", "out.json"])
        importlib.import_module(name).main()
        return json.loads(Path("out.json").read_text())["results"]

    return run


@pytest.fixture
def config(tmp_path, bnb):
    """Saves a miniature Llama's config in the folder "config"."""
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    transformers.LlamaConfig(**sizes, **heads).save_pretrained(tmp_path / "config")


@pytest.fixture
def model(byte_model, tmp_path):
    """Saves a miniature Llama with a tokenizer in the folder "model"."""
    import tiny

    folder = shutil.copytree(byte_model, tmp_path / "model")
    options = {"vocab_size": tiny.BYTE_VOCABULARY, "initializer_range": 0.05}
    tiny.save_llama(folder, max_position_embeddings=2048, **options)


def names(rows):
    return {row["contender"] for row in rows}


def test_a_slow_contender_is_sampled_in_turn_with_the_first(bench, monkeypatch):
    from harness import timing

    monkeypatch.setattr(timing, "_elapsed", lambda call, _: call() or clock.pop())
    clock = []
    calls = [[functools.partial(clock.append, seconds)] for seconds in (1, 2, 30)]
    first, close, slow = timing.measure(calls, torch.device("cpu"), seconds=1)
    assert [list(each.samples) for each in (first, close, slow)] == [[*range(5)]] * 2 + [[0, 2, 4]]
    assert slow.times_slower_than(first) == 30


QKV = "qkv --shapes SmolLM2-135M --tokens 2"


def test_every_projection_computes_the_same_thing(bench, monkeypatch):
    monkeypatch.setattr("harness.qkv_contenders.cold_copies", lambda *_: 2)
    has_charts = importlib.util.find_spec("matplotlib") is not None
    *rows, reading = bench(QKV + " --plot qkv.png" * has_charts)
    assert {"nf4fuse", "nf4fuse unfused", "dense float32", "dense bfloat16"} <= names(rows)
    assert all(0 < row["error"] < (0.15 if "int4" in row["contender"] else 1e-2) for row in rows)
    assert (reading["contender"], reading["error"]) == ("reading the bytes", None)
    assert Path("qkv.png").exists() == has_charts

    monkeypatch.setattr("harness.qkv_contenders.linear", lambda x, w: 1.001 * linear(x, w))
    with pytest.raises(ArithmeticError, match="nf4fuse unfused is wrong"):
        bench(QKV)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--tokens 0", "must be positive, got 0"), ("--plot no/such.png", "no/such.png|matplotlib")],
)
def test_a_bad_flag_is_named(bench, capsys, flags, cause):
    with pytest.raises(SystemExit):
        bench(f"qkv {flags}")
    message = capsys.readouterr().err
    assert any(words in message for words in cause.split("|"))


def test_sdpa_computes_what_the_kernel_does(bench, monkeypatch):
    command = "attention --cached 20 --prefill 3 --shapes SmolLM2-135M BLOOM-1.7B"
    monkeypatch.setattr("attention.cold_copies", lambda *_: 2)
    rows = bench(command)
    assert len(names(rows)) == 4
    assert all(0 < row["error"] < 1e-2 for row in rows)

    monkeypatch.setattr("attention.attention", functools.partial(nf4fuse.attention, window=9))
    with pytest.raises(ArithmeticError, match="nf4fuse is wrong"):
        bench(command)


GENERATE = "--batch-sizes 2 --prompt 5 --new-tokens 6 --loop-tokens 3 --prefill 9 --cached 130"


def test_every_contender_generates_likely_tokens(bench, model):
    """With llama.cpp, that checks the file that we convert for it."""
    rows = bench(f"generate model {GENERATE} --parts decode prefill cached")
    assert [row["tokens"] for row in rows if row["contender"] == "nf4fuse"] == [2, 9, 1]
    assert len([name for name in names(rows) if "llama.cpp" not in name]) == 6
    for row in rows:
        assert (row["error"] or 0) < (0.2 if "llama.cpp" in row["contender"] else 0.05)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_text", "gpt_oss"])
def test_caches_that_cannot_go_back_are_copied(bench, bnb, tmp_path, name):
    import tiny

    tiny.skip_if_old(name)
    tiny.config(name, hidden_size=128).save_pretrained(tmp_path / "config")
    rows = bench(f"generate config --random --blocks 3 {GENERATE} --parts decode --skip llama.cpp")
    assert len(rows) == 6
    assert all(row["error"] < 0.05 for row in rows)


def test_wrong_tokens_are_not_timed(bench, config, monkeypatch):
    generate = nf4fuse.generate

    def from_other_prompts(model, tokenizer, prompts, **options):
        return generate(model, tokenizer, prompts[::-1], **options)

    monkeypatch.setattr(nf4fuse, "generate", from_other_prompts)
    with pytest.raises(ArithmeticError, match="nf4fuse is wrong"):
        bench(f"generate config --random --blocks 2 {GENERATE} --parts decode")


def hold_then_touch():
    held = torch.ones(2**26, dtype=torch.uint8)
    return lambda: held.clone()


def test_a_peak_counts_what_the_work_frees_and_what_its_setup_holds(bench, bnb):
    from harness import memory

    (row,) = memory.peaks({"any": hold_then_touch}, torch.device("cpu"), counts_setup=True)
    assert row["peak_bytes"] > 1.9 * 2**26


def test_a_split_model_is_timed_beside_the_whole(bench, config, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # as the benchmark does, but undone
    rows = bench("split config --blocks 2 --steps 2 --prefill 3")
    assert [row["tokens"] for row in rows] == [1, 1, 8, 8, 3, 3]
    assert rows[0]["error"] < 0.05


def test_experts_are_timed_only_if_they_are_right(bench, bnb, tmp_path, monkeypatch):
    import tiny

    mixture = tiny.config("qwen3_moe", mlp_only_layers=[], head_dim=16, hidden_size=256)
    mixture.save_pretrained(tmp_path / "config")
    command = "experts config --blocks 2 --steps 2 --prefill 9 --tokens 7"
    assert [row["tokens"] for row in bench(command) if row["contender"] == "nf4fuse"] == [1, 9, 7]

    backward = cpu.mix_backward
    monkeypatch.setattr(cpu, "mix_backward", lambda x, *rest: backward(-x, *rest))
    with pytest.raises(ArithmeticError, match="nf4fuse is wrong"):
        bench(f"{command} --parts training")
    monkeypatch.setattr(
        "nf4fuse.hf.description.experts.Mixture", lambda *a, **k: Mixture(*a, **k)._replace(top_k=1)
    )
    with pytest.raises(ArithmeticError, match="nf4fuse is wrong"):
        bench(f"{command} --parts inference")


@pytest.mark.parametrize(
    ("name", "blocks", "format"),
    [
        ("Qwen3.5-0.8B", [0, 1, 2, 3], "IQ4_NL"),
        ("Gemma-4-E2B", [3, 4, 15, 19], "Q4_0"),
        ("gpt-oss-20b", [0, 1], "MXFP4"),
    ],
)
def test_llama_cpp_runs_a_model_of_the_same_size(bench, tmp_path, name, blocks, format):
    llama_cpp = pytest.importorskip("llama_cpp", reason="see bench/harness/llama_cpp_peer.py")
    import transformers

    from harness import gguf_files, llama_cpp_peer
    from nf4fuse.hf.weights.synthetic import with_blocks

    config = with_blocks(transformers.AutoConfig.from_pretrained(BENCH / "configs" / name), blocks)
    config.vocab_size = config.vocab_size_per_layer_input = 32
    config.num_local_experts = 4
    gguf_files.write_random(path := tmp_path / "model.gguf", config, format)
    with llama_cpp_peer.opened(path, 16, batch_size=2) as context:
        first, second = (context.generate([[1, 2, 3], [4, 5, 6]], 2) for _ in range(2))
    assert torch.equal(first, second)
    with contextlib.closing(llama_cpp_peer.Model(path)) as peer:
        size = llama_cpp.llama_model_n_params(peer.handle)
    with torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(config)
    assert 0 <= size - stock.num_parameters() < 300  # it also counts rotary's frequencies


def test_the_shortcuts_are_timed_only_if_they_change_nothing(bench, model, monkeypatch):
    assert len(names(bench("shortcuts model --new-tokens 3"))) == 3
    assert len(bench("shortcuts model --draft-model model --new-tokens 3")) == 2

    def lose_the_last_page(pool, tables, *_, **__):
        pool._copy.__self__.memory._memory[tables[0, -1]] = 0

    monkeypatch.setattr("nf4fuse.engine.paged.pool.Pool.unshare", lose_the_last_page)
    with pytest.raises(ArithmeticError, match="different results"):
        bench("shortcuts model --parts scoring")


def test_each_way_to_sample_is_timed(bench, model):
    pytest.importorskip("llguidance")
    assert len(bench("sampling model --batch-sizes 2")) == 7


def test_the_quantizer_is_timed_only_if_it_gives_bitsandbytes_bytes(bench, config, monkeypatch):
    assert len(bench("quantize config")) == 4
    monkeypatch.setattr("nf4fuse._C.quantize", lambda *given: given[3].fill_(1))
    with pytest.raises(ArithmeticError, match="other bytes"):
        bench("quantize config")


TRAINING = "training config --random --blocks 2 --tokens 12 --shrink 16 --rounds 1"


@pytest.mark.parametrize(
    "flags",
    [
        "--dtypes float32 --works sft packed dpo grpo long plain",
        "--dtypes bfloat16 --works trainer --checkpointing off on",
    ],
)
def test_a_qlora_step_has_the_gradients_of_stock(bench, config, flags):
    pytest.importorskip("trl", reason="needs trl: install nf4fuse[dev]")
    rows = bench(f"{TRAINING} {flags}")
    assert names(rows[1::2]) == {"bitsandbytes"}
    assert all(0 < row["error"] < 0.02 for row in rows[::2])


def test_wrong_gradients_are_not_timed(bench, config, monkeypatch):
    pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
    monkeypatch.setattr(cpu, "rotary_backward", lambda grad, _, out: out.copy_(grad))
    with pytest.raises(ArithmeticError, match="nf4fuse is wrong"):
        bench(f"{TRAINING} --dtypes float32 --works trainer")


def test_the_loss_curves_start_together(bench, model):
    pytest.importorskip("trl", reason="needs trl: install nf4fuse[dev]")
    ours, stock = bench("loss_curve model --steps 2")
    assert ours["loss"] == pytest.approx(stock["loss"], abs=1e-2)


def test_packing_is_timed_only_if_every_prompt_comes_back(bench, model, monkeypatch):
    monkeypatch.setattr("packer.MODEL_PROMPTS", 6)
    assert len(names(bench("packer --prompts 70 --sizes 5 --model model"))) == 4
    pack = nf4fuse.pack
    monkeypatch.setattr(nf4fuse, "pack", lambda prompts, **options: pack(prompts[1:], **options))
    with pytest.raises(ArithmeticError, match="nf4fuse has lost"):
        bench("packer --prompts 70 --parts lists")


def test_the_server_gives_the_tokens_of_generate(bench, model, monkeypatch):
    pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[serve]")
    monkeypatch.setattr("server.ragged", lambda _, count, median: [[5, 9]] * count)
    assert len(bench("server model --clients 3")) == 3
    with pytest.raises(ArithmeticError, match="differs"):
        importlib.import_module("server").Clients(lambda _: [[1]], 2, [([[5]], [[2]])])()
