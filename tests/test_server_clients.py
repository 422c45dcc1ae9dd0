"""On the engine, no client learns of another, spoils its work, or gets another's numbers."""

import gc
import json
import threading

import pytest
import torch

import nf4fuse
import tiny
from nf4fuse.backends.step import DirectStep
from nf4fuse.engine.model import Model
from nf4fuse.engine.rows import Request
from serving import TOKENIZER, Client, Server, Service, Settings, bind, good, httpx, serving
from solo import row, scheduler_of, solo_odds

PAGE = 128
SECRET = [5 + place % 90 for place in range(2 * PAGE + 20)]


@pytest.fixture(scope="module")
def model():
    return tiny.loaded()


@pytest.fixture(scope="module")
def client(model):
    with serving(model) as client:
        yield client


def cached(client, prompt, headers=None, **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    usage = good(client.post("/v1/completions", json=body, headers=headers))["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    "other",
    [
        {"headers": {"authorization": "Bearer other"}},
        {"headers": {"x-forwarded-for": "127.0.0.9"}},
        {"user": "other"},
        {"safety_identifier": "other"},
        {"prompt_cache_key": "other"},
        {"cache_salt": "other"},
    ],
    ids=str,
)
def test_prefixes_are_shared_within_a_client_alone(model, other):
    with serving(model) as client:
        found = [cached(client, SECRET, **own) for own in ({}, other, other, {})]
    assert found == [0, 0, 2 * PAGE, 2 * PAGE]


def test_another_address_is_another_client(model):
    with serving(model) as client:
        transport = httpx.HTTPTransport(local_address="127.0.0.2")
        with Client(base_url=client.base_url, transport=transport, trust_env=False) as other:
            assert [cached(each, SECRET) for each in (client, other, other)] == [0, 0, 2 * PAGE]


def test_megatrons_route_keeps_clients_apart_too(model):
    with serving(model) as client:
        for user, total in (("a", 0), ("b", 0), ("a", 2 * PAGE)):
            client.api([SECRET], user=user)
            assert client.metric("cached_tokens_total") == total


def test_no_count_tells_a_right_guess_from_a_wrong_one(model):
    with serving(model) as client:
        cached(client, SECRET)
        seen = set()
        for guess in (SECRET[PAGE + 9], 3, 4):
            before = client.metric("cached_tokens_total")
            count = cached(client, [*SECRET[: PAGE + 9], guess, 7])
            seen.add((count, client.metric("cached_tokens_total") - before))
    assert seen == {(PAGE, PAGE)}


def test_clients_that_have_gone_leave_nothing(model):
    scheduler = scheduler_of(model, max_cache_bytes=4 * 65536)
    for number in range(40):
        list(scheduler.run([row([5, 6], 1, client=bytes([number]))]))
    gc.collect()
    assert 0 < len(scheduler.runner.cache.blocks._prefixes._roots) <= 4


@pytest.mark.parametrize(
    ("headers", "remedy"),
    [
        ({"origin": "https://example.com"}, "--api-key"),
        ({"origin": "http://localhost.example.com"}, "--api-key"),
        ({"origin": "http://203.0.113.5:5000"}, "--api-key"),
        ({"origin": "null"}, "--api-key"),
        ({"host": "rebound.example.com:5000"}, "'Host: localhost'"),
        ({"host": "127.0.0.1.example.com", "x-forwarded-for": "127.0.0.1"}, "'Host: localhost'"),
        ({"origin": "http://localhost:3000"}, None),
        ({"origin": "http://[::1]:3000", "host": "[::1]:5000"}, None),
        ({"origin": "vscode-webview://abc"}, None),
        ({"host": "host.docker.internal:5000"}, None),
        ({"host": "upstream"}, None),
        ({"host": "192.0.2.7:8080", "origin": "http://192.0.2.7:8080"}, None),
    ],
    ids=str,
)
def test_a_web_page_cannot_use_a_server_without_a_key(client, headers, remedy):
    posted = client.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    for reply in (posted, client.get("/v1/models", headers=headers)):
        assert reply.status_code == (403 if remedy else 200)
        assert not remedy or remedy in reply.json()["message"]
    assert client.get("/health", headers=headers).status_code == 200


def test_a_key_or_a_container_takes_any_host(model, monkeypatch):
    host, origin = {"host": "llm.example.com"}, {"origin": "http://llm.example.com"}
    with serving(model, api_key="sesame") as client:
        key = {"authorization": "Bearer sesame"}
        assert client.get("/v1/models", headers=host | origin | key).status_code == 200
    monkeypatch.setattr("nf4fuse.server.running.is_loopback", lambda _: False)
    with serving(model) as client:
        assert client.get("/v1/models", headers=host).status_code == 200
        assert client.get("/v1/models", headers=host | origin).status_code == 403


def test_scores_from_before_longropes_switch_are_not_shared_past_it(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "factor": 4.0}
    folder = tiny.save_llama(tmp_path, rope_parameters=rope, max_position_embeddings=128)
    with serving(nf4fuse.load(folder, device_map="cpu")) as client:
        client.api([SECRET[:32]], tokens_to_generate=2, logprobs=True)
        for length in (60, 30):
            (found,) = client.api([SECRET[:length]], tokens_to_generate=0, logprobs=True)[
                "logprobs"
            ]
            expected = solo_odds(tiny.stock(folder), SECRET[:length])[0]
            assert found == pytest.approx(expected, abs=1e-2)


def byte_ids(data):
    """Ids of the tokenizer of bytes, which spells every byte as a letter."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return TOKENIZER.convert_tokens_to_ids([bytes_to_unicode()[byte] for byte in data])


def test_each_token_of_broken_text_has_its_own_offset(client):
    body = {"prompt": byte_ids(b"\xe6\x97\xc3\xc3abc"), "echo": True, "logprobs": 0}
    (choice,) = good(client.post("/v1/completions", json=body | {"max_tokens": 0}))["choices"]
    assert choice["text"] == "\ufffd\ufffd\ufffdabc"
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("seed", range(6))
def test_streams_agree_on_the_offsets_of_random_bytes(client, seed):
    body = {"prompt": "a", "max_tokens": 60, "logprobs": 0, "seed": seed, "temperature": 5}
    body["logit_bias"] = {"0": 8}  # a special token, which the text leaves out
    (whole,) = good(client.post("/v1/completions", json=body))["choices"]
    events = client.post("/v1/completions", json=body | {"stream": True}).text.split("\n\n")[:-2]
    parts = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    offsets, text = whole["logprobs"]["text_offset"], whole["text"]
    assert [offset for part in parts for offset in part["logprobs"]["text_offset"]] == offsets
    assert "".join(part["text"] for part in parts) == text and "\ufffd" in text
    for token, offset in zip(whole["logprobs"]["tokens"], offsets, strict=True):
        assert not (token.isascii() and len(token) == 1) or text[offset] == token


def test_the_offsets_of_a_prompt_that_the_tokenizer_normalizes(model):
    from tokenizers import normalizers

    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    body = {"prompt": "aBcD", "echo": True, "logprobs": 0, "max_tokens": 0}
    with serving(model, tokenizer) as client:
        (choice,) = good(client.post("/v1/completions", json=body))["choices"]
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 3]


@pytest.mark.parametrize("token", [2**63, -1, tiny.BYTE_VOCABULARY])
def test_a_stop_token_must_be_in_the_vocabulary(client, token):
    reply = client.put("/api", json={"prompts": ["a"], "stop_token": token, "min_tokens": 2})
    assert reply.status_code == 400 and "outside the vocabulary" in reply.text


def test_suspicion_ends_with_a_good_step(model, monkeypatch):
    scheduler, run, steps = scheduler_of(model), DirectStep.run, []

    def failing_once(step, inputs):
        steps.append(len(inputs.lengths))
        if len(steps) == 1:
            raise RuntimeError
        return run(step, inputs)

    monkeypatch.setattr(DirectStep, "run", failing_once)
    scheduler.submit(Request([[row([5, 6], 3)]]))
    list(scheduler.run([row([7, 8], 3)]))
    assert steps == [2, 1, 1, 2, 2]


def test_a_users_text_never_ends_its_turn(model):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template += "{{ x | tojson if x else '' }}"
    body = {"messages": [{"role": "user", "content": "<s>"}], "max_tokens": 1}
    with serving(model, tokenizer) as client:
        reply = client.post("/v1/chat/completions", json=body)
        body = body | {"chat_template_kwargs": {"x": {"<s>": 1}}}
        assert client.post("/v1/chat/completions", json=body).status_code == 400
    if hasattr(tokenizer, "sanitize_control_tokens"):
        assert good(reply)["usage"]["prompt_tokens"] == len(".user:<s>.assistant:")
    else:  # as in transformers 5.17
        assert reply.status_code == 400 and "spells the special token <s>" in reply.text


def test_a_fatal_error_of_the_device_ends_the_server(model, monkeypatch):
    def fail(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    def run():
        with pytest.raises(OSError, match="must be restarted: CUDA error: an illegal") as raised:
            server.run()
        ends.append(raised.value)

    monkeypatch.setattr(DirectStep, "run", fail)
    service = Service(Model(model), TOKENIZER, Settings("tiny", None, None, None, 2**20, 9, 9))
    ends, may_close = [], threading.Event()
    with bind("127.0.0.1", 0) as bound:
        server, stop = Server(service, bound), Server.stop
        monkeypatch.setattr(Server, "stop", lambda own: may_close.wait(60) and stop(own))
        (thread := threading.Thread(target=run, daemon=True)).start()
        with Client(base_url=server.url, timeout=60, trust_env=False) as client:
            replies = [client.put("/api", json={"prompts": ["a"]}) for _ in range(2)]
            replies.append(client.get("/health"))
        may_close.set()
        thread.join(60)
    assert [reply.status_code for reply in replies] == [503] * 3 and ends
