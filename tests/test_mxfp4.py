"""gpt-oss's MXFP4 checkpoints load as NF4, or `load` names the tensor that is damaged."""

import shutil
import warnings
import weakref

import pytest
import torch

import tiny
from nf4fuse import load
from nf4fuse.cli import main
from nf4fuse.hf.experts import as_weight, quantize_parameter
from nf4fuse.hf.loading import quantizer
from tiny import edit_json, edit_tensors, logits, transformers

pytestmark = pytest.mark.filterwarnings(
    "ignore:the checkpoint's experts are in MXFP4", "ignore::nf4fuse.FallbackWarning"
)

EXPERTS = "model.layers.1.mlp.experts"
STACKS = "gate_up_proj", "down_proj"


def with_mxfp4_experts(tensors):
    """Small values are the most frequent, as in trained weights."""
    generator = torch.Generator().manual_seed(0)
    chances = torch.tensor([6.0, 12, 10, 8, 6, 4, 2, 2] * 2)
    for name in [name for name in tensors if name.endswith(STACKS)]:
        experts, K, N = tensors.pop(name).shape
        codes = torch.multinomial(chances, experts * N * K, True, generator=generator)
        pairs = codes.view(experts, N, K // 32, 16, 2)
        tensors[f"{name}_blocks"] = (pairs[..., 0] + 16 * pairs[..., 1]).byte()
        exponents = torch.randint(122, 124, (experts, N, K // 32), generator=generator)
        tensors[f"{name}_scales"] = exponents.byte()
    return tensors


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxfp4")
    sizes = {"intermediate_size": 192, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_local_experts": 3, "num_experts_per_tok": 2, "vocab_size": tiny.BYTE_VOCABULARY}
    tiny.save_model(folder, "gpt_oss", torch.bfloat16, **sizes)
    tiny.byte_tokenizer().save_pretrained(folder)
    edit_tensors(folder, with_mxfp4_experts)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    edit_json(folder / "config.json", quantization_config=settings, dtype=None)  # as OpenAI's
    return folder


@pytest.fixture(scope="module")
def decoded(original):
    settings = transformers.Mxfp4Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(original, quantization_config=settings)


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_all_becomes_the_nearest_nf4_of_what_transformers_decodes(original, decoded, dtype):
    with warnings.catch_warnings(record=True, action="always") as said:
        model = load(original, dtype=dtype, device_map="cpu")
    (warning,) = [each for each in said if "a second time" in str(each.message)]
    assert warning.filename == __file__
    assert model.dtype == (dtype or torch.bfloat16)
    for name, parameter in model.named_parameters():
        floats = decoded.get_parameter(name).detach()
        if name.endswith((*STACKS, "_proj.weight")):
            expected = quantize_parameter(floats.mT if floats.ndim == 3 else floats, False)
            assert torch.equal(as_weight(parameter).dequantize(), as_weight(expected).dequantize())
        else:
            assert torch.equal(parameter, floats.to(model.dtype)), name


def test_one_stack_at_a_time_is_in_floats(original, monkeypatch):
    earlier = []

    def watched(floats, nested):
        assert all(storage() is None for storage in earlier)
        earlier.append(weakref.ref(floats.untyped_storage()))
        return quantize_parameter(floats, nested)

    monkeypatch.setattr(quantizer, "quantize_parameter", watched)
    load(original, device_map="cpu")
    assert len(earlier) == 4


@pytest.mark.parametrize("nested", [False, True])
def test_it_saves_as_an_ordinary_nf4_checkpoint(original, tmp_path, nested):
    out = tmp_path / "nf4"
    assert main(["quantize", str(original), str(out), *["--nested"] * nested]) == 0
    for name in ("config.json", "model.safetensors"):
        content = (out / name).read_bytes()
        assert not any(trace in content for trace in (b"mxfp4", b"proj_blocks", b"_scales"))
    with warnings.catch_warnings(record=True, action="always") as said:
        again = load(out, device_map="cpu")
    assert not any("MXFP4" in str(each.message) for each in said)
    assert again.get_parameter(f"{EXPERTS}.down_proj").quant_state.nested == nested
    settings = tiny.nf4(bnb_4bit_use_double_quant=nested, bnb_4bit_compute_dtype=torch.bfloat16)
    first = load(original, quantization_config=settings, device_map="cpu")
    assert torch.equal(logits(again), logits(first))


def test_it_keeps_its_values_if_it_is_not_quantized(original, decoded, monkeypatch):
    # With that package, transformers would ask the hub for its MXFP4 kernels.
    asks = "transformers.quantizers.quantizer_mxfp4.is_kernels_available"
    monkeypatch.setattr(asks, lambda: False)
    model = load(original, quantize=False, device_map="cpu")
    assert torch.equal(logits(model), logits(decoded))


def test_decoded_floats_can_still_be_asked_for(original, decoded):
    settings = transformers.Mxfp4Config(dequantize=True)
    model = load(original, quantize=False, quantization_config=settings, device_map="cpu")
    assert torch.equal(logits(model), logits(decoded))


def with_nan(scales):
    scales[2, 5, 1] = 255
    return scales


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj_scales", None, "lacks {}$"),
        ("gate_up_proj_blocks", None, "lacks {}$"),
        ("down_proj_blocks", lambda t: t[:2], r"{} has shape \(2, 64, 6, 16\) where \(3, 64, 6"),
        ("gate_up_proj_scales", lambda t: t.mT.contiguous(), r"{} has shape \(3, 2, 384\)"),
        ("gate_up_proj_scales", with_nan, "{} holds 255"),
    ],
)
def test_a_damaged_tensor_is_named(original, tmp_path, name, change, message):
    key = f"{EXPERTS}.{name}"

    def damage(tensors):
        whole = tensors.pop(key)
        return tensors | {key: change(whole)} if change else tensors

    folder = shutil.copytree(original, tmp_path / "damaged")
    edit_tensors(folder, damage)
    with pytest.raises(ValueError, match=message.format(key)):
        load(folder, device_map="cpu")
