"""`token_logprobs`, and a patched model's own backward pass, against stock's."""

import copy
import functools
import os
from unittest import mock

import pytest
import torch

import nf4fuse
import tiny
from batches import BATCHES, expected_logprobs, gradients_of, trained
from nf4fuse import FallbackWarning, token_logprobs
from nf4fuse.backends import cpu
from nf4fuse.ops.stepwise import Stepwise
from tiny import CLOSE, CONFIGS, add_lora, distance

RIGHT = BATCHES["right"]
every_family = pytest.mark.parametrize("name", CONFIGS)


@pytest.fixture
def pair(stock_and_patched):
    """Gives stock and ours, each with the same LoRA on every NF4 layer."""

    def with_loras(name="llama", lora=None, **options):
        stock, ours = stock_and_patched(name, **options)
        layers = [
            name for name, module in stock.named_modules() if hasattr(module, "compute_dtype")
        ]
        settings = {"targets": layers} | (lora or {})
        return add_lora(stock, **settings), add_lora(ours, **settings)

    return with_loras


def assert_like_stock(stock, ours, batch, limit=3 * CLOSE, **options):
    expected = expected_logprobs(stock, **batch, **options)
    actual = token_logprobs(ours, **batch, **options)
    assert actual.dtype is torch.float32
    assert torch.equal(actual == 0, batch["labels"][:, 1:] == -100)
    assert distance(actual, expected) < limit
    assert distance(gradients_of(ours, actual), gradients_of(stock, expected)) < limit


def tokens_computed(model, batch):
    with mock.patch.object(cpu, "run", wraps=cpu.run) as run:
        token_logprobs(model, **batch)
    first, last = (run.call_args_list[i].args[1]["x"].shape[1] for i in (0, -1))
    return first, last


@every_family
def test_every_family_has_stocks_values_and_gradients(pair, name):
    stock, ours = pair(name)
    limit = 0.05 if "clip" in name else 3 * CLOSE  # a clip's gradient is a step
    with mock.patch("nf4fuse.training.api.score_plainly", side_effect=AssertionError):
        for batch in BATCHES.values():
            assert_like_stock(stock, ours, batch, limit)
    own, expected = (expected_logprobs(model, **RIGHT) for model in (ours, stock))
    assert distance(gradients_of(ours, own), gradients_of(stock, expected)) < limit


@every_family
def test_a_trained_head_embedding_norm_or_bias_gets_its_gradient(stock_and_patched, name):
    stock, ours = stock_and_patched(name)
    batch = copy.deepcopy(BATCHES["shared"])
    batch["input_ids"][:, 1] = 0  # the padding's row of the embedding, which stays as it is
    assert_like_stock(stock, ours, batch, 0.05 if "clip" in name else 3 * CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@tiny.mostly_slow()
def test_the_bits_are_the_same_with_gradients_and_those_of_score(pair, name, dtype):
    _, ours = pair(name, dtype=dtype)
    batch = BATCHES["left"]
    flat = token_logprobs(ours, **batch)
    inputs = {"input_ids": RIGHT["input_ids"], "attention_mask": RIGHT["attention_mask"]}
    whole = ours(**inputs).logits
    with torch.no_grad():
        assert torch.equal(token_logprobs(ours, **batch), flat)
        assert torch.equal(ours(**inputs).logits, whole)
    if name != "ministral3":  # whose queries depend on where the padding puts them
        (scored,) = nf4fuse.score(ours, None, [batch["input_ids"][1, 5:].tolist()])
        assert flat[1, 5:].tolist() == scored.logprobs


def test_only_needed_tokens_are_computed_and_shared_ones_once(pair):
    _, ours = pair()
    assert tokens_computed(ours, RIGHT) == (9 + 6, 7 + 6)
    assert tokens_computed(ours, BATCHES["shared"]) == (11 + 4, 11 + 5)
    _, dropping = pair(lora={"lora_dropout": 0.1})
    assert tokens_computed(dropping.train(), BATCHES["shared"])[0] == 11 + 11 + 10 + 4


@pytest.mark.parametrize("name", ["gemma2", "granite", "phi"])
def test_a_temperature_and_a_head_in_chunks(pair, name):
    with mock.patch.multiple(
        "nf4fuse.training.head",
        _CHUNK_LOGITS={True: 1},
        _FEWEST_TOKENS=8,
        _CACHED_LOGITS=300,
        _CACHED_WEIGHTS=5000,
    ):
        assert_like_stock(*pair(name), BATCHES["left"], temperature=0.6)
        assert_like_stock(
            *pair(name, {"targets": ["lm_head", "v_proj"]}), BATCHES["left"], temperature=2.0
        )


@pytest.mark.parametrize("flat", [True, False], ids=["flat", "forward"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_checkpointing_repeats_the_dropout_and_changes_no_bit(pair, name, reentrant, flat):
    def step(seed):
        torch.manual_seed(seed)
        values = (
            token_logprobs(ours, **RIGHT)
            if flat
            else expected_logprobs(ours, **RIGHT, use_cache=False)
        )
        return torch.cat([values.flatten(), gradients_of(ours, values), torch.rand(1)])

    _, ours = pair(name, {"lora_dropout": 0.3})
    ours.train()
    expected = step(0)
    assert not torch.equal(step(1)[:-1], expected[:-1])
    tiny.checkpointing(ours, reentrant)
    with mock.patch.object(Stepwise, "run", autospec=True, side_effect=Stepwise.run) as run:
        assert torch.equal(step(0), expected)
    with_attention = [
        call for call in run.call_args_list if getattr(call.args[1][0], "rotary", None)
    ]
    assert len(with_attention) == 4  # both blocks, twice


def test_recomputation_leaves_out_a_blocks_last_product(pair):
    _, ours = pair()
    tiny.checkpointing(ours.train(), reentrant=False)
    values = token_logprobs(ours, **RIGHT)
    with mock.patch.object(cpu, "run", wraps=cpu.run) as run:
        values.sum().backward()
    assert run.call_count == 2 * 4  # of a block's five ops


def test_with_dropout_losses_are_spread_as_stocks_are(pair):
    stock, ours = (model.train() for model in pair(lora={"lora_dropout": 0.3, "lora_alpha": 32}))
    rows = {name: value[:1].repeat(600, 1) for name, value in RIGHT.items()}
    with torch.no_grad():
        actual, expected = (
            token_logprobs(ours, **rows)[:, 2:9],
            expected_logprobs(stock, **rows)[:, 2:9],
        )
    assert ((actual.mean(0) - expected.mean(0)).abs() < 4 * expected.std(0) / 300**0.5).all()
    assert ((actual.std(0) / expected.std(0) - 1).abs() < 0.2).all()


@pytest.mark.parametrize(
    "backend",
    ["cpu", "reference", pytest.param("triton", marks=[pytest.mark.triton, pytest.mark.slow])],
)
@pytest.mark.parametrize("name", ["qwen3", "mixtral", "gemma2"])
def test_a_float32_model_under_autocast(pair, name, backend, triton_device):
    """As prepare_model_for_kbit_training leaves it."""
    device = triton_device if backend == "triton" else "cpu"
    ours, exact = pair(name, device=device)[1], pair(name)[0]
    for layer in ours.modules():
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype = torch.bfloat16
    batch = {key: value[1:2] for key, value in RIGHT.items()}
    expected = expected_logprobs(exact, **batch)
    wanted = gradients_of(exact, expected)
    with tiny.on_backend(backend), torch.autocast(device, torch.bfloat16):
        actual = token_logprobs(ours, **batch)
        with torch.no_grad():
            assert torch.equal(token_logprobs(ours, **batch), actual)
    with tiny.on_backend(backend):
        error = distance(gradients_of(ours, actual), wanted)
    assert 3 * CLOSE < error < 0.05 if backend == "triton" else error < 3 * CLOSE


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "bloom", "mpt"])
def test_tritons_blocks_have_stocks_gradients_and_their_own_bits(pair, name, triton_device):
    stock, ours = pair(name, device=triton_device)
    batch = {key: value[1:2, :8].to(triton_device) for key, value in BATCHES["left"].items()}
    batch["labels"] = batch["input_ids"]  # so that queries which see no key count too
    with tiny.on_backend("triton"):
        actual, expected = (expected_logprobs(model, **batch) for model in (ours, stock))
        assert distance(gradients_of(ours, actual), gradients_of(stock, expected)) < 3 * CLOSE
        # A folded gate moves a product's columns, on whose places the interpreter's sums depend.
        with torch.no_grad():
            is_same = torch.equal(expected_logprobs(ours, **batch), actual)
        assert is_same or (name == "qwen3" and os.environ.get("TRITON_INTERPRET"))


@pytest.mark.parametrize("function", [token_logprobs, expected_logprobs])
@pytest.mark.parametrize("name", ["qwen3_moe", "gemma2"])
def test_a_second_derivative(pair, name, function):
    def second(model, values):
        firsts = torch.autograd.grad(values.sum(), trained(model), create_graph=True)
        return gradients_of(model, torch.cat([first.flatten() for first in firsts]))

    stock, ours = pair(name, attn_implementation="eager", experts_implementation="eager")
    dense = tiny.dequantized(stock)  # bitsandbytes has none
    batch = BATCHES["shared"]
    assert (
        distance(
            second(ours, function(ours, **batch)), second(dense, expected_logprobs(dense, **batch))
        )
        < 5 * CLOSE
    )


def test_a_batch_with_no_label_gives_zeros_to_every_trained_parameter(pair):
    for model in pair():
        values = token_logprobs(model, RIGHT["input_ids"], torch.full((3, 12), -100))
        assert values.shape == (3, 11) and not values.any()
        assert not gradients_of(model, values).any()
        assert token_logprobs(model, RIGHT["input_ids"][:, :1], RIGHT["labels"][:, :1]).shape == (
            3,
            0,
        )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda batch: batch["labels"].copy_(batch["input_ids"]),
            r"follows padding, as labels\[1, 1\]",
        ),
        (lambda batch: batch["attention_mask"][2, 3].zero_(), "hole"),
        (lambda batch: batch.update(position_ids=torch.arange(12)[None] + 2**21), "position"),
    ],
)
def test_an_unusual_batch_gets_stocks_values_and_one_warning(pair, change, cause):
    stock, ours = pair()
    change(batch := copy.deepcopy(BATCHES["left"]))
    with pytest.warns(FallbackWarning, match=cause):
        assert_like_stock(stock, ours, batch)
    token_logprobs(ours, **batch)


@pytest.mark.parametrize("cause", ["DoraLinearVariant", "has a hook", "dropout"])
def test_what_no_op_computes_falls_back_visibly(pair, cause):
    stock, ours = pair(lora={"use_dora": "Dora" in cause})
    token_logprobs(ours, **RIGHT) if cause == "has a hook" else None
    for model in (stock, ours):
        block = model.get_base_model().model.layers[1]
        if cause == "has a hook":
            block.mlp.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))
        block.train().self_attn.attention_dropout = 1e-9 * (cause == "dropout")
    with tiny.fallbacks() as messages:
        assert_like_stock(stock, ours, RIGHT)
    assert any(cause in message and "calls the model" in message for message in messages)


def test_a_backward_hook_that_comes_later_is_called_by_a_models_own_forward(pair):
    _, ours = pair()
    expected_logprobs(ours, **RIGHT)
    ours.get_base_model().model.layers[1].mlp.register_full_backward_hook(
        hook := mock.Mock(return_value=None)
    )
    expected_logprobs(ours, **RIGHT).sum().backward()
    hook.assert_called_once()


@pytest.mark.parametrize("name", ["gpt2", "bloom", "lfm2", "prompt tuning"])
def test_any_causal_model_is_taken(name):
    model = tiny.dense("llama" if " " in name else name, **tiny.RECURRENT.get(name, {})).eval()
    if name == "prompt tuning":
        peft = pytest.importorskip("peft", reason="needs peft: install nf4fuse[hf]")
        model = peft.get_peft_model(
            model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
    for kind in ("right", "packed"):
        assert_like_stock(model, model, BATCHES[kind], 1e-4, temperature=0.7)


def test_longrope_has_the_table_that_stock_has_for_the_batch(tmp_path):
    factors = {
        "short_factor": [1.0] * 8,
        "long_factor": [9.0] * 8,
        "original_max_position_embeddings": 11,
    }
    rope = {"rope_type": "longrope", "rope_theta": 10.0, "factor": 4.0, **factors}
    stock = tiny.stock(tiny.save_llama(tmp_path, rope_parameters=rope, max_position_embeddings=44))
    nf4fuse.patch(ours := copy.deepcopy(stock))
    for width in (12, 11):
        assert_like_stock(stock, ours, {key: value[:, :width] for key, value in RIGHT.items()})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"input_ids": RIGHT["input_ids"].index_fill(1, torch.tensor(4), 96)},
            ValueError,
            r"input_ids must be from 0 to 95, got 96 at \[0, 4\]",
        ),
        (
            {"labels": RIGHT["labels"].index_fill(1, torch.tensor(11), -1)},
            ValueError,
            r"labels must be from 0 to 95, or -100, got -1 at \[0, 11\]",
        ),
        (
            {"labels": RIGHT["labels"][:, 1:]},
            ValueError,
            r"labels must have the shape .* got \(3, 11\)",
        ),
        ({"labels": RIGHT["labels"].float()}, TypeError, "labels must have dtype"),
        (
            {"input_ids": RIGHT["input_ids"][0]},
            ValueError,
            r"input_ids must have shape .* got \(12,\)",
        ),
        ({"input_ids": [[1, 2]]}, TypeError, "input_ids must be a tensor"),
        ({"attention_mask": 2 * RIGHT["attention_mask"]}, ValueError, "must hold 0 and 1, got 2"),
        ({"position_ids": torch.arange(12)}, ValueError, "position_ids must have the shape"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"model": torch.nn.Linear(1, 1)}, TypeError, "causal language model"),
    ],
)
def test_bad_input_is_named(pair, changes, error, message):
    with pytest.raises(error, match=message):
        token_logprobs(**{"model": pair()[1], **RIGHT, **changes})


def test_overflow_reaches_a_gradient_scaler(pair):
    for scale, is_finite in ((16.0, True), (2.0**30, False)):
        _, ours = pair(dtype=torch.float16)
        assert (
            gradients_of(ours, scale * token_logprobs(ours, **RIGHT)).isfinite().all() == is_finite
        )


def test_a_trained_scaling_gets_its_gradient(pair):
    gradients = []
    with tiny.fallbacks() as messages:
        for model in pair():
            scaling = torch.tensor(1.5, requires_grad=True)
            model.get_base_model().model.layers[0].self_attn.v_proj.scaling["default"] = scaling
            gradients += torch.autograd.grad(token_logprobs(model, **RIGHT).sum(), scaling)
    assert distance(*gradients) < 0.03 and "scaling is a tensor" in messages[0]


def test_an_embedding_keeps_its_own_rule_for_gradients(stock_and_patched):
    stock, ours = stock_and_patched("llama")
    stock.model.embed_tokens.scale_grad_by_freq = ours.model.embed_tokens.scale_grad_by_freq = True
    with pytest.warns(FallbackWarning, match="scale_grad_by_freq"):
        assert_like_stock(stock, ours, BATCHES["shared"])


def test_equal_rows_have_their_own_dropout_in_the_head(pair):
    _, ours = pair(lora={"targets": ["lm_head"], "lora_dropout": 0.5})
    first, second, *_ = token_logprobs(ours.train(), **BATCHES["shared"])
    assert first[-1] != second[-1]


def test_dynamic_rotary_scaling_past_the_context_is_stocks(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 10.0, "factor": 8.0}
    stock = tiny.stock(tiny.save_llama(tmp_path, rope_parameters=rope, max_position_embeddings=8))
    nf4fuse.patch(ours := copy.deepcopy(stock))
    with pytest.warns(FallbackWarning, match="longest row so far"):
        for width in (12, 9, 7):
            assert_like_stock(stock, ours, {key: value[:, :width] for key, value in RIGHT.items()})


def test_vmap_over_a_backward_pass(pair):
    def jacobian(model):
        values = expected_logprobs(model, **RIGHT)[0, 3:5]
        matrix = trained(model)[0]
        row = functools.partial(torch.autograd.grad, values, matrix, retain_graph=True)
        return torch.vmap(row)(torch.eye(2))[0]

    stock, ours = pair(attn_implementation="eager")
    with pytest.warns(FallbackWarning, match="torch.func"):
        assert distance(jacobian(ours), jacobian(tiny.dequantized(stock))) < 3 * CLOSE
