"""Every family, patched, against the same quantized model unpatched."""

import inspect
import pickle

import pytest
import torch

from nf4fuse import FallbackWarning, generate, patch, token_logprobs, unpatch
from nf4fuse.hf.families.registry import FAMILIES
from tiny import (
    CLOSE,
    CONFIGS,
    MASK,
    OLD_CODE,
    TOKENS,
    attentions,
    counting,
    distance,
    fallbacks,
    logits,
    mostly_slow,
    on_backend,
    padded_logits,
    save_model,
    stock,
    transformers,
)

EAGER = {"attn_implementation": "eager"}
every_family = pytest.mark.parametrize("name", CONFIGS)


def test_every_family_has_a_model():
    tested = {name.split("-")[0].removesuffix("_text") for name in CONFIGS}
    assert tested == {family.folder for family in FAMILIES if family.text_class}
    assert len(tested) == 27


@pytest.mark.parametrize("options", [{}, EAGER], ids=["default", "eager"])
@every_family
def test_prefill_and_cached_decode(stock_and_patched, name, options):
    theirs, ours = stock_and_patched(name, **options)
    with counting() as calls:
        for mask in (None, MASK):  # with the padding's own logits
            assert distance(*(logits(m, attention_mask=mask) for m in (ours, theirs))) < CLOSE
        assert distance(padded_logits(ours), padded_logits(theirs)) < CLOSE
    assert calls.count("qkv") == calls.count("attention") == attentions(ours) * 5


@every_family
def test_a_padded_row_has_its_solo_logits(stock_and_patched, name):
    _, ours = stock_and_patched(name)
    assert distance(padded_logits(ours)[:5], logits(ours, TOKENS[:1, 3:])[0]) < CLOSE


@mostly_slow()
def test_a_static_cache(stock_and_patched, name):
    theirs, ours = stock_and_patched(name)
    if name.endswith("alibi"):
        pytest.skip("stock Falcon cannot combine ALiBi with a static cache")
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    for mask in (MASK, torch.ones_like(MASK)):  # with no padding, prefill gets no mask
        expected = theirs.generate(TOKENS, attention_mask=mask, **options).logits
        with counting() as calls:
            out = ours.generate(
                TOKENS, attention_mask=mask, cache_implementation="static", **options
            )
        assert distance(torch.stack(out.logits), torch.stack(expected)) < CLOSE
        assert calls.count("attention") == attentions(ours) * 6


@every_family
def test_attention_weights_and_hidden_states(stock_and_patched, name):
    outputs = {"output_attentions": True, "output_hidden_states": True}
    theirs, ours = stock_and_patched(name, **EAGER)
    with torch.no_grad():
        expected, actual = theirs(TOKENS, **outputs), ours(TOKENS, **outputs)
    for field in ("attentions", "hidden_states"):
        assert distance(torch.stack(actual[field]), torch.stack(expected[field])) < 2 * CLOSE


@pytest.mark.parametrize("options", [{}, EAGER], ids=["default", "eager"])
@mostly_slow()
def test_gradients(stock_and_patched, name, options):
    def gradients(model):
        # With the usual labels, the last padding token's prediction counts.
        model(
            TOKENS, attention_mask=MASK, labels=TOKENS.masked_fill(MASK == 0, -100)
        ).loss.backward()
        # In NF4, experts are frozen.
        named = model.named_parameters()
        return [each.grad for name, each in named if each.requires_grad and "experts" not in name]

    theirs, ours = (
        torch.cat([g.flatten() for g in gradients(m)]) for m in stock_and_patched(name, **options)
    )
    assert distance(ours, theirs) < (0.05 if "clip" in name else 3 * CLOSE)  # a clip's is a step


@mostly_slow()
def test_pickle_and_unpatch(stock_and_patched, name):
    theirs, ours = stock_and_patched(name)
    copied = pickle.loads(pickle.dumps(ours))
    assert torch.equal(logits(copied), logits(ours))
    for a, b in zip(ours.modules(), theirs.modules(), strict=True):
        if type(b).__name__.endswith("Attention"):
            assert inspect.signature(a.forward) == inspect.signature(b.forward)
    unpatch(copied)
    kinds = [getattr(module, "float_class", type(module)) for module in copied.modules()]
    assert kinds == list(map(type, theirs.modules()))


@pytest.mark.parametrize(
    "name", ["qwen3", "gemma2", "phi-layernorm", "gptj", "bloom", "mpt", "olmo2"]
)
def test_bfloat16_errs_at_most_twice_as_much_as_stock(stock_and_patched, name):
    exact = padded_logits(stock_and_patched(name)[0])
    theirs, ours = map(padded_logits, stock_and_patched(name, dtype=torch.bfloat16))
    assert ours.dtype is torch.bfloat16
    assert distance(ours, exact) < 2 * distance(theirs, exact)


@pytest.mark.triton
@every_family
@pytest.mark.slow
def test_on_the_triton_kernels(stock_and_patched, triton_device, name):
    if triton_device == "cpu" and name not in ("qwen3", "mpt-clip", "olmoe"):
        pytest.skip("too slow to interpret for every family")
    theirs, ours = stock_and_patched(name, triton_device)
    steps = (5, 2, 1) if triton_device == "cuda" else (4, 1)
    with on_backend("triton"):
        assert (
            distance(padded_logits(ours, steps=steps), padded_logits(theirs, steps=steps)) < CLOSE
        )


@pytest.mark.parametrize("name", ["gptj", "falcon"])
def test_older_code_is_skipped_with_a_reason(tmp_path, name):
    if name not in OLD_CODE:
        pytest.skip("needs an older transformers")
    model = stock(save_model(tmp_path, name))
    ids = torch.tensor([[5, 9, 2, 7]])
    logprobs = token_logprobs(model, ids, ids)
    (completion,) = generate(model, None, ids.tolist(), max_new_tokens=3)
    expected, report = padded_logits(model), patch(model)
    assert report.fused == [] and report.linears
    assert all("version of transformers" in reason for reason in report.skipped.values())
    assert distance(padded_logits(model), expected) < CLOSE
    with fallbacks():
        assert distance(token_logprobs(model, ids, ids), logprobs) < CLOSE
        assert generate(model, None, ids.tolist(), max_new_tokens=3)[0].tokens == completion.tokens


def test_gemma2s_softcap_is_never_dropped_unless_stock_drops_it(stock_and_patched):
    def outcome(model):
        model.config._attn_implementation = "sdpa"
        try:
            return logits(model)
        except ValueError as error:
            return str(error)

    theirs, ours = map(outcome, stock_and_patched("gemma2"))
    assert ours == theirs if isinstance(theirs, str) else distance(ours, theirs) < CLOSE


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_neox"])
def test_another_attention_function_gets_what_stock_gives_it(stock_and_patched, name):
    seen = []

    def custom(module, q, k, v, mask, **keywords):
        seen.append({key: value for key, value in keywords.items() if not torch.is_tensor(value)})
        return (q + (k * v).mean((1, 2), keepdim=True)).transpose(1, 2), None

    transformers.AttentionInterface.register("custom", custom)
    theirs, ours = stock_and_patched(name)
    for model in (theirs, ours):
        model.set_attn_implementation("custom")
    with counting() as calls:
        assert distance(logits(ours), logits(theirs)) < CLOSE
    assert seen[:2] == seen[2:]
    assert (calls.count("qkv"), calls.count("attention")) == (2, 0)


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_attention_dropout_draws_what_stock_draws(tmp_path, name, recwarn):
    def draw(model):
        torch.manual_seed(3)
        return logits(model.train())

    model = stock(save_model(tmp_path, name, attention_dropout=0.3))
    expected = draw(model)
    patch(model.eval(), strict=True)
    assert distance(draw(model), expected) < CLOSE < distance(logits(model.eval()), expected)
    assert "dropout" in str(recwarn.pop(FallbackWarning).message)


def test_a_watched_norm_is_still_called(stock_and_patched):
    theirs, ours = stock_and_patched("qwen3")
    for model in (theirs, ours):
        model.model.layers[0].self_attn.k_norm.register_forward_hook(lambda _, x, y: -y)
    with pytest.warns(FallbackWarning, match="k_norm has a hook"):
        assert distance(padded_logits(ours), padded_logits(theirs)) < CLOSE


@pytest.mark.parametrize("how", ["hook", "training"])
def test_blooms_dropout_is_still_called(tmp_path, how):
    def draw(model):
        torch.manual_seed(3)
        return logits(model)

    model = stock(save_model(tmp_path, "bloom", attention_dropout=0.5))
    dropout = model.transformer.h[0].self_attention.attention_dropout
    patch(model, strict=True)
    dropout.train() if how == "training" else dropout.register_forward_hook(lambda _, x, y: y * 0)
    with pytest.warns(FallbackWarning, match="dropout"):
        ours = draw(model)
    unpatch(model)
    assert distance(ours, draw(model)) < CLOSE


def test_a_replaced_eager_function_is_called(stock_and_patched, monkeypatch):
    theirs, ours = stock_and_patched("llama", **EAGER)
    eager = ours.model.layers[0].self_attn.home.eager_attention_forward
    name = f"{eager.__module__}.eager_attention_forward"
    monkeypatch.setattr(name, lambda m, q, *rest, **keywords: eager(m, q / 2, *rest, **keywords))
    assert distance(logits(ours), logits(theirs)) < CLOSE
