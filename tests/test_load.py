"""`load`, on miniature checkpoints and on a trained model."""

import pytest
import torch

import contract
from nf4fuse import NF4Weight, linear, load, patch
from tiny import (
    OLD_CODE,
    add_lora,
    dense,
    distance,
    logits,
    nf4,
    save_llama,
    save_model,
    stock,
    transformers,
)

TEXT = "The Eiffel Tower is in the city of Paris, where it was built for the fair of 1889. It is"


def first_layer(model):
    return model.model.layers[0].self_attn.q_proj


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checkpoint_keeps_its_dtype(tmp_path, dtype):
    model = load(save_llama(tmp_path, dtype))
    state = first_layer(model).weight.quant_state
    assert (model.dtype, first_layer(model).compute_dtype, model.training) == (dtype, dtype, False)
    assert (state.quant_type, state.nested) == ("nf4", False)
    assert type(first_layer(model)).__module__.startswith("nf4fuse")


def test_a_dtype_and_a_format_can_be_asked_for(tmp_path):
    save_llama(tmp_path, torch.bfloat16)
    assert distance(logits(load(tmp_path, dtype="float32")), logits(stock(tmp_path))) < 1e-3
    nested = load(tmp_path, quantization_config=nf4(bnb_4bit_use_double_quant=True))
    assert first_layer(nested).weight.quant_state.nested


def test_a_quantized_checkpoint_is_taken_as_it_is(tmp_path):
    saved = stock(save_llama(tmp_path / "float"), nf4(bnb_4bit_use_double_quant=True))
    saved.save_pretrained(tmp_path / "nf4")
    model = load(tmp_path / "nf4")
    assert first_layer(model).weight.quant_state.nested
    assert distance(logits(model), logits(saved)) < 1e-3


@pytest.mark.filterwarnings("ignore:part of the model" if OLD_CODE else "error:part")
def test_falcon_is_quantized_and_can_be_saved_and_loaded_again(tmp_path):
    folder = save_model(tmp_path / "float", "falcon-new")
    model = load(folder)
    assert isinstance(model, transformers.FalconForCausalLM)
    assert len(patch(model).linears) == 8
    assert distance(logits(model), logits(stock(folder))) < 1e-3
    model.save_pretrained(tmp_path / "nf4")
    assert torch.equal(logits(load(tmp_path / "nf4")), logits(model))


@pytest.mark.parametrize("as_model", [False, True])
def test_an_adapter(tmp_path, as_model):
    base, adapter = save_llama(tmp_path / "base"), tmp_path / "adapter"
    tuned = add_lora(stock(base))
    tuned.save_pretrained(adapter)
    model = load(adapter) if as_model else load(base, adapter=adapter)
    assert distance(logits(model), logits(tuned)) < 1e-3
    with pytest.raises(ValueError, match="an adapter itself"):
        load(adapter, adapter=adapter)


@pytest.mark.parametrize("text", ["", "{}", "[]", '{"base_model_name_or_path": null}'])
def test_a_damaged_adapter_is_named(tmp_path, text):
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(ValueError, match=r"adapter_config\.json"):
        load(tmp_path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load(tmp_path / "absent")


@pytest.fixture(scope="module")
def trained(real_model):
    """The stock model in float32, its logits on TEXT, and the input of each NF4 layer."""
    model, inputs = stock(real_model), {}
    tokens = transformers.AutoTokenizer.from_pretrained(real_model)(TEXT, return_tensors="pt")
    hooks = [
        layer.register_forward_pre_hook(lambda layer, x: inputs.update({layer: x[0]}))
        for layer in model.modules()
        if hasattr(layer, "quant_state")
    ]
    expected = logits(model, tokens.input_ids)
    for hook in hooks:
        hook.remove()
    return model, tokens.input_ids, expected, inputs


def test_a_trained_model_has_the_logits_of_stock(trained):
    model, tokens, expected, _ = trained
    assert len(patch(model, strict=True).fused) == 30
    assert distance(logits(model, tokens), expected) < 1e-3


def test_the_contract_holds_on_a_trained_models_activations(trained):
    inputs = trained[-1]
    assert len(inputs) == 210
    for layer, x in inputs.items():
        weight = NF4Weight.from_bitsandbytes(layer)
        exact = x.double() @ weight.dequantize(torch.float64).T
        contract.assert_accurate(linear(x, weight), lambda _, exact=exact: exact)


@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
@pytest.mark.parametrize("nested", [False, True])
def test_our_quantizer_gives_the_model_of_transformers(byte_model, monkeypatch, nested, storage):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
    )
    options = {"quantization_config": settings, "device_map": "cpu"}
    stock = transformers.AutoModelForCausalLM.from_pretrained(byte_model, **options)
    monkeypatch.delattr("bitsandbytes.functional.quantize_4bit")
    ours = load(byte_model, **options)
    assert ours.state_dict().keys() == stock.state_dict().keys()
    for found, expected in zip(*(m.state_dict().values() for m in (ours, stock)), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
    layers = [model.model.layers[0].mlp.up_proj for model in (ours, stock)]
    assert vars(layers[0].weight).keys() == vars(layers[1].weight).keys()
    assert layers[0].quant_state is layers[0].weight.quant_state


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    model = dense()
    model.model.layers[0].mlp.up_proj.weight.data[3, 4] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"0\.mlp\.up_proj\.weight cannot be.* nan at \[3, 4\]"):
        load(tmp_path, device_map="cpu")
