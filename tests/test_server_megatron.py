"""`PUT /api` and the tokenizer's routes."""

import pytest
import torch

import nf4fuse
import tiny
from serving import TOKENIZER, good, serving
from solo import PROMPTS, solo_odds, solo_tokens

TEXTS = ["Hello", "a", "größer 😀", "one, two", "Hello", "x" * 12, "?!", "line\nbreak", "1 2"]
ids_of = TOKENIZER.encode


@pytest.fixture(scope="module")
def model():
    return tiny.loaded(max_position_embeddings=64)


@pytest.fixture(scope="module")
def client(model):
    with serving(model, micro_batch_size=4) as client:
        yield client


@pytest.fixture(scope="module")
def scripted():
    """The client of a model with these continuations."""
    scripts = {"é a": "€xy", "a": ":\n\n\n", "b": "c\nde"}
    pairs = [(ids_of(prompt), ids_of(answer)) for prompt, answer in scripts.items()]
    pairs.append((ids_of("xé")[:2], ids_of("é!<s>")[1:]))
    with serving(tiny.scripted(*pairs)) as client:
        yield client


@pytest.mark.parametrize("is_watched", [False, True], ids=["engine", "transformers"])
@pytest.mark.parametrize("name", ["llama", "bloom"], ids=["rotary", "alibi"])
def test_any_count_of_prompts_gives_solo_results(tmp_path, name, is_watched):
    folder = tiny.save_model(tmp_path, name, vocab_size=tiny.BYTE_VOCABULARY)
    stock, model = tiny.stock(folder), nf4fuse.load(folder, device_map="cpu")
    watch = tiny.watching(model) if is_watched else tiny.counting()
    with watch as seen, serving(model, on_engine=not is_watched, micro_batch_size=4) as client:
        for prompts, ids in ((PROMPTS, PROMPTS), (TEXTS, list(map(ids_of, TEXTS)))):
            whole = [each + solo_tokens(stock, each) for each in ids]
            odds = [solo_odds(stock, each) for each in whole]
            for count in (1, 3, 4, 5, 9):
                assert client.api(prompts[:count])["tokens"] == whole[:count]
                both = client.api(prompts[:count], logprobs=True)
                scored = client.api(prompts[:count], logprobs=True, tokens_to_generate=0)
                assert (both["tokens"], scored["tokens"]) == (whole[:count], ids[:count])
                for i, (logprobs, is_greedy) in enumerate(odds[:count]):
                    assert both["logprobs"][i] == pytest.approx(logprobs, abs=5e-3)
                    assert scored["logprobs"][i] == pytest.approx(logprobs[:-4], abs=5e-3)
                    assert scored["is_max_logprobs"][i] == is_greedy[:-4]
    assert {len(ids) for ids in seen} == {4} if is_watched else set(seen) == {"step"}


def test_text_and_segments_hold_the_prompt_and_the_generation(scripted):
    reply = scripted.api(["é a"], tokens_to_generate=5, model_name="ignored", stop_token=7)
    assert reply["text"] == ["é a€xy"]
    assert reply["segments"] == [["", "é", " ", "a", "", "", "€", "x", "y"]]
    assert reply["logprobs"] is None
    assert scripted.api([ids_of("xé")[:2]], tokens_to_generate=3)["text"] == ["xé!<s>"]


def test_a_seed_gives_the_samples_of_generate(client, model):
    options = {"temperature": 1.5, "top_k": 0, "top_p": 0.9}
    expected = nf4fuse.generate(model, None, PROMPTS, max_new_tokens=4, seed=7, **options)
    tokens = client.api(PROMPTS, random_seed=7, **options)["tokens"]
    assert [each[-4:] for each in tokens] == [each.tokens for each in expected]
    assert client.api(PROMPTS, **options)["tokens"] != client.api(PROMPTS, **options)["tokens"]


def test_a_decayed_top_p_is_greedy(client, model):
    options = {"top_k": 0, "top_p": 1, "top_p_decay": 1e-9, "temperature": 5, "random_seed": 0}
    for tokens in client.api(PROMPTS[:3], **options)["tokens"]:
        assert tokens[-3:] == solo_tokens(model, tokens[:-3], 3)
        assert tokens[-4:] != solo_tokens(model, tokens[:-4])


def test_add_bos_takes_the_place_of_the_tokenizers_start_token(model):
    with serving(model, tiny.byte_tokenizer(adds_start=True)) as client:
        assert client.api(["a"])["tokens"][0][:-4] == [1, *ids_of("a")]
        for prompts in (["", "a"], [[], ids_of("a")]):
            reply = client.api(prompts, add_BOS=True)
            assert [each[:-4] for each in reply["tokens"]] == [[2], [2, *ids_of("a")]]


def test_line_breaks_stop_or_are_prevented(scripted):
    assert scripted.api(["a"])["text"] == ["a:\n\n\n"]
    assert scripted.api(["a"], stop_on_eol=True)["text"] == ["a:\n"]
    assert scripted.api(["a"], stop_on_double_eol=True)["text"] == ["a:\n\n"]
    for options in ({}, {"top_k": 0}, {"beam_width": 2}):
        reply = scripted.api(["a", "a:"], prevent_newline_after_colon=True, **options)
        assert all(text.startswith("a:") and ":\n" not in text for text in reply["text"])


def test_the_options_of_openais_routes_apply(client):
    assert client.api(["a"], logit_bias={ids_of("z")[0]: 100})["text"] == ["azzzz"]


def test_a_stop_token_ends_greedy_text(scripted):
    reply = scripted.api(["b"], stop_token=ids_of("\n")[0])
    assert (reply["text"], reply["tokens"]) == (["bc"], [ids_of("bc\n")])


@pytest.mark.parametrize("is_watched", [False, True], ids=["engine", "transformers"])
def test_one_token_past_the_context_can_be_scored(byte_model, is_watched):
    model, ids = nf4fuse.load(byte_model, device_map="cpu"), list(range(5, 70))
    logprobs, is_greedy = solo_odds(tiny.stock(byte_model), ids)
    scoring = {"tokens_to_generate": 0, "logprobs": True}
    watch = tiny.watching(model) if is_watched else tiny.counting()
    with watch, serving(model, on_engine=not is_watched) as client:
        reply = client.api([ids, ids[:9], ids], **scoring)
        body = {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 1}
        echoed = good(client.post("/v1/completions", json=body))
        assert client.put("/api", json={"prompts": [[*ids, 5]]} | scoring).status_code == 400
        assert client.post("/v1/completions", json=body | {"max_tokens": 1}).status_code == 400
    assert reply["tokens"] == [ids, ids[:9], ids] and reply["is_max_logprobs"][2] == is_greedy
    found = echoed["choices"][0]["logprobs"]["token_logprobs"][1:]
    for each in (reply["logprobs"][0], reply["logprobs"][2], found):
        assert each == pytest.approx(logprobs, abs=5e-3)
    assert (echoed["usage"]["prompt_tokens"], echoed["usage"]["completion_tokens"]) == (65, 0)


def test_beam_search_takes_any_number_of_prompts(client, model):
    end = solo_tokens(model, PROMPTS[0], 2)[-1]
    reply = client.api(PROMPTS[:3], beam_width=2, length_penalty=0.5, stop_token=end)
    options = {"num_beams": 2, "num_return_sequences": 2, "length_penalty": 0.5}
    options |= {"return_dict_in_generate": True, "output_scores": True, "eos_token_id": end}
    for i, prompt in enumerate(PROMPTS[:3]):
        ids = torch.tensor([prompt])
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, **options)
        own = slice(2 * i, 2 * i + 2)
        assert reply["scores"][own] == pytest.approx(out.sequences_scores.tolist(), abs=1e-3)
        for tokens, expected in zip(reply["tokens"][own], out.sequences.tolist(), strict=True):
            assert tokens == expected[: len(tokens)]
    assert list(map(len, reply["segments"])) == list(map(len, reply["tokens"]))
    assert len(reply["text"]) == 6


def test_the_tokenizers_routes(model):
    with serving(model, tiny.byte_tokenizer(adds_start=True), max_prompts=1) as client:
        metadata = good(client.put("/metadata", headers={"content-type": "application/json"}))
        assert metadata == {"vocab_size": 259, "eod_token_id": 2, "max_length": 64}
        texts = ["", " b", "é" * 99]
        plain = good(client.put("/tokenize", json={"prompts": texts, "is_continuation": True}))
        assert plain["tokens"] == list(map(ids_of, texts))
        started = good(client.put("/tokenize", json={"prompts": texts}))
        assert started["tokens"] == [[1, *ids] for ids in plain["tokens"]]
        assert good(client.put("/detokenize", json={"seqs": plain["tokens"]})) == {"text": texts}

        assert good(client.get("/tokenizer_info"))["eos_token"] == "</s>"
        body = {"prompt": "ab", "add_special_tokens": False}
        assert good(client.post("/tokenize", json=body))["tokens"] == ids_of("ab")
        assert good(client.post("/detokenize", json={"tokens": [1]})) == {"prompt": "<s>"}


def test_a_tokenizer_that_adds_a_space_adds_none_to_a_continuation():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    names = ["?", "▁", "a", "b", "▁a", "▁b", "\n"]
    core = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [("▁", "a"), ("▁", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = tiny.transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    with serving(tiny.scripted(([4], [5])), tokenizer) as client:
        body = {"prompts": ["b", " b"]}
        assert good(client.put("/tokenize", json=body))["tokens"] == [[5], [5]]
        body["is_continuation"] = True
        assert good(client.put("/tokenize", json=body))["tokens"] == [[3], [5]]
        reply = client.api(["a"], tokens_to_generate=1)
        assert (reply["text"], reply["segments"]) == (["a b"], [[" a", " b"]])
