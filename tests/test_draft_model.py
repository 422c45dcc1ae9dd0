"""A draft model: what it may spend, what is refused, and the commands."""

import copy
import itertools
import json
from unittest import mock

import pytest
import torch

import tiny
from drafting import near, reading, ticking
from nf4fuse import FallbackWarning, generate, load
from nf4fuse.cli import main
from nf4fuse.engine.draft_model import checked_draft_model
from solo import PROMPTS, scheduler_of

# isort: split
from nf4fuse.engine.paged import guesser  # after tiny, which skips without transformers

SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 3}


@pytest.fixture
def model(stock_and_patched):
    return stock_and_patched("llama")[1]


def cost_of(steps, guesses, guess_cost=0.1):
    """In steps of one token, as the engine itself reckons."""
    return sum(0.8 + 0.2 * n for n in steps) + sum(guess_cost * (0.8 + 0.2 * n) for n in guesses)


@pytest.mark.parametrize("options", [{}, SAMPLED, {"repetition_penalty": 1.3}], ids=str)
def test_a_good_one_spares_steps(model, options):
    options = options | {"max_new_tokens": 100}
    expected = generate(model, None, PROMPTS[:1], draft_tokens=0, **options)
    with ticking(), reading() as steps:
        assert generate(model, None, PROMPTS[:1], draft_model=model, **options) == expected
    assert len(steps) < 55


@pytest.mark.parametrize("guess_cost", [0.05, 0.2, 3])
@pytest.mark.parametrize("prompt", [[5, 6], [5, 6, 7] * 100], ids=["short", "long"])
def test_a_bad_one_costs_at_most_a_twentieth(model, prompt, guess_cost):
    bad = near(model, 10)
    options = {"max_new_tokens": 200, "temperature": 0.3, "seed": 0, "max_length": 512}
    with reading() as plain:
        expected = generate(model, None, [prompt], **options)
    with ticking(guess_cost), reading() as steps, reading(guesser) as guesses:
        assert generate(model, None, [prompt], draft_model=bad, **options) == expected
    assert guesses or guess_cost > 0.2
    assert cost_of(steps, guesses, guess_cost) < 1.05 * cost_of(plain, [])


def test_one_that_was_bad_is_tried_again(model):
    draft = near(model, 0)
    head = draft.lm_head.weight.data
    head.neg_()
    numbers = itertools.count()
    guess = guesser.Guesser._guess

    def mended_later(*arguments):
        if next(numbers) == 8:
            head.neg_()
        return guess(*arguments)

    with (
        ticking(),
        reading() as steps,
        mock.patch.object(guesser.Guesser, "_guess", mended_later),
        mock.patch("nf4fuse.engine.paged.screen._has_plain_head", return_value=False),
    ):
        generate(
            model, None, [[5]], max_new_tokens=400, max_length=512, draft_model=draft, **SAMPLED
        )
    assert sum(steps[-10:]) > 20


@pytest.mark.parametrize("most", [0, 2])
def test_draft_tokens_limits_it(model, most):
    with ticking(), reading() as steps, reading(guesser) as guesses:
        generate(model, None, [[5]], draft_model=model, draft_tokens=most)
    assert max(steps) == 1 + most and bool(guesses) == bool(most)


def test_a_full_batch_makes_no_guesses(model):
    with ticking(), reading(guesser) as guesses:
        generate(
            model, None, [[n] for n in range(40)], max_new_tokens=8, draft_model=model, **SAMPLED
        )
    assert not guesses


def test_one_with_a_shorter_context_sees_the_end_of_a_row(model):
    draft = near(model, 0)
    draft.config.max_position_embeddings = 40
    prompts = [[5, 6, 7] * 20]
    with ticking(), reading(guesser) as guesses:
        made = generate(model, None, prompts, draft_model=draft, **SAMPLED)
    assert made == generate(model, None, prompts, **SAMPLED)
    assert max(guesses) == 20


def test_one_whose_logits_are_not_finite_harms_no_row(model):
    draft = near(model, 0)
    draft.lm_head.weight.data.fill_(torch.nan)
    with ticking():
        assert generate(model, None, PROMPTS[:2], draft_model=draft) == generate(
            model, None, PROMPTS[:2]
        )


@pytest.mark.parametrize("sizes", [(201, 200), (200, 201)], ids=["narrower", "wider"])
def test_vocabularies_that_are_padded_differently(tmp_path, sizes):
    model, draft = (load(tiny.save_model(tmp_path / str(n), "llama", vocab_size=n)) for n in sizes)
    for each in (model, draft):
        each.lm_head.weight.data[200:] *= 50
    prompts, options = [[5, len(model.lm_head.weight) - 1]], SAMPLED | {"max_new_tokens": 20}
    with ticking(), reading(guesser) as guesses:
        made = generate(model, None, prompts, draft_model=draft, **options)
    assert guesses and made == generate(model, None, prompts, **options)


@pytest.fixture
def foreign(byte_model, tmp_path):
    """The byte model, with two of its tokenizer's ids swapped."""
    load(byte_model).save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "tokenizer.json").read_text())
    ids = settings["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    return tmp_path


@pytest.mark.parametrize("tokenizer", [tiny.byte_tokenizer, lambda: None], ids=["given", "its own"])
def test_another_tokenizer_is_refused_by_name(byte_model, foreign, tokenizer):
    message = rf"draft model {foreign} must have the model's tokenizer, but its id \d+ is 'b'"
    with pytest.raises(ValueError, match=message):
        generate(load(byte_model), tokenizer(), [[5]], draft_model=load(foreign))


def test_without_a_tokenizer_another_size_is_refused(byte_model, model):
    with pytest.raises(ValueError, match="must have the model's tokenizer, but it has 96 tokens"):
        generate(load(byte_model), None, [[5]], draft_model=model)


def test_a_name_is_no_model(model):
    with pytest.raises(TypeError, match=r"draft_model must be a model from nf4fuse\.load, got str"):
        generate(model, None, [[5]], draft_model="small")


@pytest.mark.parametrize("role", ["model", "draft"])
def test_without_the_engine_it_is_left_out_with_a_warning(stock_and_patched, role):
    stock, ours = stock_and_patched("llama")
    model, draft = (stock, ours) if role == "model" else (ours, stock)
    with pytest.warns(FallbackWarning, match="without the draft model.*not patched"):
        made = generate(model, None, [[5]], max_new_tokens=4, draft_model=draft)
    assert made == generate(model, None, [[5]], max_new_tokens=4)


@pytest.mark.parametrize(
    ("error", "cause"),
    [(torch.OutOfMemoryError, "no memory for it"), (KeyError, "failed .KeyError")],
)
@pytest.mark.parametrize("method", ["reserve", "_guess"])
def test_if_it_fails_the_rows_go_on(model, method, error, cause):
    with (
        ticking(),
        mock.patch.object(guesser.Guesser, method, side_effect=error),
        pytest.warns(FallbackWarning, match=cause),
    ):
        made = generate(model, None, [[5]], draft_model=model, **SAMPLED)
    assert made == generate(model, None, [[5]], **SAMPLED)


def test_a_cache_limit_that_only_the_model_fits(model, tmp_path):
    draft = load(tiny.save_model(tmp_path, "llama", num_hidden_layers=3))
    options = {"max_cache_bytes": scheduler_of(model).runner.cache.layout.page_bytes}
    with pytest.warns(FallbackWarning, match="no memory for it"):
        made = generate(model, None, [[5]], draft_model=draft, **options)
    assert made == generate(model, None, [[5]], **options)


def test_a_tokenizer_that_is_no_key_and_lists_no_added_tokens(byte_model):
    class Bare(type(tiny.byte_tokenizer())):
        __hash__ = None

    tokenizer, model = copy.copy(tiny.byte_tokenizer()), load(byte_model)
    tokenizer.__class__ = Bare
    refusal = mock.Mock(side_effect=NotImplementedError)  # a method, as in Mistral's own
    with mock.patch.object(Bare, "added_tokens_decoder", refusal):
        assert checked_draft_model(model, tokenizer).module is model


def test_it_ignores_torchs_default_device(model):
    expected = generate(model, None, [[5]], **SAMPLED)
    with ticking(), torch.device("meta"):
        assert generate(model, None, [[5]], draft_model=model, **SAMPLED) == expected


def test_a_job_gives_the_same_rows(byte_model, foreign, capfd):
    command = ["generate", str(byte_model), "--prompt", "ab", "--temperature", "1", "--seed", "1"]
    command += ["--max-new-tokens", "30"]
    assert main(command) == 0
    expected = capfd.readouterr().out
    with ticking(), reading(guesser) as guesses:
        assert main([*command, "--draft-model", str(byte_model)]) == 0
    assert guesses and capfd.readouterr().out == expected
    assert main([*command, "--draft-model", str(foreign)]) == 1
    assert f"error: the draft model {foreign} must have" in capfd.readouterr().err


def test_the_server_gives_the_same_answers(byte_model):
    from nf4fuse.engine.model import Model
    from serving import serving

    model, request = load(byte_model), {"prompt": ["ab", "c"], "max_tokens": 40, "seed": 1}
    with serving(model) as client:
        expected = client.post("/v1/completions", json=request).json()["choices"]
    with ticking(), reading(guesser) as guesses, serving(model, draft_model=Model(model)) as client:
        assert client.post("/v1/completions", json=request).json()["choices"] == expected
    assert guesses


@pytest.mark.triton
@pytest.mark.slow
def test_on_the_triton_kernels(stock_and_patched, triton_device):
    _, model = stock_and_patched("llama", triton_device)
    options = SAMPLED | {"max_new_tokens": 8, "max_length": 256}
    with tiny.on_backend("reference"):
        expected = generate(model, None, [[5, 6]], **options)
    with tiny.on_backend("triton"), ticking(0.01), reading() as steps:
        assert generate(model, None, [[5, 6]], draft_model=model, **options) == expected
    assert len(steps) < 8
