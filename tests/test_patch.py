"""A patched model against the same quantized model, unpatched."""

import copy
import functools
import pickle

import pytest
import torch

from nf4fuse import FallbackWarning, patch, unpatch
from tiny import (
    ATTENTIONS,
    CLOSE,
    TOKENS,
    counting,
    distance,
    logits,
    nf4,
    save_llama,
    save_model,
    stock,
    transformers,
)

FUSED = ["block", "qkv", "attention"] * 2 + ["head"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(folder):
    return stock(folder)


def launches(model):
    with counting() as calls:
        logits(model)
    return calls


def test_every_nf4_layer_runs_on_our_kernels(model, folder):
    other, expected = stock(folder), logits(model)
    report = patch(model, strict=True)
    assert (report.fused, len(report.linears), report.skipped) == (ATTENTIONS, 14, {})
    assert launches(model) == FUSED
    assert distance(logits(model), expected) < CLOSE
    assert patch(model) == report
    assert launches(other) == []


def test_unpatch_leaves_a_module_that_was_wrapped_since(model):
    patch(model)
    expected, attention = logits(model), model.model.layers[0].self_attn
    attention.forward = functools.partial(attention.forward)
    with pytest.warns(UserWarning, match=f"{ATTENTIONS[0]} stays patched"):
        unpatch(model)
    assert distance(logits(model), expected) < CLOSE


def test_unpatch_restores_everything(model):
    layer = model.model.layers[0].mlp.up_proj
    expected, classes = logits(model), [type(module) for module in model.modules()]
    layer.support_avx512bf16_for_cpu = True
    attributes = set(vars(layer))
    for _ in range(2):
        patch(model)
    assert layer.support_avx512bf16_for_cpu is False
    for _ in range(2):
        unpatch(model)
    assert [type(module) for module in model.modules()] == classes
    assert (set(vars(layer)), layer.support_avx512bf16_for_cpu) == (attributes, True)
    layer.support_avx512bf16_for_cpu = False
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    ("config", "quantization", "options"),
    [
        ({"attention_bias": True, "mlp_bias": True}, {}, {}),
        ({"head_dim": 80, "num_key_value_heads": 1}, {}, {"attn_implementation": "eager"}),
        ({}, {"bnb_4bit_use_double_quant": True}, {}),
        ({}, {"bnb_4bit_quant_storage": torch.float32}, {}),
    ],
    ids=["biases", "wide-heads", "nested", "float-storage"],
)
def test_variants(tmp_path, config, quantization, options):
    model = stock(save_llama(tmp_path, **config), nf4(**quantization), **options)
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [1] * 8])
    padded = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    expected = logits(model, **padded)
    patch(model, strict=True)
    assert distance(logits(model, **padded)[mask == 1], expected[mask == 1]) < CLOSE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("where", ["both", "model", "compute"])
def test_16_bits_err_at_most_twice_as_much_as_stock(tmp_path, dtype, where):
    folder = save_llama(tmp_path, dtype, attention_bias=True)
    compute = torch.float32 if where == "model" else dtype
    model_dtype = torch.float32 if where == "compute" else dtype
    model = stock(folder, nf4(bnb_4bit_compute_dtype=compute), model_dtype)
    exact, theirs = logits(stock(folder)), logits(model)
    patch(model, strict=True)
    assert logits(model).dtype is model_dtype
    assert distance(logits(model), exact) < 2 * distance(theirs, exact)


ORIGINAL = {"original_max_position_embeddings": 8}
ROPE_SCALINGS = {
    "linear": {},
    "dynamic": {},
    "yarn": ORIGINAL,
    "longrope": ORIGINAL | {"short_factor": [1.5] * 8, "long_factor": [3.0] * 8},
    "llama3": ORIGINAL | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


@pytest.mark.parametrize("kind", ROPE_SCALINGS)
def test_rope_scaling_in_prefill_and_decode(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0} | ROPE_SCALINGS[kind]
    limit = 8 if kind == "dynamic" else 32
    save_llama(tmp_path, rope_parameters=rope, max_position_embeddings=limit)

    def run(model):
        tokens, cache = TOKENS.view(1, 16), transformers.DynamicCache()
        steps = [
            logits(model, part, past_key_values=cache) for part in tokens.split([5] + [1] * 11, 1)
        ]
        assert cache.get_seq_length() == 16
        return torch.cat([*steps, logits(model, tokens)], 1)

    model = stock(tmp_path)
    patch(model, strict=True)
    assert distance(run(model), run(stock(tmp_path))) < CLOSE


@pytest.mark.parametrize(
    ("interfere", "reason"),
    [
        (lambda layer: layer.register_forward_hook(lambda _, x, y: 2 * y), "has a hook"),
        (lambda layer: layer.register_forward_pre_hook(lambda _, x: 2 * x[0]), "has a hook"),
        (
            lambda layer: setattr(layer, "forward", lambda x: x[..., :32]),
            "has a forward of its own",
        ),
    ],
)
def test_a_watched_projection_is_still_called(model, folder, interfere, reason):
    other = stock(folder)
    patch(model)
    for each in (model, other):
        interfere(each.model.layers[1].self_attn.k_proj)
    with pytest.warns(FallbackWarning, match=reason):
        assert distance(logits(model), logits(other)) < CLOSE
    report = patch(other)
    assert (report.fused, report.skipped[ATTENTIONS[1]]) == (ATTENTIONS[:1], f"k_proj {reason}")


def test_a_global_hook_sees_every_projection(model):
    patch(model)
    seen = []
    hook = torch.nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m))
    with hook, pytest.warns(FallbackWarning, match="global hook"):
        logits(model)
    assert model.model.layers[0].self_attn.q_proj in seen


@pytest.mark.parametrize("removed", [False, True])
def test_the_hooks_of_accelerate_do_not_hide_the_patch(model, removed):
    from accelerate import hooks

    expected = logits(model)
    for module in model.model.layers.modules():
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    if removed:
        hooks.remove_hook_from_module(model, recurse=True)
    patch(model, strict=True)
    assert launches(model) == FUSED
    unpatch(model)
    assert torch.equal(logits(model), expected)


def test_a_dense_projection_is_named_and_strict_changes_nothing(folder):
    model = stock(folder, nf4(llm_int8_skip_modules=["lm_head", "k_proj"]))
    expected = logits(model)
    with pytest.raises(ValueError, match=r"k_proj is dense.*strict=False"):
        patch(model, strict=True)
    assert launches(model) == []
    assert set(patch(model).skipped) == {*ATTENTIONS, *(f"{name}.k_proj" for name in ATTENTIONS)}
    assert distance(logits(model), expected) < CLOSE


def test_fp4_is_left_to_stock_and_named(folder):
    model = stock(folder, transformers.BitsAndBytesConfig(load_in_4bit=True))
    expected = logits(model)
    with pytest.warns(FallbackWarning, match="FP4.*bnb_4bit_quant_type"):
        report = patch(model)
    assert report.fused == report.linears == []
    assert torch.equal(logits(model), expected)


def test_another_family_gets_our_linears_and_keeps_its_attention(tmp_path):
    model = stock(save_model(tmp_path, "olmo", intermediate_size=64, num_hidden_layers=1))
    expected = logits(model)
    assert patch(model).skipped == {ATTENTIONS[0]: "OlmoAttention is not supported"}
    assert launches(model) == ["linear"] * 7 + ["head"]
    assert distance(logits(model), expected) < CLOSE


def test_a_dense_model_is_told_what_to_do(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with pytest.warns(FallbackWarning, match="no NF4 layer.*nf4fuse.load"):
        patch(model)
    with pytest.raises(ValueError, match=r"no NF4 layer.*nf4fuse\.load"):
        patch(model, strict=True)


@pytest.mark.parametrize("patched_first", [False, True])
def test_a_repacked_weight_is_never_misread(model, bnb, patched_first):
    expected, weight = logits(model), model.model.layers[0].self_attn.q_proj.weight
    if patched_first:
        patch(model)
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    with pytest.warns(UserWarning, match="repacked"):
        patch(model)
        assert distance(logits(model), expected) < 1e-2  # its scales stay rounded


def test_a_replaced_weight_is_used_at_once(model, folder, bnb):
    other, values = stock(folder), torch.randn(32, 64) / 5
    patch(model)
    before = logits(model)
    for each in (model, other):
        weight = bnb.nn.Params4bit(values, False, quant_type="nf4").to("cpu")
        each.model.layers[0].self_attn.v_proj.weight = weight
    assert distance(logits(model), logits(other)) < CLOSE < distance(logits(model), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_stays_patched(model, clone):
    patch(model)
    copied = clone(model)
    assert launches(copied) == launches(model)
    assert torch.equal(logits(copied), logits(model))


def test_a_saved_model_has_the_bytes_of_stock(model, folder, tmp_path):
    patch(model)
    logits(model)
    model.save_pretrained(tmp_path / "ours")
    stock(folder).save_pretrained(tmp_path / "stock")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()


def test_only_a_module_can_be_patched():
    with pytest.raises(TypeError, match=r"model.*str"):
        patch("llama")
