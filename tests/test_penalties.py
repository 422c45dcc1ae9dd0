"""Penalties and a model's own settings, against transformers and OpenAI's definition."""

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse.backends.reference.sampler import edited
from nf4fuse.engine.params import Params
from solo import PROMPTS, row, solo_logits
from tiny import transformers


def scores_after(sampling, prompt, tokens, logits):
    """Of a row in slot 1, beside one with no options."""
    own = row(prompt, 99, sampling=sampling)
    for token in tokens:
        own.next_draw(1)
        own.add(token)
    found = edited(logits, [row(prompt, 99).next_draw(0), own.next_draw(1)])
    assert torch.equal(found[0], logits[0].float())
    return found[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("penalty", [0.7, 1.2])
def test_the_repetition_penalty_gives_the_scores_of_transformers(penalty, dtype):
    logits, prompt, tokens = torch.randn(2, 96).to(dtype), PROMPTS[5], [3, 90, 3, PROMPTS[5][0]]
    stock = transformers.RepetitionPenaltyLogitsProcessor(penalty)
    expected = stock(torch.tensor([prompt + tokens]), logits[1:].float())[0]
    found = scores_after(Params(repetition_penalty=penalty), prompt, tokens, logits)
    assert torch.equal(found, expected)


def test_openais_penalties_count_the_new_tokens_alone():
    logits, tokens = torch.randn(2, 96), [3, 90, 3, 3, 7]
    counts = torch.tensor(tokens).bincount(minlength=96)
    found = scores_after(
        Params(presence_penalty=-0.5, frequency_penalty=0.3), [7, 8], tokens, logits
    )
    torch.testing.assert_close(found, logits[1] - counts * 0.3 - (counts > 0) * -0.5)


@pytest.mark.parametrize("is_patched", [True, False], ids=["engine", "transformers"])
def test_greedy_tokens_are_those_of_transformers(stock_and_patched, is_patched):
    stock, ours = stock_and_patched("llama")
    options = {"max_new_tokens": 24, "repetition_penalty": 1.5}
    found = nf4fuse.generate(ours if is_patched else stock, None, PROMPTS[:3], **options)
    for prompt, completion in zip(PROMPTS, found, strict=False):
        ids = torch.tensor([prompt])
        expected = stock.generate(ids, attention_mask=torch.ones_like(ids), **options)
        assert prompt + completion.tokens == expected[0].tolist()


def test_drafts_and_the_screen_change_no_penalized_token(stock_and_patched):
    stock, ours = map(tiny.looping, stock_and_patched("llama"))
    tokens = [5, 9]
    for _ in range(60):
        counts = torch.tensor(tokens[2:], dtype=torch.int64).bincount(minlength=96)
        tokens.append(int((solo_logits(stock, tokens)[-1] - 2 * counts).argmax()))
    with tiny.counting() as calls:
        (found,) = nf4fuse.generate(ours, None, [[5, 9]], max_new_tokens=60, frequency_penalty=2)
    assert found.tokens == tokens[2:] and len(set(found.tokens)) > 2 and len(calls) < 50


def test_the_generation_config_fills_in_what_is_left_out():
    model = tiny.dense()

    def made(**options):
        found = nf4fuse.generate(model, None, PROMPTS[:2], max_new_tokens=12, seed=0, **options)
        return [each.tokens for each in found]

    own, plain = {"temperature": 2.0, "top_k": 5, "repetition_penalty": 0.5}, made()
    vars(model.generation_config).update(own)
    assert made() == plain
    assert made(generation_config=True) == made(repetition_penalty=0.5) != plain
    model.generation_config.do_sample = True
    assert made(generation_config=True) == made(**own)
    assert made(generation_config=True, temperature=0.0, repetition_penalty=1.0) == plain
    model.generation_config.no_repeat_ngram_size, model.generation_config.min_p = 3, 2
    with (
        pytest.warns(UserWarning, match="sets no_repeat_ngram_size, which nf4fuse ignores"),
        pytest.raises(ValueError, match="in the model's generation_config, min_p must be"),
    ):
        made(generation_config=True)
