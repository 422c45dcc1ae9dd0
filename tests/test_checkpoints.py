"""`load` takes all that the model needs from the files, or names what is wrong with them."""

import json
import shutil

import pytest
import torch

import tiny
from nf4fuse import FallbackWarning, generate, load, patch
from tiny import CLOSE, add_lora, distance, edit_json, edit_tensors, logits, nf4, save_llama, stock

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    stock(save_llama(folder / "float")).save_pretrained(folder / "nf4")
    add_lora(stock(folder / "float"), task_type="CAUSAL_LM").save_pretrained(folder / "adapter")
    return folder


@pytest.fixture
def copies(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copies")


def without(start):
    return lambda tensors: {k: v for k, v in tensors.items() if not k.startswith(start)}


@pytest.mark.parametrize("kind", ["float", "nf4"])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.norm.weight", UP])
def test_a_missing_tensor_is_named(copies, kind, name):
    edit_tensors(copies / kind, without(name))
    with pytest.raises(ValueError, match=f"^the checkpoint lacks {name}$"):
        load(copies / kind)


@pytest.mark.parametrize(("kind", "quantize"), [("float", False), ("float", True), ("nf4", True)])
def test_keys_of_a_compiled_model_are_named_beside_the_missing_ones(copies, kind, quantize):
    edit_tensors(copies / kind, lambda tensors: {f"_orig_mod.{k}": v for k, v in tensors.items()})
    with pytest.raises(ValueError, match=r"lacks lm_head.weight, .* has _orig_mod.lm_head.weight"):
        load(copies / kind, quantize=quantize)
    mapped = load(copies / kind, quantize=quantize, key_mapping={r"^_orig_mod\.": ""})
    assert logits(mapped).isfinite().all()


def test_a_tensor_that_the_model_has_no_place_for_is_no_fault(copies):
    expected = logits(load(copies / "nf4"))
    edit_tensors(copies / "nf4", lambda tensors: tensors | {"value_head.weight": torch.ones(1)})
    assert torch.equal(logits(load(copies / "nf4")), expected)


@pytest.mark.parametrize(
    ("kind", "key", "change", "message"),
    [
        ("float", UP, lambda t: t[1:], r"shape \(127, 64\) where \(128, 64\)"),
        ("float", "model.norm.weight", lambda t: t[1:], r"shape \(63,\) where \(64,\)"),
        ("nf4", "model.norm.weight", lambda t: t[1:], r"shape \(63,\) where \(64,\)"),
        ("nf4", UP, lambda t: t[1:], "packed must have 4096 elements"),
        ("nf4", f"{UP}.absmax", lambda t: t[1:], "absmax must have 128 elements"),
        ("nf4", f"{UP}.absmax", None, "'absmax' is missing"),
        ("nf4", f"{UP}.quant_state.bitsandbytes__nf4", lambda t: t[:9], "no whole 4-bit tensor"),
        ("nf4", f"{UP}.quant_state.bitsandbytes__nf4", None, "no whole 4-bit tensor"),
        ("nf4", UP, None, ""),
    ],
)
def test_a_damaged_tensor_is_named(copies, kind, key, change, message):
    def damage(tensors):
        tensor = tensors.pop(key)
        return tensors | ({key: change(tensor)} if change else {})

    edit_tensors(copies / kind, damage)
    with pytest.raises(ValueError, match=f"{key.partition('.weight')[0]}.*{message}"):
        load(copies / kind)


def test_a_config_of_other_sizes_is_named(copies):
    edit_json(copies / "nf4/config.json", intermediate_size=192)
    with pytest.raises(ValueError, match=r"mlp.\w+.weight has shape .* where .*192"):
        load(copies / "nf4")


@pytest.mark.parametrize("skipped", [None, ["lm_head", "mlp"], ["model.model.layers.1.mlp"]])
def test_what_is_stored_decides_what_is_nf4(originals, tmp_path, skipped):
    saved = stock(originals / "float", nf4(llm_int8_skip_modules=["lm_head", "up_proj"]))
    saved.save_pretrained(tmp_path / "stale")
    settings = saved.config.quantization_config.to_dict() | {"llm_int8_skip_modules": skipped}
    edit_json(tmp_path / "stale/config.json", quantization_config=settings)
    with pytest.warns(FallbackWarning, match="up_proj: it is dense"):
        model = load(tmp_path / "stale")
    assert len(patch(model).linears) == 12
    assert distance(logits(model), logits(saved)) < CLOSE
    model.save_pretrained(tmp_path / "again")  # with a list that stock can go by
    again = tiny.transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert distance(logits(again.train()), logits(saved)) < CLOSE


def test_nf4_tensors_need_no_word_in_the_config(copies):
    expected = logits(load(copies / "nf4"))
    edit_json(copies / "nf4/config.json", quantization_config=None)
    assert torch.equal(logits(load(copies / "nf4")), expected)


def test_a_tied_head_stays_dense_whatever_the_skip_list_says(tmp_path):
    folder = save_llama(tmp_path / "float", tie_word_embeddings=True)
    expected = logits(load(folder))
    model = load(folder, quantization_config=nf4(llm_int8_skip_modules=["vision_tower"]))
    assert torch.equal(logits(model), expected)
    model.save_pretrained(tmp_path / "nf4")
    settings = model.config.quantization_config.to_dict() | {"llm_int8_skip_modules": []}
    edit_json(tmp_path / "nf4/config.json", quantization_config=settings)
    assert torch.equal(logits(load(tmp_path / "nf4")), expected)


def test_an_nf4_checkpoint_takes_the_dtype_that_is_asked_for(tmp_path):
    folder = save_llama(tmp_path / "float", torch.float16)
    load(folder).save_pretrained(tmp_path / "nf4")
    model = load(tmp_path / "nf4", dtype=torch.float32)
    assert {p.dtype for p in model.parameters()} == {torch.float32, torch.uint8}
    assert distance(logits(model), logits(stock(folder))) < CLOSE


def test_shards_in_torchs_format_and_bytes_stored_as_floats(originals, tmp_path):
    saved = stock(originals / "float", nf4(bnb_4bit_quant_storage=torch.bfloat16))
    saved.config.save_pretrained(tmp_path)
    state = {key: tensor.data for key, tensor in saved.state_dict().items()}
    files = {key: f"part{number % 2}.bin" for number, key in enumerate(state)}
    for file in set(files.values()):
        torch.save({key: state[key] for key in state if files[key] == file}, tmp_path / file)
    index = {"metadata": {}, "weight_map": files}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert distance(logits(load(tmp_path)), logits(saved)) < CLOSE


@pytest.mark.parametrize("text", ['\ufeff{"eos_token_id": 2}', '{"eos_token_id": 2,}', "[2]", ""])
def test_a_generation_config_that_cannot_be_read_is_named(copies, text):
    (copies / "float/generation_config.json").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=r"generation_config\.json must be"):
        load(copies / "float")


def test_options_still_reach_the_config(originals):
    model = load(originals / "nf4", num_hidden_layers=1, attn_implementation="eager")
    assert (len(model.model.layers), model.config._attn_implementation) == (1, "eager")
    given = tiny.transformers.AutoConfig.from_pretrained(originals / "nf4")
    assert len(load(originals / "nf4", config=given).model.layers) == 2
    assert given.quantization_config["load_in_4bit"]


LORA = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k.replace(".model.layers", ".layers"): v for k, v in t.items()}, "no place"),
        (lambda t: t | {LORA.replace(".1.", ".2."): t[LORA].clone()}, r"no place for .*layers\.2"),
        (without(LORA), r"lacks .*layers\.1\.mlp\.up_proj\.lora_B"),
        (lambda t: t | {LORA: t[LORA][1:]}, r"size mismatch for .*layers\.1\.mlp\.up_proj"),
    ],
)
def test_every_tensor_of_an_adapter_lands_or_is_named(copies, change, message):
    edit_tensors(copies / "adapter", change)
    with pytest.raises(ValueError, match=f"does not fit the model: .*{message}"):
        load(copies / "float", adapter=copies / "adapter")


@pytest.mark.parametrize("kind", ["float", "nf4"])
def test_a_model_and_an_adapter_in_one_folder_are_both_checked(copies, kind):
    folder = copies / kind

    def both():
        return shutil.copytree(copies / "adapter", folder, dirs_exist_ok=True)

    expected = logits(load(folder, adapter=copies / "adapter"))
    model = load(both())
    assert (type(model).__name__, model.name_or_path) == ("LlamaForCausalLM", str(folder))
    assert distance(logits(model), expected) < CLOSE
    edit_tensors(copies / "adapter", lambda t: t | {LORA.replace(".1.", ".2."): t[LORA].clone()})
    with pytest.raises(ValueError, match=r"no place for .*layers\.2"):
        load(both())
    (folder / "adapter_model.safetensors").unlink()
    edit_tensors(folder, without("lm_head"))
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        load(both())


def test_an_adapter_without_its_weights_is_named(copies):
    (copies / "adapter/adapter_model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no adapter_model\.safetensors"):
        load(copies / "adapter")


@pytest.mark.parametrize("names_base", [False, True])
def test_an_adapter_gets_the_revision_of_its_base(copies, tmp_path, names_base):
    repository = tmp_path / "cache/models--team--base"
    (repository / "refs").mkdir(parents=True)
    for name, commit, source in (("main", "a", None), ("older", "b", copies / "float")):
        (repository / "refs" / name).write_text(40 * commit)
        snapshot = repository / "snapshots" / (40 * commit)
        shutil.copytree(source, snapshot) if source else save_llama(snapshot, hidden_act="gelu")
    adapter, expected = copies / "adapter", logits(load(copies / "adapter"))
    edit_json(
        adapter / "adapter_config.json", base_model_name_or_path="team/base", revision="older"
    )
    offline = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    model = (
        load("team/base", adapter=adapter, **offline) if names_base else load(adapter, **offline)
    )
    assert torch.equal(logits(model), expected)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word")
@pytest.mark.parametrize(
    ("tied", "targets"), [(True, ["q_proj"]), (False, ["q_proj"]), (False, ["v_proj", "lm_head"])]
)
def test_an_adapter_that_added_tokens(tmp_path, recwarn, tied, targets):
    base = stock(save_llama(tmp_path / "base", tie_word_embeddings=tied))
    base.resize_token_embeddings(98)
    tuned = add_lora(base, targets, task_type="CAUSAL_LM")
    tuned.save_pretrained(tmp_path / "adapter")
    model, tokens = load(tmp_path / "adapter"), torch.tensor([[5, 96, 97]])
    assert distance(logits(model, tokens), logits(tuned, tokens)) < CLOSE
    lacks = any("lacks embed_tokens" in str(warning.message) for warning in recwarn)
    assert lacks == ("lm_head" in targets)  # then PEFT saves the head alone
    assert len(generate(model, None, tokens, max_new_tokens=2)[0].tokens) == 2


def test_accelerate_and_fsdp_find_the_blocks_as_on_stock(originals):
    import accelerate
    from accelerate.utils.dataclasses import get_module_class_from_name

    def placed(model):
        names, memory = list(model._no_split_modules), {0: 75_000, "cpu": 2**30}
        kind = get_module_class_from_name(model, names[0])  # as for FSDP's wrapping policy
        assert [type(block) for block in model.model.layers] == [kind] * 2
        return accelerate.infer_auto_device_map(model, memory, names)

    expected = placed(stock(originals / "float"))
    assert placed(load(originals / "float")) == expected
    assert {expected["model.layers.0"], expected["model.layers.1"]} == {0, "cpu"}
