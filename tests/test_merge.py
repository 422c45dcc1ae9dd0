"""`nf4fuse merge`, and how `load` and `nf4fuse quantize` keep a fine-tune that is in floats."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

import tiny
from nf4fuse import NF4Weight, load
from nf4fuse.cli import main
from nf4fuse.hf.experts import as_weight
from nf4fuse.nf4 import CODES
from ranks import Ranks
from tiny import BYTE_VOCABULARY, CLOSE, distance, edit_json, edit_tensors, logits, transformers

peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WEAK = 0.2  # an alpha that moves a weight by under 1%, as real fine-tunes do
UP = "model.layers.0.mlp.up_proj.weight"


def run(*arguments):
    assert main([*map(str, arguments), "--device", "cpu"]) == 0
    return arguments[2]


def error_of(capsys, *arguments):
    capsys.readouterr()
    assert main(["merge", *map(str, arguments), "--device", "cpu"]) == 1
    assert not arguments[1].exists()
    assert not list(arguments[1].parent.glob(".nf4fuse-*"))
    return capsys.readouterr().err.splitlines()[-1]


def save_base(folder, name="llama", dtype=torch.float32, **changes):
    tiny.byte_tokenizer().save_pretrained(folder)
    return tiny.save_model(folder, name, dtype, vocab_size=BYTE_VOCABULARY, **changes)


def train(model, folder, targets="all-linear", **options):
    """Saves an adapter in which every trained tensor has moved, and gives the model with it."""
    tuned = tiny.add_lora(model, targets, **options)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * parameter.data.abs().mean() / 10
    tuned.save_pretrained(folder)
    return tuned


def plain(folder):
    """As transformers alone loads it. In eval mode bitsandbytes may compute in bfloat16."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def decode(parameter):
    return as_weight(parameter).dequantize()


def nf4_values(model):
    """All NF4 weights, decoded into one vector."""
    weights = [each for each in model.parameters() if hasattr(each, "quant_state")]
    return torch.cat([decode(weight).flatten() for weight in weights])


def float_values(floats, like):
    """The weights of `floats` that are NF4 in `like`, as one vector."""
    values = []
    for name, parameter in like.named_parameters():
        if hasattr(parameter, "quant_state"):
            weight = floats.get_parameter(name).data
            is_transposed = floats.config.model_type == "gpt2"
            is_transposed |= floats.config.model_type == "gpt_oss" and weight.ndim == 3
            values.append((weight.mT if is_transposed else weight).flatten())
    return torch.cat(values)


def kept_share(found, base, merged):
    """How much of the change from `base` to `merged` is in `found`: 1 is all, and 0 none."""
    change = (merged - base).double()
    return ((found - base).double() @ change / (change @ change)).item()


def weights_file(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def weak(tmp_path_factory):
    """A folder with a bfloat16 "base", a weak "lora", and their merge as "floats"."""
    root = tmp_path_factory.mktemp("weak")
    sizes = {"hidden_size": 256, "intermediate_size": 1088, "num_hidden_layers": 1}
    base = save_base(root / "base", dtype=torch.bfloat16, **sizes)
    train(tiny.stock(base), root / "lora", lora_alpha=WEAK)
    run("merge", root / "lora", root / "floats")
    return root


TIED = {"tie_word_embeddings": True}
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"down_proj": 3}, "use_rslora": True}
ENDS = ["embed_tokens", "lm_head", "q_proj"]
ADAPTERS = {  # the family, changes to its config, the targets, and PEFT's options
    "patterns and rsLoRA": ("llama", TIED, "all-linear", PATTERNS),
    "DoRA": ("qwen2", {}, ["q_proj", "down_proj", "embed_tokens"], {"use_dora": True}),
    "whole modules": ("llama", TIED, ["v_proj"], {"modules_to_save": ["lm_head", "norm"]}),
    "tied embedding": ("llama", TIED, ["embed_tokens"], {}),
    "tied head": ("llama", TIED, ["lm_head"], {}),
    "both, still tied": ("llama", TIED, ENDS, {"ensure_weight_tying": True}),
    "tokens": ("llama", TIED, ["v_proj"], {"trainable_token_indices": [5, 17]}),
    "biases": ("qwen2", {}, ["q_proj", "v_proj"], {"bias": "all", "lora_bias": True}),
    "transposed layers": ("gpt2", TIED, ["c_attn", "c_fc"], {}),
    "Falcon": ("falcon", {}, ["query_key_value"], {}),
}


@pytest.mark.filterwarnings("ignore:part of the model" if tiny.OLD_CODE else "error:part")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_both_merges_give_the_trained_model(tmp_path, kind):
    family, changes, targets, options = ADAPTERS[kind]
    base = tiny.stock(save_base(tmp_path / "base", family, **changes))
    untrained = logits(base)
    trained = logits(train(base, tmp_path / "lora", targets, **options))
    assert distance(untrained, trained) > 0.1

    floats = plain(run("merge", tmp_path / "lora", tmp_path / "floats"))
    assert distance(logits(floats), trained) < 1e-4
    is_tied = floats.get_output_embeddings().weight is floats.get_input_embeddings().weight
    should_untie = kind in ("whole modules", "tied embedding", "tied head")
    assert is_tied == floats.config.tie_word_embeddings == (changes == TIED and not should_untie)

    out = run("merge", tmp_path / "lora", tmp_path / "nf4", "--nf4")
    nf4 = load(out, device_map="cpu") if family == "falcon" else plain(out)
    assert distance(nf4_values(nf4), float_values(floats, nf4)) < 0.15
    for name, parameter in nf4.named_parameters():
        if not hasattr(parameter, "quant_state"):
            assert torch.equal(parameter, floats.get_parameter(name)), name


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_base_has_the_nested_scales_of_its_training(byte_model, tmp_path, is_stored):
    base = tiny.stock(byte_model, tiny.nf4(bnb_4bit_use_double_quant=True))
    trained = logits(train(base, tmp_path / "lora"))
    if is_stored:
        stored = run("quantize", byte_model, tmp_path / "nested", "--nested")
        merged = run("merge", stored, tmp_path / "floats", "--adapter", tmp_path / "lora")
    else:
        merged = run("merge", tmp_path / "lora", tmp_path / "floats", "--nested")
    assert distance(logits(plain(merged)), trained) < 1e-4


def test_nf4_experts_are_decoded_or_kept(tmp_path, capsys):
    base = save_base(tmp_path / "base", "mixtral")
    trained = logits(train(tiny.stock(base), tmp_path / "lora", ["q_proj"]))
    floats = run("merge", tmp_path / "lora", tmp_path / "floats", "--quantize-experts")
    assert distance(logits(plain(floats)), trained) < 1e-4
    nf4 = run("merge", tmp_path / "lora", tmp_path / "nf4", "--quantize-experts", "--nf4")
    assert capsys.readouterr().out.endswith("in NF4; it needs nf4fuse to load\n")
    name = "model.layers.1.mlp.experts.down_proj"
    experts = decode(load(nf4, device_map="cpu").get_parameter(name))
    assert torch.equal(experts, plain(floats).get_parameter(name).flatten(0, 1))


def test_a_lora_on_float_experts(tmp_path):
    base = save_base(tmp_path / "base", "olmoe")
    with tiny.fallbacks():
        model = load(base, device_map="cpu")
        parameters = ["experts.gate_up_proj", "experts.down_proj"]
        trained = logits(train(model, tmp_path / "lora", ["q_proj"], target_parameters=parameters))
    floats = run("merge", tmp_path / "lora", tmp_path / "floats")
    assert distance(logits(plain(floats)), trained) < CLOSE


@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("olmoe", marks=pytest.mark.slow)])
def test_a_lora_on_nf4_experts(tmp_path, name):
    base = save_base(tmp_path / "base", name)
    model = load(base, device_map="cpu", quantize_experts=True)
    stack = "model.layers.1.mlp.experts.gate_up_proj"
    before = decode(model.get_parameter(stack))
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    tuned = train(model, tmp_path / "lora", [], target_parameters=parameters, lora_alpha=2)
    trained = logits(tuned)
    floats = run("merge", tmp_path / "lora", tmp_path / "floats", "--quantize-experts")
    assert distance(logits(plain(floats)), trained) < CLOSE
    nf4 = run("merge", tmp_path / "lora", tmp_path / "nf4", "--quantize-experts", "--nf4")
    merged = plain(floats).get_parameter(stack)
    wanted = (merged.mT if name == "gpt_oss" else merged).flatten(0, 1) - before
    moved = decode(load(nf4, device_map="cpu").get_parameter(stack)) - before
    assert 0.85 < (moved * wanted).sum() / wanted.square().sum() < 1.15


def test_shards_a_dtype_and_the_files_beside_them(byte_model, tmp_path, monkeypatch, capsys):
    base = shutil.copytree(byte_model, tmp_path / "base")
    edit_json(base / "generation_config.json", eos_token_id=7)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "lora")
    model = tiny.stock(base)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trained = logits(train(model, tmp_path / "lora", ["q_proj", "lm_head"]))

    monkeypatch.setattr("nf4fuse.hf.weights.shards._SHARD_BYTES", 100_000)
    out = run("merge", tmp_path / "lora", tmp_path / "out", "--dtype", "float16")
    assert "may round away the LoRA of lm_head" in capsys.readouterr().err
    assert len(list(out.glob("model-*.safetensors"))) > 2
    merged = plain(out)
    assert merged.dtype is torch.float16
    assert distance(logits(merged), trained) < 0.02
    assert merged.generation_config.eos_token_id == 7
    assert "<new>" in transformers.AutoTokenizer.from_pretrained(out).get_vocab()


@pytest.mark.parametrize("nested", [False, True])
def test_nf4_keeps_a_weak_fine_tune(weak, tmp_path, nested):
    flags = ["--nested"] * nested
    settings = tiny.nf4(bnb_4bit_use_double_quant=nested)
    stock = tiny.stock(weak / "base", settings)
    base = nf4_values(stock)
    floats = run("merge", weak / "lora", tmp_path / "floats", *flags)
    merged = float_values(plain(floats), stock)
    assert 0.002 < distance(base, merged) < 0.01
    assert kept_share(nf4_values(tiny.stock(floats, settings)), base, merged) < 0.1

    direct = plain(run("merge", weak / "lora", tmp_path / "nf4", "--nf4", *flags))
    assert direct.dtype is torch.bfloat16
    assert direct.get_parameter(UP).quant_state.nested == nested
    quantized = plain(run("quantize", floats, tmp_path / "quantized", *flags))
    loaded = load(floats, device_map="cpu", quantization_config=settings)
    assert kept_share(nf4_values(direct), base, merged) == pytest.approx(1, abs=0.05)
    assert torch.equal(nf4_values(quantized), nf4_values(direct))
    assert torch.equal(nf4_values(loaded), nf4_values(direct))


def test_a_value_goes_to_a_neighbouring_level(weak):
    floats = plain(weak / "floats").get_parameter(UP).data.view(-1, 64)
    found = decode(load(weak / "floats", device_map="cpu").get_parameter(UP)).view(-1, 64)
    levels = floats.abs().amax(1)[:, None, None] * torch.tensor(CODES)
    below = levels.where(levels <= floats[..., None], -torch.inf).amax(-1)
    above = levels.where(levels >= floats[..., None], torch.inf).amin(-1)
    assert ((found == below) | (found == above)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_load_keeps_a_fine_tune_that_was_saved_in_bfloat16(weak, tmp_path, dtype):
    stock = tiny.stock(weak / "base")
    merged = float_values(plain(weak / "floats"), stock)
    rounded = run("merge", weak / "lora", tmp_path / "rounded", "--dtype", "bfloat16")
    found = nf4_values(load(rounded, device_map="cpu", dtype=dtype))
    assert kept_share(found, nf4_values(stock), merged) == pytest.approx(1, abs=0.05)

    stored = float_values(plain(rounded), stock)
    nearest = NF4Weight.quantize(stored[None]).dequantize()[0]
    is_level = nearest.bfloat16() == stored
    assert 0.1 < is_level.float().mean() < 0.9
    assert torch.equal(found[is_level], nearest[is_level])


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "olmoe"])
def test_load_keeps_a_fine_tune_in_transposed_layers_and_experts(tmp_path, family):
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 192}
    if family == "gpt_oss":
        sizes |= {"head_dim": 32, "layer_types": ["full_attention"]}
    folder = save_base(tmp_path / "base", family, **sizes)
    with tiny.fallbacks():
        base = load(folder, device_map="cpu", quantize_experts=True)
    floats = plain(folder)
    for name, parameter in base.named_parameters():
        if hasattr(parameter, "quant_state"):
            weight = floats.get_parameter(name).data
            is_transposed = family == "gpt2" or (family == "gpt_oss" and weight.ndim == 3)
            weight = weight.mT if is_transposed else weight
            weight.copy_(decode(parameter).view(weight.shape) + torch.randn(weight.shape) * 0.002)
    floats.save_pretrained(tmp_path / "floats")
    with tiny.fallbacks():
        found = load(tmp_path / "floats", device_map="cpu", quantize_experts=True)
    kept = kept_share(nf4_values(found), nf4_values(base), float_values(floats, base))
    assert kept == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_level_that_was_rounded_to_16_bits_stays(weak, tmp_path, dtype):
    """Half of the rows hold a fine-tune, and the scales themselves need more than 16 bits."""
    torch.manual_seed(0)
    base = NF4Weight.quantize(torch.randn(1088, 256))
    values = base.dequantize()
    values[544:] += torch.randn(544, 256) * 0.01
    folder = shutil.copytree(weak / "floats", tmp_path / "floats")
    edit_tensors(folder, lambda tensors: tensors | {UP: values.to(dtype).float()})
    found = load(folder, device_map="cpu").get_parameter(UP).data.view(2, -1)
    first, second = base.packed.view(2, -1)
    assert torch.equal(found[0], first)
    assert (found[1] != second).float().mean() > 0.02


def on_grid(weight, steps):
    """As a model that was decoded from another 4-bit format holds it."""
    grid = torch.tensor(sorted({sign * step / max(steps) for step in steps for sign in (-1, 1)}))
    blocks = weight.view(-1, 32)
    absmax = blocks.abs().amax(1, keepdim=True)
    nearest = ((blocks / absmax)[..., None] - grid).abs().argmin(-1)
    return (grid[nearest] * absmax).view(weight.shape)


ORDINARY = {
    "self_attn.q_proj": lambda w: w * (torch.rand_like(w) < 0.2),  # pruned
    "self_attn.k_proj": lambda w: w * (1 + 300 * (torch.arange(256) % 64 == 0)),  # outliers
    "self_attn.v_proj": lambda w: NF4Weight.quantize(w).dequantize(torch.bfloat16).float(),
    "mlp.gate_proj": lambda w: on_grid(w, range(8)),  # INT4
    "mlp.up_proj": lambda w: on_grid(w, [0, 0.5, 1, 1.5, 2, 3, 4, 6]),  # FP4
}


@pytest.mark.parametrize("nested", [False, True])
def test_other_weights_get_the_bytes_of_bitsandbytes(weak, tmp_path, nested):
    def change(tensors):
        for layer, make in ORDINARY.items():
            name = f"model.layers.0.{layer}.weight"
            tensors[name] = make(tensors[name].float()).bfloat16()
        return tensors

    torch.manual_seed(0)
    folder = shutil.copytree(weak / "base", tmp_path / "base")
    edit_tensors(folder, change)
    settings = tiny.nf4(bnb_4bit_use_double_quant=nested)
    ours = load(folder, device_map="cpu", quantization_config=settings).state_dict()
    for name, tensor in tiny.stock(folder, settings, torch.bfloat16).state_dict().items():
        assert torch.equal(ours[name], tensor), name


def shares_of(folder):
    model = load(folder, device_map="cpu", tensor_parallel=2)
    mlp = model.model.layers[0].mlp
    return decode(mlp.up_proj.weight).numpy(), decode(mlp.down_proj.weight).numpy()


@pytest.mark.slow
def test_a_ranks_share_has_the_values_of_the_whole(weak):
    ranks = Ranks(2)
    try:
        ups, downs = zip(*ranks.call(shares_of, weak / "floats"), strict=True)
    finally:
        ranks.close()
    mlp = load(weak / "floats", device_map="cpu").model.layers[0].mlp
    assert torch.equal(torch.cat(list(map(torch.tensor, ups))), decode(mlp.up_proj.weight))
    assert torch.equal(torch.cat(list(map(torch.tensor, downs)), 1), decode(mlp.down_proj.weight))


def test_the_bytes_depend_on_no_seed_and_leave_the_generator_alone(weak, tmp_path):
    files = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        files.append(weights_file(run("merge", weak / "lora", tmp_path / f"m{seed}", "--nf4")))
        load(weak / "floats", device_map="cpu")
        assert torch.equal(torch.get_rng_state(), state)
    assert files[0] == files[1]


@pytest.mark.slow
def test_the_bytes_depend_on_no_process_or_count_of_threads(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1}
    base = tiny.stock(save_base(tmp_path / "base", **sizes))  # torch splits only long sums
    train(base, tmp_path / "lora", use_dora=True)
    for threads in ("1", "3"):
        command = [sys.executable, "-m", "nf4fuse", "merge", tmp_path / "lora", tmp_path / threads]
        command += ["--nf4", "--nested", "--device", "cpu"]
        env = os.environ | {"OMP_NUM_THREADS": threads, "MKL_DYNAMIC": "false"}
        subprocess.run(command, env=env, check=True)
    assert weights_file(tmp_path / "1") == weights_file(tmp_path / "3")


def with_settings(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def with_tensors(change):
    return lambda folder: edit_tensors(folder, change)


REFUSALS = {
    "peft_type is IA3": lambda folder: peft.IA3Config(
        base_model_name_or_path=peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    ).save_pretrained(folder),
    "it has alora_invocation_tokens": with_settings(alora_invocation_tokens=[3]),
    "init_lora_weights is 'pissa'": with_settings(init_lora_weights="pissa"),
    "it repeats layers": with_settings(layer_replication=[[0, 1], [0, 1]]),
    "does not fit the model: size mismatch": with_settings(r=8),
    "does not fit the model: it lacks": with_tensors(lambda found: dict(list(found.items())[1:])),
    "is not finite": with_tensors(lambda found: {k: v * torch.nan for k, v in found.items()}),
    "overflows float16": with_settings(lora_alpha=1e9),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause_and_leaves_nothing(weak, tmp_path, capsys, message):
    adapter = shutil.copytree(weak / "lora", tmp_path / "lora")
    REFUSALS[message](adapter)
    assert message in error_of(capsys, adapter, tmp_path / "out", "--dtype", "float16")


def test_what_is_no_adapter_on_an_nf4_base_is_refused(byte_model, tmp_path, capsys):
    out = tmp_path / "out"
    assert "is no adapter" in error_of(capsys, byte_model, out)
    train(tiny.stock(byte_model), tmp_path / "biased", ["q_proj"], lora_bias=True)
    assert "q_proj has no bias" in error_of(capsys, tmp_path / "biased", out)
    shutil.copytree(byte_model, tmp_path / "biased", dirs_exist_ok=True)
    assert "both a model and an adapter" in error_of(capsys, tmp_path / "biased", out)

    fp4 = tiny.stock(byte_model, tiny.nf4(bnb_4bit_quant_type="fp4"))
    fp4.save_pretrained(tmp_path / "fp4")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "fp4")
    train(fp4, tmp_path / "lora")
    assert "NF4" in error_of(capsys, tmp_path / "fp4", out, "--adapter", tmp_path / "lora")
