"""The compiled model that a patched one keeps between calls."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse import generate, score
from solo import PROMPTS
from test_engine import CHANGES, check_against
from test_model_generate import outcome
from tiny import add_lora

# isort: split
from nf4fuse.backends import cpu  # after tiny, which skips without transformers
from nf4fuse.engine.paged import compiling


@pytest.fixture
def describing():
    with mock.patch.object(compiling, "describe_model", wraps=compiling.describe_model) as spy:
        yield spy


def test_later_calls_describe_and_prepare_nothing(stock_and_patched, describing):
    model = add_lora(stock_and_patched("gemma3_text")[1], task_type="CAUSAL_LM")
    for run in (outcome, lambda model: score(model, None, PROMPTS)):
        expected = run(model)
        describing.reset_mock()
        with mock.patch.object(cpu, "Program", wraps=cpu.Program) as preparing:
            assert run(model) == expected
            with torch.inference_mode():
                assert run(model) == expected
        assert not describing.called and not preparing.called


def test_both_kinds_of_call_share_it(stock_and_patched, describing):
    _, model = stock_and_patched("llama")
    for _ in range(2):
        outcome(model)
        generate(model, None, PROMPTS, max_new_tokens=2)
    assert describing.call_count == 1


def test_a_call_in_inference_mode_leaves_it_usable_outside(stock_and_patched):
    theirs, ours = stock_and_patched("llama")
    with torch.inference_mode():
        outcome(ours)
    options = {"do_sample": True, "num_return_sequences": 3}  # which copy a page
    inputs = {"input_ids": torch.arange(3, 43)[None], "attention_mask": None}
    assert outcome(ours, **options, **inputs) == outcome(theirs, **options, **inputs)


def test_a_larger_call_and_then_a_smaller_cache(stock_and_patched):
    theirs, ours = stock_and_patched("llama")
    page = 2 * 2 * 128 * 32 * 4  # layers, keys and values, tokens, width, bytes
    check_against(theirs, ours)
    check_against(theirs, ours, [list(range(3, 90)) * 13], 2)
    with mock.patch("nf4fuse.engine.paged.pages.restore_storage") as restoring:
        score(ours, None, PROMPTS, max_cache_bytes=page)
    assert not restoring.called  # the larger memory


def _base(model):
    return model.get_base_model().model


def _replace_norm_weight(model):
    _base(model).norm.weight = torch.nn.Parameter(-_base(model).norm.weight)


def _rebind_data(model):
    weight = _base(model).layers[0].input_layernorm.weight
    weight.data = -weight.data


MORE_CHANGES = CHANGES | {
    "a new parameter": _replace_norm_weight,
    "a parameter's data": _rebind_data,
    "a buffer's values": lambda m: _base(m).rotary_emb.inv_freq.data.mul_(3),
    "a new buffer": lambda m: setattr(_base(m).rotary_emb, "inv_freq", torch.ones(8)),
    "an attribute": lambda m: setattr(_base(m).layers[1].self_attn, "scaling", 2.0),
    "the config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "the order of blocks": lambda m: _base(m).layers.append(_base(m).layers.pop(0)),
    "a hook on the embedding": lambda m: _base(m).embed_tokens.register_forward_hook(
        lambda _, x, y: -y
    ),
}


@pytest.mark.filterwarnings("ignore:nf4fuse runs this model through transformers.*has a hook")
@pytest.mark.parametrize("change", MORE_CHANGES)
def test_no_change_is_missed(stock_and_patched, change):
    theirs, ours = map(add_lora, stock_and_patched("llama"))
    before = score(ours, None, PROMPTS[:1])
    outcome(ours)
    for model in (theirs, ours):
        MORE_CHANGES[change](model)
    assert outcome(ours) == outcome(theirs)
    assert score(ours, None, PROMPTS[:1]) != before


@pytest.mark.parametrize(
    "name", ["apply_rotary_pos_emb", "LlamaMLP.forward", "eager_attention_forward"]
)
def test_replaced_code_is_not_missed(stock_and_patched, monkeypatch, name):
    _, model = stock_and_patched("llama")
    model.set_attn_implementation("eager")
    outcome(model)
    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", lambda *_, **__: 1 / 0)
    with pytest.warns(nf4fuse.FallbackWarning), pytest.raises(ZeroDivisionError):
        outcome(model)


def test_it_keeps_neither_a_deleted_model_nor_its_weights(tmp_path):
    model = nf4fuse.load(tiny.save_llama(tmp_path), device_map="cpu")
    outcome(model)
    gc.collect()
    gc.disable()
    try:
        alive = weakref.ref(model), weakref.ref(model.model.embed_tokens.weight.untyped_storage())
        del model
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_a_move_drops_the_old_weights_at_once(stock_and_patched):
    _, model = stock_and_patched("llama")
    outcome(model)
    old = weakref.ref(model.model.embed_tokens.weight.untyped_storage())
    torch.nn.Module.bfloat16(model)
    assert old() is None
