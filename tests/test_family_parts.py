"""What Qwen3.5, Gemma 4 and gpt-oss have beyond a Llama: each part is computed, or refused."""

import copy
from unittest import mock

import pytest
import torch

import tiny
from batches import BATCHES, expected_logprobs, gradients_of
from nf4fuse import FallbackWarning, generate, load, patch, score, token_logprobs
from nf4fuse.backends import cpu
from nf4fuse.backends.delta_net import DeltaNet
from nf4fuse.backends.program import Attention, Gather, Mixture, Projection, Scale, Slice
from solo import scheduler_of, solo_odds
from test_engine import LONG, check_against, check_on_the_engine
from test_model_generate import check_on_the_engine as check_own_generate
from test_multimodal import stock as stock_of_class
from test_token_logprobs import assert_like_stock
from tiny import CLOSE, TOKENS, add_lora, counting, distance, logits, padded_logits, transformers

# isort: split
from nf4fuse.hf.description import ops as described
from nf4fuse.hf.splitting.cuts import cuts_of

NAMES = [name for name in tiny.CONFIGS if name.startswith(tiny.NEWEST)]
EXACT = 3e-5  # the reference's products are in float32, as stock's are


def errors(stock, ours):
    """On the engine, in its own forward, and in training's gradients."""
    (scored,) = score(ours, None, LONG[3:])
    batch = BATCHES["packed"]
    gradients = (
        gradients_of(model, function(model, **batch))
        for model, function in ((ours, token_logprobs), (stock, expected_logprobs))
    )
    return [
        distance(torch.tensor(scored.logprobs), torch.tensor(solo_odds(stock, LONG[3])[0])),
        distance(padded_logits(ours), padded_logits(stock)),
        distance(*gradients),
    ]


@pytest.mark.parametrize("name", NAMES)
def test_the_ops_compute_stocks_function_exactly(stock_and_patched, name):
    with tiny.on_backend("reference"):
        assert max(errors(*stock_and_patched(name))) < EXACT


def _without_norm_of_v(op):
    return (
        {"segments": (*op.segments[:-1], op.segments[-1]._replace(norm=None))} if op.cache else {}
    )


def _without_history(op):
    filters = torch.cat([0 * op.rule.filters[..., :1], op.rule.filters[..., 1:]], 2)
    return {"rule": op.rule._replace(filters=filters)}


# The model, a kind of op, and the changes to each such op.
OMISSIONS = {
    "sinks": ("gpt_oss", Attention, lambda op: {"sinks": None}),
    "attention's gate": (
        "qwen3_5_text",
        Projection,
        lambda op: {"gate": None, "activation": None} if op.activation == "sigmoid" else {},
    ),
    "a tap of the convolution": ("qwen3_5_text", DeltaNet, _without_history),
    "the shared expert's sigmoid": ("qwen3_next", Scale, lambda op: {"takes_sigmoid": False}),
    "a layer's scalar": ("gemma4_unified_text", Scale, lambda op: {"factors": None}),
    "the norm of v": ("gemma4_text", Projection, _without_norm_of_v),
    "the experts' scales": ("gemma4_text-experts", Mixture, lambda op: {"scales": None}),
}


@pytest.mark.parametrize("part", OMISSIONS)
def test_a_planted_omission_fails_the_comparison_with_stock(stock_and_patched, monkeypatch, part):
    name, kind, changes = OMISSIONS[part]

    def faulty(*arguments):
        ops = described.describe_block(*arguments)
        return [op._replace(**changes(op)) if isinstance(op, kind) else op for op in ops]

    monkeypatch.setattr("nf4fuse.hf.description.model.describe_block", faulty)
    with pytest.raises(AssertionError):
        check_against(*stock_and_patched(name), LONG[:1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_shared_keys_and_inputs_of_layers_pass_checkpoints(stock_and_patched, reentrant):
    targets = ["k_proj", "v_proj", "per_layer_model_projection", "per_layer_input_gate"]
    stock, ours = (add_lora(model, targets).train() for model in stock_and_patched("gemma4_text"))
    tiny.checkpointing(ours, reentrant)
    assert_like_stock(stock, ours, BATCHES["shared"])


def test_blocks_that_share_keys_run_on_the_wanted_tokens_alone(stock_and_patched):
    _, model = stock_and_patched("gemma4_text")
    scheduler = scheduler_of(model)
    scheduler.runner.reserve(None)
    ops = scheduler.runner.compiled.step().program.ops
    starts = [op.starts for op in ops if isinstance(op, Attention)]
    assert starts == ["starts", "starts", "wanted_starts", "wanted_starts"]
    assert len(scheduler.runner.cache.layout.places) == 2
    table = model.model.embed_tokens_per_layer.weight
    tables = [op.x for op in ops if isinstance(op, Gather) and torch.is_tensor(op.x)]
    assert [each.data_ptr() for each in tables if each.shape == table.shape] == [table.data_ptr()]
    assert [op.first for op in ops if isinstance(op, Slice)] == [0, 32, 64, 96]


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.layer_scalar.mul_(3),
        lambda layer: setattr(layer, "layer_scalar", torch.tensor([3.0])),
        lambda layer: setattr(layer.layer_scalar, "data", torch.tensor([3.0])),
    ],
    ids=["in place", "replaced", "its data"],
)
def test_a_new_scalar_of_a_layer_is_not_missed(stock_and_patched, change):
    theirs, ours = stock_and_patched("gemma4_unified_text")
    before = logits(ours)
    generate(ours, None, [[5]], max_new_tokens=1)
    for model in (theirs, ours):
        change(model.model.layers[0])
    assert distance(logits(ours), logits(theirs)) < CLOSE < 0.1 < distance(logits(ours), before)
    check_on_the_engine(theirs, ours)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("qwen3_5_text", {"hidden_act": "gelu"}, "linear_attn has the activation gelu, and not"),
        ("gemma4_text", {"vocab_size_per_layer_input": 95}, "embedding that lacks some tokens"),
        ("gemma4_text", {"hidden_activation": "relu"}, "act_fn is a ReLU"),
    ],
)
def test_an_option_that_no_op_computes_falls_back_with_its_reason(tmp_path, name, changes, reason):
    tiny.skip_if_old(name)
    theirs = tiny.stock(tiny.save_model(tmp_path, name, **changes))
    patch(ours := copy.deepcopy(theirs))
    with pytest.warns(FallbackWarning, match=reason):
        check_against(theirs, ours, TOKENS.tolist(), new=2)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text", "qwen3_5_text"])
def test_tensor_parallelism_refuses_them_by_name(name):
    model = tiny.dense(name)
    with pytest.raises(ValueError, match=f"is a {type(model).__name__}, whose family has no"):
        cuts_of(model, 0, 2)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text", "qwen3_next"])
def test_in_bfloat16_they_err_at_most_twice_as_much_as_stock(stock_and_patched, name):
    """The median is of the tokens, since a router's near tie may go either way."""
    exact = logits(stock_and_patched(name)[0], ids := torch.tensor(LONG[3:]))
    theirs, ours = (
        (logits(model, ids) - exact).norm(dim=2).median()
        for model in stock_and_patched(name, dtype=torch.bfloat16)
    )
    assert ours < 2 * theirs


def test_another_attention_function_gets_the_sinks(stock_and_patched):
    def custom(module, q, k, v, mask, s_aux, **_):
        return (q * s_aux[:, None, None] + (k * v).mean((1, 2), keepdim=True)).transpose(1, 2), None

    transformers.AttentionInterface.register("with sinks", custom)
    theirs, ours = stock_and_patched("gpt_oss")
    for model in (theirs, ours):
        model.config._attn_implementation = "with sinks"
    assert distance(logits(ours), logits(theirs)) < CLOSE


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text", "qwen3_5_text"])
def test_attention_is_fused_alone_in_a_block_that_is_not(stock_and_patched, name):
    theirs, ours = stock_and_patched(name)
    for layer in ours.model.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: None)
    with counting() as calls:
        assert distance(padded_logits(ours), padded_logits(theirs)) < CLOSE
    assert calls.count("attention") == 3 * tiny.attentions(ours) and "block" not in calls


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next"])
def test_routers_logits_that_the_config_asks_for_come_from_every_block(stock_and_patched, name):
    theirs, ours = stock_and_patched(name)
    found = []
    for model in (ours, theirs):
        model.config.output_router_logits = True
        with torch.no_grad():
            found.append(torch.stack(model(TOKENS).router_logits))
    assert distance(*found) < CLOSE


IMAGE, VIDEO, AUDIO, START, END = range(91, 96)
_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO}
_QWEN = _IDS | {"vision_start_token_id": START, "vision_end_token_id": END}
_QWEN["vision_config"] = {"depth": 1, "num_heads": 2, "patch_size": 4, "hidden_size": 64}
_QWEN["vision_config"] |= {"intermediate_size": 64, "out_hidden_size": 64}
_GEMMA = _IDS | {"audio_token_id": AUDIO}
_GEMMA_TOWER = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
_GEMMA_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
MULTIMODAL = {
    "Qwen3_5ForConditionalGeneration": ("qwen3_5_text", _QWEN),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe_text", _QWEN),
    "Gemma4ForConditionalGeneration": ("gemma4_text", _GEMMA | {"vision_config": _GEMMA_TOWER}),
    "Gemma4UnifiedForConditionalGeneration": ("gemma4_unified_text", _GEMMA),
}


def multimodal_pair(folder, name):
    text, settings = MULTIMODAL[name]
    tiny.skip_if_old(text)
    kind = getattr(transformers, name)
    text_config = tiny.config(text).to_dict()
    config = kind.config_class(text_config=text_config, tie_word_embeddings=False, **settings)
    kind(config).save_pretrained(folder)
    return stock_of_class(folder, name), load(folder)


@pytest.mark.filterwarnings("ignore:the experts stay dense")
@pytest.mark.parametrize("name", MULTIMODAL)
def test_text_of_a_multimodal_checkpoint_runs_on_the_engine_and_trains(tmp_path, name):
    theirs, ours = multimodal_pair(tmp_path, name)
    assert type(ours).__name__ == name
    prompt = [5, IMAGE, 7, AUDIO, VIDEO, 9]  # Gemma embeds these as padding
    check_on_the_engine(theirs, ours, [prompt, LONG[0]])
    check_own_generate(theirs, ours, mm_token_type_ids=torch.zeros_like(tiny.MASK))
    if "Moe" not in name:  # whose experts are dense here
        ids = torch.tensor([prompt])
        pair = (add_lora(model, r".*language_model.*(q|down)_proj") for model in (theirs, ours))
        assert_like_stock(*pair, {"input_ids": ids, "labels": ids})


@torch.no_grad()
def test_an_image_takes_qwens_fused_blocks(tmp_path):
    theirs, ours = multimodal_pair(tmp_path, "Qwen3_5ForConditionalGeneration")
    ids = torch.tensor([[5, 17, START, *[IMAGE] * 6, END, 40, 22]])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int()}
    inputs |= {"pixel_values": torch.randn(24, 96), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    with counting() as calls:
        found = ours(**inputs).logits
    assert calls.count("block") == 3
    assert distance(found, theirs(**inputs).logits) < CLOSE


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text", "qwen3_5_text"])
def test_torch_compile_gives_stocks_logits(stock_and_patched, name):
    theirs, ours = stock_and_patched(name)
    torch.compiler.reset()
    with mock.patch.object(cpu.Program, "run", side_effect=AssertionError):
        found = logits(torch.compile(ours, backend="eager"), use_cache=False)
    assert distance(found, logits(theirs)) < CLOSE
