"""Requests that must be refused, each with a message that names the cause."""

import codecs
import json
import math
import socket

import pytest

import tiny
from serving import good, serving

API, TEXT, CHAT = "PUT /api", "POST /v1/completions", "POST /v1/chat/completions"
USER = {"role": "user", "content": "a"}
TOOL = {"type": "function", "function": {"name": "f"}}
DEEP = json.loads("[" * 200 + "]" * 200)
GOOD = {
    API: {"prompts": ["a"], "tokens_to_generate": 2},
    TEXT: {"prompt": "a", "max_tokens": 2},
    CHAT: {"messages": [USER], "max_tokens": 2},
    "PUT /tokenize": {"prompts": ["a"]},
    "PUT /detokenize": {"seqs": [[5]]},
    "POST /tokenize": {"prompt": "a"},
    "POST /detokenize": {"tokens": [5]},
}
BAD_PROMPTS = [
    ([], "{} is empty"),
    (None, "{} is required"),
    (["a", ""], "{}[1] is empty"),
    ([[5], []], "{}[1] is empty"),
    (["a", [5]], "{}[1] is unlike"),
    (["a", None], "{}[1] must be a string or a list of ids"),
    ([[5], [5, 259]], "{}[1] has the id 259 at position 1, outside the vocabulary"),
    ([[5], [-1]], "{}[1] has the id -1"),
    ([[5], [1.0]], "{}[1] has 1.0 at position 0"),
    ([[5], [True]], "{}[1] has True"),
    ([[5], [math.nan]], "{}[1] has nan"),
    (["a", "b\ud800"], "{}[1] must be valid UTF-8"),
    (["a", "b" * 63], "{}[1] has 63 tokens and up to 2 new ones, past the model's context"),
    (["a"] * 9, "{} has 9 prompts, past the limit of 8"),
]


def allowing(name):
    tools = [{"type": "function", "function": {"name": name}}]
    return {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools}}


CASES = [
    *((API, {"prompts": value}, text.format("prompts")) for value, text in BAD_PROMPTS),
    *((TEXT, {"prompt": value}, text.format("prompt")) for value, text in BAD_PROMPTS),
    (API, {"prompts": "a"}, "prompts: should be a valid list"),
    (API, {"tokens_to_generate": 0}, "needs logprobs"),
    (API, {"tokens_to_generate": True}, "tokens_to_generate: should be a valid integer"),
    (API, {"temperature": 0}, "temperature: should be greater than 0, got 0"),
    (API, {"temperature": math.nan}, "temperature: should be a finite number"),
    (API, {"top_k": 2, "top_p": 0.5}, "not both"),
    (API, {"top_p_decay": 0.5}, "needs a top_p"),
    (API, {"top_p": 0.5, "top_p_bound": 0.6}, "top_p_bound of 0.6 is above"),
    (API, {"max_len": 5}, "max_len is retired"),
    (API, {"sentences": ["a"], "prompts": None}, "sentences is retired"),
    (API, {"beam_width": 5}, "beam_width of 5 is above the micro-batch size of 4"),
    (API, {"beam_width": 2, "logprobs": True}, "logprobs cannot be combined"),
    (API, {"beam_width": 2, "stop_token": 259}, "stop_token is 259"),
    (API, {"other": [math.inf]}, "'other' is not valid JSON"),
    (TEXT, {"prompt": [5, "a"]}, "prompt has 'a' at position 1"),
    (TEXT, {"prompt": 5}, "prompt[0] must be a string or a list of ids"),
    (TEXT, {"n": 9}, "9 sequences each, past the limit"),
    (TEXT, {"stop": ["a", 5]}, "stop must hold strings"),
    (TEXT, {"stop": "\udc00"}, "stop must be valid UTF-8"),
    (TEXT, {"stop": "a" * 5000}, "stop has 5000 characters"),
    (TEXT, {"logprobs": 21}, "logprobs: should be less than or equal to 20"),
    (TEXT, {"best_of": 2}, "best_of is not supported"),
    (TEXT, {"suffix": "b"}, "suffix is not supported"),
    (TEXT, {"guided_json": {}}, "guided_json is not supported"),
    (CHAT, {"messages": []}, "messages: List should have at least 1 item"),
    (CHAT, {"messages": [USER, "a"]}, "messages[1]: should be an object"),
    (CHAT, {"messages": [USER, {"role": "function", "content": "a"}]}, "messages[1].role"),
    (CHAT, {"messages": [USER | {"content": [{"type": "image_url"}]}]}, "messages[0].content"),
    (CHAT, {"messages": [USER | {"content": "\ud800"}]}, "messages[0].content must be valid UTF-8"),
    (CHAT, {"messages": [USER] * 9, "max_tokens": None}, "past the model's context"),
    (CHAT, {"tools": [{"type": "function"}]}, "tools[0] must be a function with a name"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
    (CHAT, {"tool_choice": "required"}, "tools has no function for the tool_choice 'required'"),
    (CHAT, {"tools": [TOOL], "tool_choice": "any"}, "tool_choice must be 'none', 'auto',"),
    (CHAT, {"tools": [TOOL], "tool_choice": TOOL | {"function": {"name": "g"}}}, "no function"),
    (CHAT, {"messages": [USER, {"role": "user"}]}, "messages[1].content must be a string"),
    (CHAT, {"messages": [USER | {"type": "image"}]}, "messages[0].type: should be"),
    (CHAT, {"reasoning_effort": "low"}, "reasoning_effort of 'low' cannot reach this model"),
    (CHAT, {"reasoning_effort": "some"}, "reasoning_effort: should be 'none', 'minimal',"),
    (CHAT, {"stop_token_ids": [5, 259]}, "stop_token_ids has the id 259 at position 1"),
    (TEXT, {"stop_token_ids": ["a"]}, "stop_token_ids[0]: should be a valid integer"),
    (CHAT, {"tools": [TOOL], "tool_choice": allowing("g")}, "for the tool_choice ['g']"),
    (CHAT, {"tools": [TOOL], "tool_choice": allowing(5)}, "allowed_tools.tools[0] must be a"),
    *(
        (CHAT, {"chat_template_kwargs": {name: "{{ 1 }}"}}, f"kwargs may not set {name}")
        for name in ("chat_template", "messages", "conversation", "tokenize", "eos_token")
    ),
    (CHAT, {"chat_template_kwargs": {"a": DEEP}}, "past the limit of 65536 bytes as indented"),
    (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
    (TEXT, {"presence_penalty": 2.5}, "presence_penalty must be from -2 to 2, got 2.5"),
    (CHAT, {"frequency_penalty": -3}, "frequency_penalty must be from -2 to 2, got -3"),
    (API, {"repetition_penalty": 0}, "repetition_penalty must be positive"),
    (API, {"beam_width": 2, "repetition_penalty": 2}, "repetition_penalty cannot be combined"),
    (CHAT, {"response_format": {"type": "json_object"}, "continue_final_message": True}, "cannot"),
    (TEXT, {"min_p": 1.5}, "min_p must be from 0 to 1, got 1.5"),
    (TEXT, {"min_tokens": 3}, "min_tokens of 3 is above the limit of 2 new tokens"),
    (TEXT, {"logit_bias": {"259": 1}}, "logit_bias has '259', which is no id among 259"),
    (TEXT, {"logit_bias": {"-1": 1}}, "logit_bias has '-1'"),
    (TEXT, {"logit_bias": {"5": 101}}, "from -100 to 100, got 101 for 5"),
    (TEXT, {"logit_bias": {"5": math.nan}}, "from -100 to 100, got nan for 5"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type: should be"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema is required"),
    (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, "format.schema is not"),
    (CHAT, {"response_format": {"type": "json_object"}, "ignore_eos": True}, "cannot be combined"),
    (TEXT, {"prompt": [5] * 60, "echo": True, "logprobs": 20, "n": 8}, "10416 new or scored"),
    ("POST /tokenize", {"prompt": "é" * 2**15 + "a"}, "65537 bytes, past the limit of 65536"),
    ("PUT /tokenize", {"prompts": ["a", "a" * 70000]}, "prompts[1] has 70000 bytes"),
    ("PUT /detokenize", {"seqs": [[5] * 70000]}, "seqs[0] has 70000 ids, past the limit"),
    (CHAT, {"messages": [USER | {"prefix": True}]}, "messages[0].prefix is not supported"),
    (CHAT, {"model": "\ud800"}, "model: should be a valid string"),
    (API, {"prompts": [[5, 999]], "add_BOS": True}, "the id 999 at position 1,"),
    (CHAT, {"top_logprobs": 2}, "needs logprobs"),
    ("PUT /tokenize", {"prompts": ["a", 5]}, "prompts[1]: should be a valid string"),
    ("PUT /tokenize", {"prompts": ["a", "\ud800"]}, "prompts[1]"),
    ("PUT /detokenize", {"seqs": [[5], [259]]}, "seqs[1] has the id 259"),
    ("POST /detokenize", {"tokens": [-1]}, "tokens has the id -1"),
]


@pytest.fixture(scope="module")
def client():
    model = tiny.loaded(max_position_embeddings=64)
    limits = {"max_body_bytes": 2**18, "max_text_bytes": 2**16, "max_reply_tokens": 10_000}
    with serving(model, micro_batch_size=4, max_prompts=8, **limits) as client:
        yield client


def send(client, route, body):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return client.request(*route.split(), content=content)


@pytest.mark.parametrize(("route", "change", "message"), CASES, ids=lambda value: ascii(value)[:40])
def test_the_cause_is_named(client, route, change, message):
    response = send(client, route, GOOD[route] | change)
    assert response.status_code == 400
    assert message in response.json()["message"] == response.json()["error"]["message"]


@pytest.mark.parametrize("route", GOOD)
def test_a_body_that_is_no_json_object(client, route):
    for body in (b"", b"{", b"[]", b"null", b"\xff", b"[" * 10**5, b'{"n":' + b"9" * 5000 + b"}"):
        response = send(client, route, body)
        assert response.status_code == 400
        assert response.json()["message"].startswith("the body")


@pytest.mark.parametrize("route", GOOD)
def test_json_as_windows_saves_it(client, route):
    text = json.dumps(GOOD[route], indent=1).replace("\n", "\r\n")
    for body in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16")):
        good(send(client, route, body))


@pytest.mark.slow
def test_no_value_of_any_field_is_a_server_error(client):
    from nf4fuse.server import megatron
    from nf4fuse.server.openai import requests

    deep = json.loads("[" * 500 + "]" * 500)
    values = [True, -1, 0, 2, 10**400, 5e-324, 1e308, "", "\ud800", [], [[]], {"a": 1}, deep]
    fields = {API: megatron.Body, TEXT: requests.Completion, CHAT: requests.Chat}
    for route, body in GOOD.items():
        for field in [*(fields[route].model_fields if route in fields else body), "\ud800"]:
            for value in values:
                status = send(client, route, body | {field: value}).status_code
                assert status in (200, 400), (route, field, value)


@pytest.mark.parametrize(
    "rest",
    [b"Content-Length: 999999999\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\nfffffff\r\n"],
    ids=["announced", "chunked"],
)
def test_a_large_body_is_refused_before_it_has_ended(client, rest):
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
        connection.sendall(b"PUT /api HTTP/1.1\r\nHost: a\r\n" + rest + b" " * (2**18 + 1))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_client_that_sends_all_before_it_reads_gets_its_413(client):
    response = send(client, API, b" " * 2**24)
    assert response.status_code == 413
    assert "262144 bytes" in response.json()["message"]


def test_a_prompt_past_the_context_has_openais_code(client):
    long = {TEXT: {"prompt": "a" * 63}, CHAT: {"messages": [USER | {"content": "a" * 9999}]}}
    for route, change in long.items():
        error = send(client, route, GOOD[route] | change).json()["error"]
        assert error["code"] == "context_length_exceeded"
        assert "prompt is too long" in error["message"]
    assert send(client, TEXT, {"prompt": ""}).json()["error"]["code"] is None


@pytest.mark.parametrize(
    ("route", "field", "room"),
    [
        (TEXT, "max_tokens", 63),
        (CHAT, "max_tokens", 46),
        (CHAT, "max_completion_tokens", 46),
        (API, "tokens_to_generate", 63),
    ],
)
def test_too_many_new_tokens_are_blamed_on_their_field(client, route, field, room):
    error = send(client, route, GOOD[route] | {field: 32000}).json()["error"]
    assert error["message"].endswith(f"context length of 64; lower {field} to at most {room}")
    assert error["code"] is None  # by which a client would shorten its prompt
    good(send(client, route, GOOD[route] | {field: room}))


def test_the_responses_api_says_what_to_use(client):
    response = send(client, "POST /v1/responses", {"input": "a"})
    assert response.status_code == 404
    assert "have your client use chat completions" in response.json()["error"]["message"]


def test_a_body_of_brackets_is_refused_before_it_is_parsed(client, monkeypatch):
    monkeypatch.setattr("nf4fuse.server.bodies._MOST_BRACKETS", 0)
    message = send(client, API, {"prompts": [[]] * 2**14}).json()["message"]
    assert message == "the body has 16386 brackets, past the limit of 16384"


def test_a_wrong_route_lists_the_right_ones(client):
    for route, status in (("POST /api", 405), ("GET /docs", 404)):
        response = send(client, route, {})
        assert response.status_code == status
        assert "PUT /api" in response.json()["message"]
