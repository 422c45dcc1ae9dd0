"""OpenAI's routes, through the clients that people use."""

import contextlib
import json
import math

import pytest

import nf4fuse
import tiny
from serving import TOKENIZER, good, serving
from solo import PROMPTS, solo_logits, solo_odds, solo_tokens

openai = pytest.importorskip("openai", reason="needs openai: install nf4fuse[dev]")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # its client says so of completions
ids_of = TOKENIZER.encode
MESSAGES = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "é?"}]


@pytest.fixture(scope="module")
def model():
    model = tiny.loaded(max_position_embeddings=64)
    model.generation_config.eos_token_id = 2
    return model


@contextlib.contextmanager
def clients(model):
    with (
        serving(model, micro_batch_size=4, api_key="sesame") as plain,
        openai.OpenAI(base_url=f"{plain.base_url}/v1", api_key="sesame", max_retries=0) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(model):
    with clients(model) as client:
        yield client


@pytest.fixture(scope="module")
def scripted():
    """The client of a model with these answers."""
    scripts = {"a": "b€cd😀exyz", "éa": "</s>", "<s>system:Hi<s>user:é?<s>assistant:": "b€cd"}
    pairs = [(ids_of(prompt), ids_of(answer)) for prompt, answer in scripts.items()]
    with clients(tiny.scripted(*pairs, eos_token_id=2)) as client:
        yield client


def complete(client, prompt, **options):
    return client.completions.create(model="any", prompt=prompt, **{"temperature": 0} | options)


def chat(client, messages=MESSAGES, **options):
    return client.chat.completions.create(model="any", messages=messages, temperature=0, **options)


def test_models(client):
    assert [each.id for each in client.models.list()] == [client.models.retrieve("a/b").id]
    with pytest.raises(openai.AuthenticationError, match="API key"):
        client.with_options(api_key="sesam").models.list()


@pytest.mark.parametrize("prompt", ["ab", ["ab"], ids_of("ab"), [ids_of("ab")]], ids=str)
def test_each_form_of_a_prompt(client, model, prompt):
    (expected,) = nf4fuse.generate(model, TOKENIZER, ["ab"], max_new_tokens=16)
    reply = complete(client, prompt, frequency_penalty=0, logit_bias={}, best_of=1, user="u")
    assert [(c.text, c.finish_reason) for c in reply.choices] == [(expected.text, "length")]
    assert reply.usage.to_dict() == {
        "prompt_tokens": 2,
        "completion_tokens": 16,
        "total_tokens": 18,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_n_samples_of_each_prompt_follow_the_seed(client, model):
    reply = complete(client, PROMPTS[:2], n=3, temperature=1, seed=5, max_tokens=6)
    prompts = [PROMPTS[0]] * 3 + [PROMPTS[1]] * 3
    expected = nf4fuse.generate(model, TOKENIZER, prompts, max_new_tokens=6, temperature=1, seed=5)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(e.text for e in expected))
    assert len({c.text for c in reply.choices}) == 6
    assert reply.usage.prompt_tokens == 6


@pytest.mark.parametrize("new", [0, 1, 3])
def test_echo_has_an_entry_for_every_token(client, model, new):
    prompt = PROMPTS[3] + solo_tokens(model, PROMPTS[3], 5)  # among them, bytes that read alike
    (choice,) = complete(client, prompt, echo=True, logprobs=20, max_tokens=new).choices
    tokens, found = prompt + solo_tokens(model, prompt, new), choice.logprobs
    logprobs, is_greedy = solo_odds(model, tokens)
    assert found.token_logprobs == [None, *(pytest.approx(each, abs=1e-3) for each in logprobs)]
    assert found.top_logprobs[0] is None
    best = [max(top.values()) for top in found.top_logprobs[1:]]
    assert [a == b for a, b in zip(found.token_logprobs[1:], best, strict=True)] == is_greedy
    expected = solo_logits(model, tokens)[:-1].log_softmax(1).amax(1).tolist()
    assert best == pytest.approx(expected, abs=1e-3)
    assert len(found.tokens) == len(found.text_offset) == len(tokens)


def test_a_chat_also_ends_at_the_tokenizers_end_token():
    tokenizer = tiny.byte_tokenizer()
    tokenizer.eos_token = "!"
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    with serving(tiny.scripted((prompt, ids_of("xy!zw"))), tokenizer) as client:
        options = {"temperature": 0, "max_tokens": 5}
        chatted = good(client.post("/v1/chat/completions", json={"messages": MESSAGES} | options))
        completed = good(client.post("/v1/completions", json={"prompt": prompt} | options))
    assert chatted["choices"][0]["message"]["content"] == "xy"
    assert completed["choices"][0]["finish_reason"] == "length"


def test_an_end_token_has_its_entry_too(scripted):
    (choice,) = complete(scripted, "éa", echo=True, logprobs=1, max_tokens=1).choices
    assert (choice.text, choice.finish_reason) == ("éa", "stop")
    assert choice.logprobs.tokens[2:] == ["a", "</s>"]
    assert choice.logprobs.text_offset == [0, 0, 1, 2]


@pytest.mark.parametrize("extra", [{}, {"logprobs": 2}, {"logprobs": 0, "echo": True}], ids=str)
@pytest.mark.parametrize(
    ("stop", "text"),
    [([], "b€cd😀e"), ("d😀", "b€c"), (["€cX", "e"], "b€cd😀"), (["", "😀eZ"], "b€cd😀e")],
)
def test_a_stream_adds_up_to_the_whole_reply(scripted, stop, text, extra):
    options = {"stop": stop, "max_tokens": 11, "n": 2} | extra
    whole = complete(scripted, "a", **options)
    usage = {"include_usage": True}
    *chunks, last = complete(scripted, "a", stream=True, stream_options=usage, **options)
    assert last.usage == whole.usage
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text == "a" * ("echo" in extra) + text
        *running, ended = [part.finish_reason for part in parts]
        assert (set(running), ended) == ({None}, choice.finish_reason)
        for field in ("tokens", "text_offset", "token_logprobs") if extra else ():
            joined = [entry for part in parts for entry in getattr(part.logprobs, field)]
            assert joined == getattr(choice.logprobs, field)


def test_a_chat_goes_through_the_template_and_on_to_the_contexts_end(client, model):
    prompt = ids_of("<s>system:Hi<s>user:é?<s>assistant:")
    (expected,) = nf4fuse.generate(model, TOKENIZER, [prompt], max_new_tokens=64 - len(prompt))
    parts = [{"type": "text", "text": "é?"}]
    reply = chat(
        client, [{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}]
    )
    assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": expected.text}
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), 64)
    assert chat(client, [*MESSAGES, reply.choices[0].message.model_copy(update={"content": "a"})])


def test_a_chat_streams(scripted):
    options = {"max_completion_tokens": 9, "stop": "cd", "logprobs": True, "top_logprobs": 2}
    (whole,) = chat(scripted, **options).choices
    with scripted.chat.completions.stream(
        model="any", messages=MESSAGES, temperature=0, **options
    ) as stream:
        texts = [event.delta for event in stream if event.type == "content.delta"]
        (joined,) = stream.get_final_completion().choices
    assert texts[:2] == ["b", "€"]
    assert (joined.message.role, joined.message.content) == ("assistant", "b€")
    assert (whole.message.content, whole.finish_reason) == ("b€", "stop")
    first = whole.logprobs.content[0]
    assert (first.token, first.bytes, len(first.top_logprobs)) == ("b", [98], 2)
    assert [each.logprob for each in joined.logprobs.content[-5:]] == [
        each.logprob for each in whole.logprobs.content[-5:]
    ]


@pytest.mark.parametrize("shares", [True, False])
def test_replies_and_metrics_count_the_cached_tokens(byte_model, shares):
    def cached(prompt, **options):
        body = {"prompt": prompt, "max_tokens": 2} | options
        usage = good(client.post("/v1/completions", json=body))["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    model = nf4fuse.load(byte_model, max_position_embeddings=256)
    with serving(model, shares_prefixes=shares) as client:
        assert [cached("a" * 200), cached("a" * 195 + "bbbbb")] == [0, 128 * shares]
        client.wait_for(cached_tokens_total=128 * shares, cached_share=128 * shares / 400)
        assert cached("c" * 200, n=3) == 0  # its samples share it, and it is read once


def test_drafts_and_prefixes_change_no_reply(byte_model):
    model, replies = tiny.looping(nf4fuse.load(byte_model)), []
    body = {"prompt": "bcdefghijklmnopa", "max_tokens": 30, "temperature": 0.5, "seed": 1, "n": 2}
    body |= {"logprobs": 2, "echo": True, "stop": "a" * 20}
    for settings in ({"draft_tokens": 0, "shares_prefixes": False}, {}):
        with serving(model, **settings) as client:
            replies.append(good(client.post("/v1/completions", json=body))["choices"])
            events = client.post("/v1/completions", json=body | {"stream": True}).text.split(
                "data: "
            )
        parts = [json.loads(event)["choices"][0] for event in events[1:-1]]
        for field, whole in replies[-1][0]["logprobs"].items():
            assert [e for p in parts if p["index"] == 0 for e in p["logprobs"][field]] == whole
    assert replies[0] == replies[1] and replies[0][0]["finish_reason"] == "stop"


def test_penalties_and_min_p_are_those_of_generate(client, model):
    usual = {"temperature": 1, "seed": 3, "presence_penalty": -1, "frequency_penalty": 0.4}
    extra = {"repetition_penalty": 1.5, "min_p": 0.3}
    (expected,) = nf4fuse.generate(model, TOKENIZER, ["ab"], max_new_tokens=16, **usual, **extra)
    assert complete(client, "ab", extra_body=extra, **usual).choices[0].text == expected.text
    assert complete(client, "ab", **usual).choices[0].text != expected.text


def test_a_bias_changes_the_token_and_not_its_logprob(client, model):
    (token,), (best,) = ids_of("z"), solo_tokens(model, [5], 1)
    (choice,) = complete(client, [5], logit_bias={token: 100}, max_tokens=3, logprobs=0).choices
    assert choice.text == "zzz"
    expected = solo_odds(model, [5, token, token, token])[0]
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-3)
    (choice,) = complete(client, [5], logit_bias={best: -100}, max_tokens=1, logprobs=2).choices
    second = solo_logits(model, [5])[-1].log_softmax(0).topk(2).values[1].item()
    assert choice.logprobs.token_logprobs == [pytest.approx(second, abs=1e-3)]


@pytest.mark.parametrize(
    ("extra", "stop", "ending"),
    [
        ({}, None, ("", 1, "stop")),
        ({"min_tokens": 3}, None, ("zzz", 4, "stop")),
        ({"ignore_eos": True}, None, ("", 6, "length")),
        ({"min_tokens": 6}, "z", ("zzzzzz", 6, "length")),
    ],
)
def test_min_tokens_and_ignore_eos(client, extra, stop, ending):
    options = {"logit_bias": {2: 100, ids_of("z")[0]: 50}, "max_tokens": 6, "stop": stop}
    reply = complete(client, "a", extra_body=extra, **options)
    (choice,) = reply.choices
    assert (choice.text, reply.usage.completion_tokens, choice.finish_reason) == ending


def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(scripted):
    reply = complete(scripted, "a", stop=["b€", "d😀"], extra_body={"min_tokens": 4})
    assert reply.choices[0].text == "b€c"


def test_stop_token_ids_end_an_answer(scripted):
    for extra in ({}, {"ignore_eos": True}):
        extra = extra | {"stop_token_ids": ids_of("cz")}
        (completed,) = complete(scripted, "a", extra_body=extra).choices
        (chatted,) = chat(scripted, extra_body=extra).choices
        assert (completed.text, completed.finish_reason) == ("b€", "stop")
        assert (chatted.message.content, chatted.finish_reason) == ("b€", "stop")


def test_what_clients_add_to_a_chat_is_taken(client):
    silent = {"role": "assistant", "content": None}
    refusing = silent | {"refusal": "No"}
    messages = [{"role": "user", "content": "a", "type": "text"}, silent, refusing]
    extra = {"prompt_cache_options": {"ttl": "30m"}, "reasoning_effort": "none"}
    reply = chat(client, messages, max_tokens=1, extra_body=extra)
    expected = ids_of("<s>user:a<s>assistant:<s>assistant:No<s>assistant:")
    assert reply.usage.prompt_tokens == len(expected)


def test_fields_that_cannot_change_the_answer_are_taken(client):
    options = {"include_usage": True, "continuous_usage_stats": True, "include_obfuscation": True}
    extra = {"ignore_eos": True, "max_completion_tokens": 3, "store": True, "service_tier": "flex"}
    bias = {ids_of("z")[0]: 100}
    chunks = complete(
        client, "ab", stream=True, stream_options=options, logit_bias=bias, extra_body=extra
    )
    assert [chunk.usage.total_tokens for chunk in chunks] == [3, 4, 5, 5]


def test_part_of_a_character_has_its_bytes(client, scripted):
    found = chat(scripted, max_tokens=4, logprobs=True, top_logprobs=1).choices[0].logprobs
    assert [each.bytes for each in found.content] == [[byte] for byte in "b€".encode()]
    assert found.content[1].top_logprobs[0].bytes == [0xE2]
    bias = {TOKENIZER.convert_tokens_to_ids("ÿ"): 100}  # which is how it spells the byte FF
    (choice,) = chat(client, max_tokens=1, logprobs=True, logit_bias=bias).choices
    assert choice.logprobs.content[0].bytes == [255]


def test_a_reply_in_many_chunks_is_the_same(client, monkeypatch):
    options = {"echo": True, "logprobs": 2, "n": 3, "max_tokens": 2}
    whole = complete(client, "abc", **options)
    monkeypatch.setattr("nf4fuse.server.bodies._CHUNK_BYTES", 50)
    assert complete(client, "abc", **options).choices == whole.choices


def test_a_chats_default_length_keeps_within_the_limit_of_a_reply(model):
    with serving(model, max_reply_tokens=20) as client:
        body = {"messages": MESSAGES, "n": 4, "ignore_eos": True}
        usage = good(client.post("/v1/chat/completions", json=body))["usage"]
    assert usage["completion_tokens"] == 20


def test_the_client_shows_what_is_refused(client):
    with pytest.raises(openai.BadRequestError) as caught:
        complete(client, "a", suffix="b")
    assert caught.value.body["message"] == "suffix is not supported, got 'b'"
    assert caught.value.type == "invalid_request_error"


def test_a_stream_that_fails_says_so():
    model = tiny.loaded()
    model.model.embed_tokens.weight.data[ids_of("\0")] = math.nan
    with clients(model) as client, pytest.raises(openai.APIError, match="not finite"):
        list(complete(client, "\0", stream=True))
