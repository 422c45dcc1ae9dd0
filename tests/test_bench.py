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
from nf4fuse.backends.program import Mixture

pytestmark = pytest.mark.slow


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
    assert all(0 < row["error"] < (0.15 if "int4" in row["contender"] else 1e-2) for row in rows)
    assert (reading["contender"], reading["error"]) == ("reading the bytes", None)


def test_a_wrong_result_is_not_timed(qkv, monkeypatch):
    monkeypatch.setattr("contenders.linear", lambda x, weight: 1.001 * linear(x, weight))
    with pytest.raises(ArithmeticError, match="nf4fuse unfused is wrong"):
        qkv.main()


@pytest.fixture
def attention(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("attention_kernel.cold_copies", lambda *_: 2)
    arguments = ["--cached", "20", "--prefill", "3", "--seconds", "0.01", "--json", "out.json"]
    arguments += ["--shapes", "SmolLM2-135M", "BLOOM-1.7B", "--device", "cpu"]

    def run(part):
        monkeypatch.setattr("sys.argv", ["attention.py", *arguments, "--parts", part])
        importlib.import_module("attention").main()
        return json.loads(Path("out.json").read_text())["results"]

    return run


def test_sdpa_computes_what_the_kernel_does(attention):
    rows = [row for row in attention("kernel") if row["contender"] != "reading the bytes"]
    assert len({row["contender"] for row in rows}) == 4
    assert all(0 < row["error"] < 1e-2 for row in rows)


def test_every_layer_computes_the_same_thing(attention, monkeypatch, bnb):
    pytest.importorskip("transformers", reason="needs transformers: install nf4fuse[hf]")
    monkeypatch.setattr("attention_layer.cold_copies", lambda *_: 1)
    rows = attention("layer")
    assert len({row["contender"] for row in rows}) == 4
    assert all(0 < row["error"] < 2e-2 for row in rows)


def test_wrong_attention_is_not_timed(attention, monkeypatch):
    monkeypatch.setattr(
        "attention_kernel.attention", functools.partial(nf4fuse.attention, window=9)
    )
    with pytest.raises(ArithmeticError, match="nf4fuse is wrong"):
        attention("kernel")


@pytest.mark.parametrize("part", ["model", "blocks"])
def test_every_model_computes_the_same_thing(monkeypatch, tmp_path, part):
    import tiny

    folder = str(tiny.save_llama(tmp_path / "model", initializer_range=0.05))
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    monkeypatch.chdir(tmp_path)
    model = importlib.import_module("model")
    monkeypatch.setattr(model, "_SAMPLE_SECONDS", 1e-3)
    arguments = [folder, "--blocks-of", folder, "--parts", part, "--json", "out"]
    monkeypatch.setattr("sys.argv", ["model.py", *arguments, "--seconds", "0.01"])
    model.main()
    rows = json.loads(Path("out").read_text())["results"]
    errors = {row["contender"]: row["error"] for row in rows}
    assert errors["bitsandbytes fp32"] < 1e-2 and 0 < errors["nf4fuse fp32"] < 1e-3
    assert part == "model" or errors["dense fp32"] < 1e-5


@pytest.fixture
def on_random_model(monkeypatch, tmp_path, bnb):
    """Runs a benchmark on a miniature config, and gives its rows."""
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 200}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    config.save_pretrained(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    monkeypatch.chdir(tmp_path)
    arguments = [str(tmp_path), "--blocks", "2", "--seconds", "0.01", "--device", "cpu"]

    def run(name, more):
        monkeypatch.setattr("sys.argv", [name, *arguments, "--json", "out.json", *more.split()])
        importlib.import_module(name).main()
        return json.loads(Path("out.json").read_text())["results"]

    return run


GENERATE = "--dtypes bfloat16 --rows 2 --prompt 5 --new-tokens 6 --loop-tokens 3 --prefill 9"


def test_every_contender_generates_likely_tokens(on_random_model):
    rows = on_random_model("generate", GENERATE)
    assert [row.get("new_tokens") for row in rows] == [6, 6, 3, 3, 3] + [None] * 4
    assert len({row["contender"] for row in rows}) == 9
    assert all(row["error"] < 0.05 for row in rows)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_text", "gpt_oss"])
def test_caches_that_cannot_go_back_are_copied(on_random_model, tmp_path, name):
    import tiny

    tiny.skip_if_old(name)
    tiny.config(name, hidden_size=128).save_pretrained(tmp_path)
    rows = on_random_model("generate", f"{GENERATE} --parts generate --blocks 3 --vocabulary 64")
    assert len(rows) == 5
    assert all(row["error"] < 0.05 for row in rows)


def test_wrong_tokens_are_not_timed(on_random_model, monkeypatch):
    generate = nf4fuse.generate

    def from_other_prompts(model, tokenizer, prompts, **options):
        return generate(model, tokenizer, prompts[::-1], **options)

    monkeypatch.setattr(nf4fuse, "generate", from_other_prompts)
    with pytest.raises(ArithmeticError, match=r"nf4fuse\.generate is wrong"):
        on_random_model("generate", GENERATE)


@pytest.fixture
def on_bytes(byte_model, monkeypatch, tmp_path):
    """Runs a benchmark on a miniature model with a tokenizer, and gives its rows."""
    import tiny

    folder = shutil.copytree(byte_model, tmp_path / "model")
    options = {"vocab_size": tiny.BYTE_VOCABULARY, "initializer_range": 0.05}
    tiny.save_llama(folder, max_position_embeddings=2048, **options)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    monkeypatch.chdir(tmp_path)

    def run(name, more):
        arguments = [str(folder), "--seconds", "0.01", "--json", "out.json", *more.split()]
        monkeypatch.setattr("sys.argv", [name, *arguments])
        importlib.import_module(name).main()
        return json.loads(Path("out.json").read_text())["results"]

    return run


def test_a_whole_model_generates_likely_tokens(on_bytes):
    flags = "--parts decode prefill cached --rows 2 --new-tokens 5 --prefill 9 --cached 130"
    rows = [row for row in on_bytes("whole_model", flags) if row["contender"] == "nf4fuse"]
    assert [row["tokens"] for row in rows] == [2, 9, 1]
    assert all(row["error"] < 0.05 for row in rows)


def test_a_split_model_is_timed_beside_the_whole(on_random_model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # as the benchmark does, but undone
    *races, nf4, floats = on_random_model("split", "--steps 2 --prefill 3")
    assert [row["title"] for row in races] == ["decode"] * 4 + ["prefill"] * 2 + ["all-reduce"] * 3
    assert 2 * nf4["share"]["page"] == 2 * floats["share"]["page"] == nf4["whole"]["page"]


def test_experts_are_timed_only_if_they_are_right(on_random_model, tmp_path, monkeypatch):
    import tiny

    config = tiny.config("qwen3_moe", mlp_only_layers=[], head_dim=16, hidden_size=256)
    config.save_pretrained(tmp_path)
    flags = "--parts decode prefill --steps 2 --prefill 9"
    rows = on_random_model("experts", flags)
    assert [row["tokens"] for row in rows if row["contender"] == "nf4fuse"] == [1, 9]
    monkeypatch.setattr(
        "nf4fuse.hf.description.experts.Mixture", lambda *a, **k: Mixture(*a, **k)._replace(top_k=1)
    )
    with pytest.raises(ArithmeticError, match="nf4fuse is wrong"):
        on_random_model("experts", flags)


@pytest.mark.parametrize(
    ("name", "blocks", "format"),
    [
        ("Qwen3.5-0.8B", [0, 1, 2, 3], "IQ4_NL"),
        ("Gemma-4-E2B", [3, 4, 15, 19], "Q4_0"),
        ("gpt-oss-20b", [0, 1], "MXFP4"),
    ],
)
def test_llama_cpp_runs_a_model_of_the_same_size(monkeypatch, tmp_path, name, blocks, format):
    llama_cpp = pytest.importorskip("llama_cpp", reason="see bench/llama_cpp_peer.py")
    import transformers

    from nf4fuse.hf.weights.synthetic import with_blocks

    bench = Path(__file__).parents[1] / "bench"
    monkeypatch.syspath_prepend(bench)
    config = with_blocks(transformers.AutoConfig.from_pretrained(bench / "configs" / name), blocks)
    config.vocab_size = config.vocab_size_per_layer_input = 32
    config.num_local_experts = 4
    peer = importlib.import_module("llama_cpp_peer").LlamaCpp(config, format, 16, 1, tmp_path)
    with contextlib.closing(peer), contextlib.closing(peer.context(16, rows=2)) as context:
        for _ in range(2):
            context.generate(3, 2)
        size = llama_cpp.llama_model_n_params(peer.handle)
    with torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(config)
    assert 0 <= size - stock.num_parameters() < 300  # it also counts rotary's frequencies


def test_the_shortcuts_are_timed_only_if_they_change_nothing(on_bytes, monkeypatch):
    assert len({row["contender"] for row in on_bytes("shortcuts", "--new-tokens 3")}) == 6
    monkeypatch.setattr("nf4fuse.engine.paged.pool.Pool.unshare", _losing_the_last_page)
    with pytest.raises(ArithmeticError, match="different results"):
        on_bytes("shortcuts", "--parts scoring")


@pytest.mark.slow
def test_a_draft_model_sampling_and_busy_cores_are_timed(on_bytes):
    pytest.importorskip("llguidance")
    assert len(on_bytes("shortcuts", "--draft-model model --new-tokens 3")) == 18
    assert len(on_bytes("sampling", "--rows 2")) == 8
    assert {row["contender"] for row in on_bytes("whole_model", "--parts busy")} >= {"1 thread(s)"}


def test_the_quantizer_is_timed_only_if_it_gives_bitsandbytes_bytes(on_bytes, monkeypatch):
    assert len(on_bytes("quantize", "")) == 4
    monkeypatch.setattr("nf4fuse._C.quantize", lambda *given: given[3].fill_(1))
    with pytest.raises(ArithmeticError, match="other bytes"):
        on_bytes("quantize", "")


def test_prefixes_are_shared_on_random_weights(on_bytes, tmp_path):
    import tiny

    tiny.skip_if_old("qwen3_5_text")
    tiny.config("qwen3_5_text").save_pretrained(tmp_path / "shape")
    assert len(on_bytes("shortcuts", "--shape shape --parts scoring chat")) == 4


def test_parsing_is_timed_within_steps_and_long_answers(on_bytes):
    step, *answers = on_bytes("parsing", "--rows 2 --steps 2 --lengths 9")
    assert 0 < step["plain"] < step["step"]
    assert [row["within"] for row in answers] == ["content", "reasoning", "a call"]


def _losing_the_last_page(pool, tables, *_, **__):
    pool._copy.__self__.memory._memory[tables[0, -1]] = 0


TRAINING = "--tokens 12 --shrink 16 --rounds 1 --no-memory"


@pytest.mark.parametrize(
    "flags",
    [
        "--dtypes float32 --works sft packed dpo grpo long plain",
        "--autocast --works trainer --checkpointing off reentrant",
    ],
)
def test_a_qlora_step_has_the_gradients_of_stock(on_random_model, flags):
    pytest.importorskip("trl", reason="needs trl: install nf4fuse[dev]")
    rows = on_random_model("training", f"{TRAINING} {flags}")
    assert {row["contender"] for row in rows[1::2]} == {"bitsandbytes"}
    assert all(0 < row["error"] < 0.02 for row in rows[::2])


def test_wrong_gradients_are_not_timed(on_random_model, monkeypatch):
    pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
    monkeypatch.setattr(
        "nf4fuse.backends.cpu.rotary_backward", lambda grad, _, out: out.copy_(grad)
    )
    with pytest.raises(ArithmeticError, match="nf4fuse is wrong"):
        on_random_model("training", f"{TRAINING} --dtypes float32 --works trainer")


@pytest.fixture
def packer(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    monkeypatch.chdir(tmp_path)
    arguments = ["--prompts", "70", "--sizes", "5", "--seconds", "0.01", "--json", "out.json"]

    def run(*more):
        monkeypatch.setattr("sys.argv", ["packer.py", *arguments, "--device", "cpu", *more])
        importlib.import_module("packer").main()
        return json.loads(Path("out.json").read_text())["results"]

    return run


def test_every_padder_and_loop_gives_the_same_prompts(packer, byte_model, monkeypatch):
    monkeypatch.setattr("packer_model.PROMPTS", 6)
    rows = packer("--parts", "lists", "model", "--model", str(byte_model))
    assert len({row["contender"] for row in rows}) == 9
    assert len({row["padding"] for row in rows[2:6]}) == 1


def test_the_job_that_is_measured_runs(packer, bnb):
    (row,) = importlib.import_module("packer_job").measure([3])
    assert row["prompts"] == 3


def test_a_wrong_packing_is_not_timed(packer, monkeypatch):
    pack = nf4fuse.pack
    monkeypatch.setattr(nf4fuse, "pack", lambda prompts, **options: pack(prompts[1:], **options))
    with pytest.raises(ArithmeticError, match="nf4fuse has lost"):
        packer("--parts", "lists")


def test_the_server_gives_the_tokens_of_generate(byte_model, monkeypatch, tmp_path):
    pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[serve]")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    monkeypatch.chdir(tmp_path)
    server = importlib.import_module("server")
    monkeypatch.setattr(server, "random_prompts", lambda count, median: [[5, 9]] * count)
    arguments = ["--model", str(byte_model), "--clients", "3", "--seconds", "0.01"]
    monkeypatch.setattr("sys.argv", ["server.py", *arguments, "--json", "out.json"])
    server.main()
    assert len(json.loads(Path("out.json").read_text())["results"]) == 4
    with pytest.raises(ArithmeticError, match="differs"):
        server.Contender(lambda prompts: [[1]], 2, [([[5]], [[2]])])()


def test_the_evaluation_benchmark_refuses_other_scores(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    evaluation = importlib.import_module("evaluation")
    found = {name: lambda pairs: [len(a + b) for a, b in pairs] for name in "ab"}
    assert len(evaluation.race("own shots, phrases", found, 2, 2)) == 2
    with pytest.raises(ArithmeticError, match="c differs"):
        evaluation.race("own shots, letters", found | {"c": lambda pairs: [0] * len(pairs)}, 2, 2)


def test_the_engines_benchmark_counts_the_calls_of_a_block(monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    work = importlib.import_module("engine_work").python("")["llama"]
    assert work()[0] == 0
    monkeypatch.setattr("nf4fuse.engine.choice.open_engine", lambda *_, **__: "the test says so")
    assert work()[0] > 100
