"""Models with experts: loaded into NF4, saved, and read from older checkpoints."""

import copy
import json

import pytest
import torch

import tiny
from nf4fuse import FallbackWarning, load, patch
from nf4fuse.hf.experts import NF4Experts
from solo import PROMPTS
from test_engine import check_on_the_engine
from tiny import CLOSE, TOKENS, distance, edit_json, edit_tensors, logits, nf4, save_model, stock

STACK = "model.layers.0.mlp.experts.gate_up_proj"
_SIZES = {
    "intermediate_size": 32,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
}
# Each has something that the fused families lack.
OTHERS = {
    "gpt_oss": _SIZES | {"num_local_experts": 3},  # transposed, interleaved, biases, its own gate
    "granitemoe": _SIZES | {"num_local_experts": 3},  # stacked in its files, under other names
    "qwen2_moe": _SIZES | {"num_experts": 3, "moe_intermediate_size": 16}
    | {"shared_expert_intermediate_size": 32},
}  # fmt: skip


def bytes_of(model, part="experts"):
    return sum(tensor.nbytes for key, tensor in model.state_dict().items() if part in key)


@pytest.mark.filterwarnings("ignore:part of the model")
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "olmoe", *OTHERS])
def test_experts_are_quantized_saved_and_loaded_again(tmp_path, name):
    folder = save_model(tmp_path / "float", name, **OTHERS.get(name, {}))
    model = load(folder, quantize_experts=True)
    assert any(isinstance(module, NF4Experts) for module in model.modules())
    assert distance(logits(model), logits(stock(folder))) < CLOSE
    for turn in ("first", "second"):
        model.save_pretrained(tmp_path / turn)
        model, expected = load(tmp_path / turn), logits(model)
        assert torch.equal(logits(model), expected)
    assert torch.equal(logits(copy.deepcopy(model)), expected)


@pytest.mark.parametrize("nested", [False, True])
def test_the_saved_bytes_and_keys_are_those_of_bitsandbytes(tmp_path, nested):
    from bitsandbytes.nn.parametrize import replace_parameter_4bit
    from safetensors.torch import load_file

    folder = save_model(tmp_path / "float", "mixtral", torch.bfloat16)
    floats = load(folder, quantize=False)
    model = load(
        folder, quantize_experts=True, quantization_config=nf4(bnb_4bit_use_double_quant=nested)
    )
    assert bytes_of(model) <= 0.29 * bytes_of(floats)
    model.save_pretrained(tmp_path / "nf4")
    saved = load_file(tmp_path / "nf4/model.safetensors")
    replace_parameter_4bit(floats.model.layers[0].mlp.experts, "gate_up_proj", nested)
    expected = {key: value for key, value in floats.state_dict().items() if STACK in key}
    assert {key for key in saved if STACK in key} == set(expected)
    assert all(torch.equal(saved[key], value) for key, value in expected.items())
    assert torch.equal(logits(load(tmp_path / "nf4")), logits(model))


def test_dense_experts_are_named_and_run_on_the_engine(tmp_path):
    folder = save_model(tmp_path / "float", "mixtral")
    theirs = stock(folder)
    theirs.save_pretrained(tmp_path / "nf4")
    with pytest.warns(
        FallbackWarning, match=r"dense, and take 983kB; quantize_experts=True"
    ) as seen:
        model = load(tmp_path / "nf4")
    assert len(seen) == 1
    assert set(patch(model).skipped) == {f"model.layers.{i}.mlp.experts" for i in range(2)}
    with pytest.raises(ValueError, match="experts are dense"):
        patch(model, strict=True)
    check_on_the_engine(theirs, model)
    later = load(tmp_path / "nf4", quantize_experts=True)
    assert bytes_of(later) < bytes_of(model) / 6 and distance(logits(later), logits(theirs)) < CLOSE


def as_transformers_4(folder, nested, dense=()):
    """Quantizes each linear layer in the files, as it did: each expert's, and the routers too.

    Gives a float checkpoint of the same values.
    """
    from bitsandbytes import functional

    decoded = {}

    def quantized(tensors):
        for key, tensor in list(tensors.items()):
            decoded[key] = tensor
            if tensor.ndim == 2 and ".layers." in key and not any(part in key for part in dense):
                options = {"quant_type": "nf4", "compress_statistics": nested}
                tensors[key], state = functional.quantize_4bit(tensor, **options)
                tensors |= {f"{key}.{name}": v for name, v in state.as_dict(packed=True).items()}
                decoded[key] = functional.dequantize_4bit(tensors[key], state)
        return tensors

    edit_tensors(folder, quantized)
    floats = tiny.transformers.AutoConfig.from_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=json.loads(nf4().to_json_string(False)))
    kind = tiny.transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(floats)]
    return kind.from_pretrained(None, config=floats, state_dict=decoded)


@pytest.mark.parametrize(("name", "nested"), [("mixtral", True), ("qwen3_moe", False)])
def test_an_older_checkpoint_with_a_linear_for_each_expert(tmp_path, name, nested):
    folder = save_model(tmp_path / "older", name, num_local_experts=12)  # 10 sorts before 2
    theirs, model = as_transformers_4(folder, nested), load(folder)
    assert bytes_of(model) < bytes_of(theirs) / 6
    assert distance(logits(model), logits(theirs)) < CLOSE
    check_on_the_engine(theirs, model, PROMPTS[:1])
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(load(tmp_path / "again")), logits(model))


def test_one_dense_expert_keeps_its_layers_experts_dense(tmp_path):
    folder = save_model(tmp_path, "mixtral")
    theirs = as_transformers_4(folder, False, ["layers.1.block_sparse_moe.experts.3.w2"])
    with pytest.warns(FallbackWarning, match="take 492kB"):
        model = load(folder)
    assert list(patch(model).skipped) == ["model.layers.1.mlp.experts"]
    for each in (model, load(folder, quantize_experts=True)):
        assert distance(logits(each), logits(theirs)) < (CLOSE if each is model else 0.1)


@pytest.mark.parametrize(
    ("is_nf4", "missing", "message"),
    [
        (True, "experts.3.w1", "has 1 of expert 3"),
        (True, "experts.4.", "has 0 of expert 4"),
        (False, "experts.3.w1", "cannot be made from its tensors"),
        (False, "experts.4.", r"has shape \(4, "),
    ],
)
def test_a_missing_expert_is_named(tmp_path, is_nf4, missing, message):
    folder = save_model(tmp_path, "mixtral")
    if is_nf4:
        as_transformers_4(folder, False)
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if missing not in k})
    with pytest.raises(ValueError, match=rf"mlp\.experts\.\w+_proj.*{message}"):
        load(folder, quantize_experts=True)


def test_router_logits_are_still_given_and_leave_the_engine_usable(stock_and_patched):
    theirs, ours = stock_and_patched("mixtral")
    with torch.no_grad():
        expected, actual = (model(TOKENS, output_router_logits=True) for model in (theirs, ours))
    assert distance(*(torch.stack(each.router_logits) for each in (actual, expected))) < CLOSE
    check_on_the_engine(theirs, ours, PROMPTS[:1])


def test_a_replaced_stack_is_never_missed(stock_and_patched):
    _, ours = stock_and_patched("olmoe")
    before, (first, second) = logits(ours), (block.mlp.experts for block in ours.model.layers)
    first.down_proj.quant_state.absmax = second.down_proj.quant_state.absmax * 3
    assert distance(logits(ours), before) > 0.1
    assert torch.equal(logits(ours), logits(copy.deepcopy(ours)))


def test_an_adapter_beside_the_experts_works(tmp_path):
    folder = save_model(tmp_path / "base", "qwen3_moe")
    tuned = tiny.add_lora(stock(folder), ["q_proj", "o_proj"], task_type="CAUSAL_LM")
    tuned.save_pretrained(tmp_path / "beside")
    check_on_the_engine(tuned, load(tmp_path / "beside", quantize_experts=True), PROMPTS[:1])


def test_olmoes_clip_is_left_to_stock(tmp_path):
    folder = save_model(tmp_path, "olmoe", clip_qkv=0.5)
    with pytest.warns(FallbackWarning, match="clip_qkv is set"):
        model = load(folder, quantize_experts=True)
    assert distance(logits(model), logits(stock(folder))) < CLOSE
