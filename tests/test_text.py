"""From tokens to text."""

import random
from unittest import mock

import pytest

from nf4fuse.engine.text import Text
from tiny import byte_tokenizer, transformers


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
