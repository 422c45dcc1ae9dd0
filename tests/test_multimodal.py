"""Checkpoints that also take images: their own class, with their language model on the engine."""

import pytest
import torch

import tiny
from nf4fuse import FallbackWarning, load, patch, score
from nf4fuse.hf.multimodal import LANGUAGE_MODELS
from test_engine import LONG, check_on_the_engine
from tiny import CLOSE, TOKENS, distance, edit_json, edit_tensors, logits, nf4, transformers

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
# Of each class, the family of its language model.
TEXTS = dict.fromkeys(LANGUAGE_MODELS, "llama") | {
    "Gemma3ForConditionalGeneration": "gemma3_text",
    "Mistral3ForConditionalGeneration": "ministral3",
    "LlavaNextForConditionalGeneration": "mistral",
    "InternVLForConditionalGeneration": "qwen3",
}
_LLAMA4 = {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_local_experts": 2}
_LLAMA4 |= {"num_key_value_heads": 2, "head_dim": 16}
GEMMA = "Gemma3ForConditionalGeneration"


def save(folder, name, text=None):
    kind = getattr(transformers, name)
    text = tiny.config(text or TEXTS[name], final_logit_softcapping=1.0).to_dict()
    tower = {"model_type": kind.config_class().vision_config.model_type} | _TOWER
    config = kind.config_class(text_config=text, vision_config=tower, tie_word_embeddings=False)
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    return folder


def stock(folder, name, quantization=None):
    model = getattr(transformers, name).from_pretrained(
        folder, quantization_config=quantization or nf4()
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.mark.parametrize("name", TEXTS)
def test_it_loads_as_its_class_with_no_warning_and_runs_on_the_engine(tmp_path, name):
    model = load(save(tmp_path, name), device_map="cpu")
    assert type(model).__name__ == name
    assert len(patch(model, strict=True).blocks) == 2
    check_on_the_engine(stock(tmp_path, name), model, LONG[:2])


@pytest.mark.filterwarnings("ignore:part of the model.*OlmoAttention is not supported")
@pytest.mark.parametrize("text", ["olmo", "granite"])
def test_another_language_model_runs_on_transformers(tmp_path, text):
    name = "LlavaNextForConditionalGeneration"
    model = load(save(tmp_path, name, text))
    expected = logits(stock(tmp_path, name), TOKENS[:1])[0, :-1].log_softmax(1)
    (scored,) = score(model, None, TOKENS[:1])
    assert scored.logprobs == pytest.approx(expected[range(7), TOKENS[0, 1:]].tolist(), abs=1e-2)


def test_a_skip_list_with_the_paths_of_transformers_4(tmp_path):
    skipped = ["lm_head", "model.vision_tower", "model.language_model.layers.1.mlp"]
    theirs = stock(save(tmp_path / "float", GEMMA), GEMMA, nf4(llm_int8_skip_modules=skipped))
    theirs.save_pretrained(tmp_path / "nf4")
    older = {"llm_int8_skip_modules": ["vision_tower", "language_model.model.layers.1.mlp"]}
    settings = theirs.config.quantization_config.to_dict() | older
    edit_json(tmp_path / "nf4/config.json", quantization_config=settings)
    with pytest.warns(FallbackWarning, match=r"3 modules skipped, such as .*layers\.1\.mlp"):
        model = load(tmp_path / "nf4", device_map="cpu")
    check_on_the_engine(theirs, model)


def test_an_adapter_of_the_language_model_alone_still_lands(tmp_path):
    text = tiny.config("llama4_text", **_LLAMA4).to_dict()
    config = transformers.Llama4Config(text_config=text, vision_config=_TOWER)
    transformers.Llama4ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    tuned = tiny.add_lora(base, ["q_proj"])
    tuned.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "base", adapter=tmp_path / "adapter", quantize=False)
    assert torch.equal(logits(model), logits(tuned))


def test_only_what_text_needs_must_be_there(tmp_path):
    expected = logits(load(save(tmp_path, GEMMA)))
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if "vision" not in k})
    assert torch.equal(logits(load(tmp_path)), expected)
    edit_tensors(tmp_path, lambda tensors: {k: v for k, v in tensors.items() if ".norm" not in k})
    with pytest.raises(ValueError, match=r"lacks model\.language_model\.norm\.weight$"):
        load(tmp_path)


@pytest.mark.parametrize("name", TEXTS)
def test_on_transformers_the_logits_come_in_chunks(tmp_path, monkeypatch, name):
    monkeypatch.setattr("nf4fuse.engine.logprobs.CHUNK_LOGITS", 10 * 96)
    model, widths = load(save(tmp_path, name), quantize=False), []
    expected = logits(model, torch.tensor(LONG[1:2]))[0, :-1].log_softmax(1)
    model.lm_head.register_forward_hook(lambda _, x, y: widths.append(y.shape[1]))
    (scored,) = score(model, None, LONG[1:2])
    assert max(widths) == 10
    assert distance(torch.tensor(scored.logprobs), expected[range(125), LONG[1][1:]]) < CLOSE
