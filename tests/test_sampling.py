"""From logits to a token, and from tokens to text."""

import dataclasses
import random
from unittest import mock

import pytest
import torch

from nf4fuse.engine.params import Params
from nf4fuse.engine.sampler import Sampler, draw, lowest_kept
from nf4fuse.engine.text import Text
from tiny import byte_tokenizer, transformers


def stock_probabilities(logits, sampling):
    scores = logits[None].double() / sampling.temperature
    if sampling.top_k:
        scores = transformers.TopKLogitsWarper(sampling.top_k)(None, scores)
    return transformers.TopPLogitsWarper(sampling.top_p)(None, scores)[0].softmax(0)


@pytest.mark.parametrize(
    "sampling",
    [Params(1.0), Params(0.5, 3), Params(2.0, 0, 0.7), Params(1.0, 5, 0.8)],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(sampling):
    logits, count = torch.randn(8), 2000
    expected = stock_probabilities(logits, sampling)
    # Half are steps of one prompt, and half the first steps of many.
    samplers = [Sampler(sampling, 0)] * 1000 + [
        Sampler(dataclasses.replace(sampling, seed=1), i) for i in range(1000)
    ]
    found = draw(samplers, logits.expand(count, 8)).bincount(minlength=8) / count
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.99])
@pytest.mark.parametrize("top_k", [0, 300, 5000])
def test_the_kept_tokens_are_those_of_transformers(top_k, top_p):
    logits, sampling = torch.randn(1000).double(), Params(1.0, top_k, top_p)
    kept = logits >= lowest_kept(logits[None], top_k, top_p)[0]
    assert torch.equal(kept, stock_probabilities(logits, sampling) > 0)


def test_a_tiny_temperature_is_greedy():
    logits = torch.tensor([1e4, -torch.inf, 3e4, 0.0])
    assert draw([Sampler(Params(1e-300), 0)], logits[None]) == 2


def sentencepiece_like():
    """It drops a text's first space, and spells rare characters in bytes."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {name: i for i, name in enumerate(names)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
def test_streamed_text_is_the_start_of_the_whole(make):
    tokenizer = make()
    for seed in range(200):
        rng = random.Random(seed)
        prompt = rng.choice(["b", "b語"])
        text = rng.choice(" é") + "".join(rng.choices("ab .é語😀\n", k=12))
        stops = ["".join(rng.choices("ab é語", k=rng.randint(1, 3))) for _ in range(seed % 3)]
        ids, split = tokenizer(prompt + text).input_ids, len(tokenizer(prompt).input_ids)
        stream, shown = Text(tokenizer, ids[:split], stops), []
        for token in ids[split:]:
            stream.add(token)
            shown.append(stream.certain)
            if stream.has_stopped:
                break
        ends = sorted((at + len(stop), at) for stop in stops if (at := text.find(stop)) >= 0)
        assert (stream.whole, stream.has_stopped) == (
            text[: ends[0][1]] if ends else text,
            bool(ends),
        )
        assert all(stream.whole.startswith(start) for start in shown), seed
        assert stops or shown[-1] == text


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
def test_a_character_that_is_cut_short_is_replaced_but_never_streamed(make):
    tokenizer = make()
    ids = tokenizer("語語é語").input_ids
    stream = Text(tokenizer, ids[:-5], ())
    for token in ids[-5:-2]:
        stream.add(token)
    assert (stream.certain, stream.whole) == ("é", "é\ufffd")


@pytest.mark.parametrize(
    ("stops", "text"),
    [([], "abuc"), (["<s>"], "a"), (["<s>u"], "a<s>b"), (["b<s>"], "a<s>"), (["s>", "bu"], "a")],
)
def test_special_tokens_show_only_where_a_stop_string_has_them(stops, text):
    tokenizer = byte_tokenizer()
    stream = Text(tokenizer, [5], stops)
    for token in tokenizer("a<s><pad>b<s>uc").input_ids:
        if not stream.has_stopped:
            stream.add(token)
    assert (stream.whole, stream.has_stopped) == (text, bool(stops))


def text_of(tokenizer, ids):
    stream = Text(tokenizer, tokenizer("b").input_ids, ())
    for token in ids:
        stream.add(token)
    return stream


def test_any_bytes_give_the_tokenizers_own_text():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    rng, letters = random.Random(0), bytes_to_unicode()
    data = "ab é語😀\ufffd".encode() + b"\xff\xed\xa0"
    pieces = {data[start : start + size] for start in range(len(data)) for size in (1, 2, 3)}
    names = ["".join(map(letters.get, piece)) for piece in sorted(pieces)]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    for _ in range(300):
        ids = rng.choices(range(len(names)), k=12)
        assert text_of(tokenizer, ids).whole == tokenizer.decode(ids), ids


def test_sentencepiece_keeps_its_replacement_characters_and_its_spaces():
    tokenizer, text = sentencepiece_like(), " \ufffd\ufffd\ufffd語 a\n😀"
    ids = tokenizer(text[1:]).input_ids
    assert text_of(tokenizer, ids).whole == text
    assert text_of(tokenizer, ids[:-1]).whole == " " + tokenizer.decode(ids[:-4]) + "\ufffd" * 3


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
def test_half_characters_without_end_are_not_decoded_again_and_again(make):
    tokenizer = make()
    half = tokenizer("é").input_ids[-2]
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        stream = text_of(tokenizer, [half] * 500)
    assert (stream.whole, list(stream.offsets)) == ("\ufffd" * 500, list(range(500)))
    assert sum(len(call.args[0]) for call in decode.call_args_list) < 10 * 500


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_like])
def test_an_id_that_the_tokenizer_lacks_changes_no_text(make):
    tokenizer = make()
    ids = tokenizer("a 語 a").input_ids
    padded = [each for token in ids for each in (token, len(tokenizer) + 3)]
    assert text_of(tokenizer, padded).whole == text_of(tokenizer, ids).whole


def test_a_finished_row_frees_its_generator():
    sampler = Sampler(Params(1.0), 0)
    draw([sampler], torch.zeros(1, 4))
    sampler.finish()
    assert not any(isinstance(value, torch.Generator) for value in vars(sampler).values())
