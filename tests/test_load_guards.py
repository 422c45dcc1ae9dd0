"""Checkpoints that load without a complaint, and must not then give wrong answers."""

import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch

import tiny
from nf4fuse import load, patch
from nf4fuse.cli import main
from nf4fuse.hf.weights.floats import float_layers
from test_multimodal import GEMMA, save
from tiny import CLOSE, distance, edit_tensors, logits, transformers

pytestmark = pytest.mark.filterwarnings("ignore::nf4fuse.FallbackWarning")


def saved_as(kind, folder):
    floats = tiny.save_model(folder / "floats", "mixtral" if kind == "experts" else "qwen2")
    if kind in ("nested", "experts"):
        nested = tiny.nf4(bnb_4bit_use_double_quant=True)
        model = load(floats, quantization_config=nested, quantize_experts=True)
        model.save_pretrained(folder / kind)
        return folder / kind
    if kind == "pickled":
        from safetensors.torch import load_file

        torch.save(load_file(floats / "model.safetensors"), floats / "pytorch_model.bin")
        (floats / "model.safetensors").unlink()
    if kind == "with an adapter":
        tiny.add_lora(tiny.stock(floats)).save_pretrained(floats)
    return floats


@pytest.mark.parametrize(
    "kind", ["floats", "unquantized", "nested", "experts", "pickled", "with an adapter", "patched"]
)
def test_overwriting_the_checkpoint_changes_no_running_model(tmp_path, kind):
    folder = saved_as(kind, tmp_path)
    model = load(folder, quantize=kind != "unquantized", device_map="cpu")
    if kind == "patched":
        patch(model := tiny.stock(folder))
    expected = logits(model)
    for path in (*folder.glob("*.safetensors"), *folder.glob("*.bin")):
        with path.open("r+b") as file:  # as `cp` writes it, but never shorter
            file.write(b"\x11" * path.stat().st_size)
    assert torch.equal(logits(model), expected)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_large_tensors_are_copied_whole_and_tied_ones_stay_tied(tmp_path):
    folder = tiny.save_llama(tmp_path, vocab_size=40_000, tie_word_embeddings=True)
    model = load(folder, device_map="cpu")
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, tiny.stock(folder).lm_head.weight)


@pytest.mark.parametrize(
    ("name", "changes", "floats"),
    [
        ("gemma4_text-experts", {}, "router.proj"),
        ("jamba", tiny.RECURRENT["jamba"] | {"num_experts": 4}, "mamba.dt_proj"),
        ("mamba", {}, "mixer.dt_proj"),
    ],
    ids=["a router", "a hybrid", "a weight that is read"],
)
def test_some_layers_stay_floats(tmp_path, name, changes, floats):
    folder = tiny.save_model(tmp_path / "floats", name, **changes)
    model, exact = load(folder, device_map="cpu"), load(folder, quantize=False)
    kept = {name: layer for name, layer in model.named_modules() if name.endswith(floats)}
    assert kept and not kept.keys() & patch(model).skipped.keys()
    for path, layer in kept.items():
        assert torch.equal(layer.weight, exact.get_submodule(path).weight)
    assert patch(model).linears and logits(model).isfinite().all()
    model.save_pretrained(tmp_path / "nf4")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "nf4", device_map="cpu")
    assert all(type(stock.get_submodule(path)) is torch.nn.Linear for path in kept)
    assert torch.equal(logits(load(tmp_path / "nf4", device_map="cpu")), logits(model))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("jetmoe", {"router.layer"}),
        ("longcat_flash", {"router.classifier"}),
        ("afmoe", {"router.gate"}),
        ("ergo", {"gate.linear", "self_attn.o_proj"}),  # it casts to that weight's dtype
        ("gpt_neo", set()),
        ("bloom", set()),
        ("qwen2_moe", set()),
    ],
)
def test_those_layers_are_found_and_no_others(name, expected):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a newer transformers")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(name)
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert {".".join(path.split(".")[-2:]) for path in float_layers(model)} == expected


def test_a_tower_that_the_checkpoint_lacks_is_neither_saved_nor_used(tmp_path):
    from safetensors.torch import load_file

    folder = save(tmp_path / "floats", GEMMA)
    tiny.byte_tokenizer().save_pretrained(folder)
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if "vision" not in k})
    model = pickle.loads(pickle.dumps(load(folder, device_map="cpu")))
    model.save_pretrained(tmp_path / "saved")
    assert main(["quantize", str(folder), str(tmp_path / "quantized"), "--device", "cpu"]) == 0
    for each in (tmp_path / "saved", tmp_path / "quantized"):
        assert not [key for key in load_file(each / "model.safetensors") if "vision" in key]
        assert torch.equal(logits(load(each, device_map="cpu")), logits(model))
    with pytest.raises(ValueError, match=r"the checkpoint lacks model\.vision_tower.*only text"):
        model.model.get_image_features(torch.randn(1, 3, 16, 16))


@pytest.mark.parametrize("name", ["whisper", "bart", "t5"])
def test_an_encoder_and_decoder_is_sent_to_patch(tmp_path, name):
    transformers.AutoConfig.for_model(name).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no causal language model.*call nf4fuse\.patch"):
        load(tmp_path)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding", "ignore:Model has `tie_word")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("whole", [["embed_tokens", "lm_head"], ["lm_head"]], ids=" and ".join)
def test_an_adapter_with_new_tokens_and_whole_modules(tmp_path, whole, tied):
    peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
    tokenizer = tiny.byte_tokenizer()
    base = tiny.save_llama(tmp_path / "base", vocab_size=len(tokenizer), tie_word_embeddings=tied)
    tokenizer.add_tokens(["<a>", "<b>"])
    (model := tiny.stock(base)).resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = tiny.add_lora(model, ["q_proj"], modules_to_save=whole, task_type="CAUSAL_LM")
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data += torch.randn_like(parameter) / 4
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "adapter")
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(
        tmp_path / "adapter", quantization_config=tiny.nf4(), device_map="cpu"
    ).train()  # eval may use bfloat16
    tokens = torch.tensor([[5, len(tokenizer) - 1, 9, len(tokenizer) - 2]])
    ours = load(tmp_path / "adapter", device_map="cpu")
    assert distance(logits(ours, tokens), logits(theirs, tokens)) < CLOSE


def test_no_quantize_takes_the_gpu(byte_model):
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("nf4fuse.cli.model.load", side_effect=KeyboardInterrupt) as loading,
    ):
        assert main(["generate", str(byte_model), "--prompt", "a", "--no-quantize"]) == 130
    assert loading.call_args.kwargs["device_map"] == {"": torch.device("cuda", 0)}
