"""Real chat templates and scripted models on the engine, through the real `openai` client."""

import contextlib
import copy
import json
from typing import Literal

import pytest

import nf4fuse
import tiny
from chats import (
    ARGUMENTS,
    CLOCK,
    SPEECH,
    TOOLS,
    USER,
    VOCABULARY,
    WEATHER,
    spelled,
    tokenizer_of,
)
from nf4fuse.chat.responses import ResponseTemplate
from serving import serving, steps  # which skips without the server's libraries

openai = pytest.importorskip("openai", reason="needs openai: install nf4fuse[dev]")
import pydantic  # noqa: E402

from nf4fuse.server.openai.requests import Chat  # noqa: E402
from nf4fuse.server.openai.rows import chat_rows  # noqa: E402

CALL = ["get-weather", json.dumps(ARGUMENTS, ensure_ascii=False)]
THINKING = {"gemma4_v10": {"chat_template_kwargs": {"enable_thinking": True}}}
SIZES = {"vocab_size": VOCABULARY, "max_position_embeddings": 4096}


class Unit(pydantic.BaseModel, extra="forbid"):
    scale: Literal["C", "F"]


class Convert(pydantic.BaseModel, extra="forbid"):
    to: Unit


FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": Unit.model_json_schema()}}


@pytest.fixture(scope="module")
def random_model():
    return tiny.loaded(**SIZES)


@contextlib.contextmanager
def chatting(model, tokenizer, **settings):
    with (
        serving(model, tokenizer, **settings) as plain,
        openai.OpenAI(base_url=f"{plain.base_url}/v1", api_key="a", max_retries=0) as client,
    ):
        yield client.chat.completions


@pytest.fixture(scope="module")
def saying(random_model):
    """Serves a model that gives each request's answer. Gives the client and the prompts."""

    @contextlib.contextmanager
    def saying(tokenizer, *exchanges, **settings):
        scripts = []
        with serving(random_model, tokenizer, **settings) as client:
            service = client.service
            for request, answer in exchanges:
                body = Chat.model_validate({"messages": [USER]} | request)
                ((row,),) = chat_rows(service, service.base, body, b"")
                ids = tokenizer.encode(answer) if isinstance(answer, str) else answer
                scripts.append((row.prompt, ids))
        with chatting(tiny.scripted(*scripts, **SIZES), tokenizer, **settings) as client:
            yield client, [prompt for prompt, _ in scripts]

    return saying


def ask(client, messages=(USER,), **fields):
    """The reasoning, content, calls and finish reason, which a stream must add up to."""
    extra = {"temperature": 0, "max_tokens": 400} | fields
    (whole,) = client.create(model="a", messages=messages, extra_body=extra).choices
    reasoning, content, calls, reasons = "", "", [], []
    for chunk in client.create(model="a", messages=messages, extra_body=extra, stream=True):
        (choice,) = chunk.choices
        reasoning += getattr(choice.delta, "reasoning_content", "")
        content += choice.delta.content or ""
        reasons.append(choice.finish_reason)
        for call in choice.delta.tool_calls or ():
            assert call.index == len(calls) and call.id
            calls.append([call.function.name, call.function.arguments])
    message = whole.message
    assert reasoning == getattr(message, "reasoning_content", "")
    assert content == (message.content or "")
    assert calls == [[c.function.name, c.function.arguments] for c in message.tool_calls or ()]
    assert list(filter(None, reasons)) == [whole.finish_reason] == reasons[-1:]
    return reasoning, content, calls, whole.finish_reason


@pytest.mark.parametrize("family", SPEECH)
def test_a_tools_round_trip(saying, family, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "7" * 2 * size)  # Mistral's shows an id
    tokenizer = tokenizer_of(family)
    thought, call, answer = SPEECH[family]
    reasoning = "Hm, so." if thought else ""
    request = {"tools": [WEATHER]} | THINKING.get(family, {})
    function = {"name": CALL[0], "arguments": CALL[1]}
    calls = [{"id": "7" * 9, "type": "function", "function": function}]
    said = {"role": "assistant", "reasoning_content": reasoning, "tool_calls": calls}
    result = {"role": "tool", "tool_call_id": "7" * 9, "content": "21 degrees"}
    later = thought.removeprefix("<|channel>thought\n") + answer.format("It is 21 degrees.")
    exchanges = (request, thought + call), (request | {"messages": [USER, said, result]}, later)
    with saying(tokenizer, *exchanges) as (client, prompts):
        assert ask(client, **request) == (reasoning, "", [CALL], "tool_calls")
        with steps() as seen:
            reply = client.create(model="a", messages=[USER], temperature=0, extra_body=request)
        assert len(seen) < reply.usage.completion_tokens  # drafts were right
        message = reply.choices[0].message
        assert message.content is None
        history = [USER, message, result | {"tool_call_id": message.tool_calls[0].id}]
        assert ask(client, history, **request) == (reasoning, "It is 21 degrees.", [], "stop")
    text = tokenizer.decode(prompts[1])
    assert all(each in text for each in ("The forecast.", reasoning, "21 degrees"))
    if family != "smollm2":  # whose template knows no tools
        options = {"tools": [WEATHER], "add_generation_prompt": True}
        options |= request.get("chat_template_kwargs", {})
        assert prompts[0] == tokenizer.apply_chat_template([USER], **options)["input_ids"]


@pytest.mark.parametrize("family", [name for name, speech in SPEECH.items() if speech[0]])
def test_reasoning_is_apart_and_a_schema_begins_after_it(saying, family):
    thought, _, answer = SPEECH[family]
    plain = THINKING.get(family, {})
    by_schema = plain | {"messages": [USER | {"content": "Unit?"}], "response_format": FORMAT}
    required = plain | {"tools": [WEATHER], "tool_choice": "required"}
    exchanges = [
        (plain, thought + answer.format("Sunny.")),
        (by_schema, thought + answer.format('{"scale": "F"} or so')),
        (required, thought + answer.format(CALL[1] + " or so")),
    ]
    with saying(tokenizer_of(family), *exchanges) as (client, _):
        assert ask(client, **plain, stop=",") == ("Hm, so.", "Sunny.", [], "stop")
        assert ask(client, **by_schema) == ("Hm, so.", '{"scale": "F"}', [], "stop")
        assert ask(client, **required) == ("Hm, so.", "", [CALL], "tool_calls")


@pytest.mark.parametrize("family", ["qwen3", "gptoss", "gemma4_v10"])
def test_a_schema_holds_whatever_the_model_wants(random_model, family):
    tokenizer = tokenizer_of(family)
    closing = tokenizer.encode(SPEECH[family][0].partition("so.")[2].strip())[0]
    options = {"temperature": 5, "logit_bias": {closing: 20}, "response_format": FORMAT}
    with chatting(random_model, tokenizer) as client:
        for seed in range(4):
            _, content, _, reason = ask(client, seed=seed, **options, **THINKING.get(family, {}))
            assert Unit.model_validate_json(content) and reason == "stop"


def test_a_schema_begins_at_once_where_the_prompt_has_closed_the_thought(random_model):
    tokenizer = tokenizer_of("qwen3")
    options = {"logit_bias": {tokenizer.encode("<think>")[0]: 100}, "response_format": FORMAT}
    with chatting(random_model, tokenizer) as client:
        reasoning, content, _, _ = ask(client, reasoning_effort="none", **options)
    assert not reasoning and Unit.model_validate_json(content)


def test_a_thought_whose_marks_are_no_tokens_may_precede_a_schema(saying):
    tokenizer = copy.deepcopy(tokenizer_of("smollm2"))
    tokenizer.chat_template += "{{ '<think>' if add_generation_prompt }}"
    request = {"response_format": {"type": "json_object"}}
    with saying(tokenizer, (request, 'A </t>.</think>\n{"a": "<think>"} b')) as (client, _):
        assert ask(client, **request) == ("A </t>.", '{"a": "<think>"}', [], "stop")


def test_a_stop_string_never_cuts_a_call(saying):
    arguments = '{"where": "id = 7;"}'
    call = f'<tool_call>\n{{"name": "clock", "arguments": {arguments}}}\n</tool_call>'
    with saying(tokenizer_of("qwen2_5"), ({"tools": TOOLS}, f"{call}\n{call} A; b")) as (client, _):
        found = ask(client, tools=TOOLS, stop=[";", "\n"])
        assert found == ("", "A", [["clock", arguments]] * 2, "tool_calls")
        found = ask(client, tools=TOOLS, stop=";", parallel_tool_calls=False)
        assert found[2] == [["clock", arguments]]
        assert ask(client, tools=TOOLS, max_tokens=9) == ("", call[:19], [], "length")
        comma = tokenizer_of("qwen2_5").encode(",")
        assert ask(client, tools=TOOLS, stop_token_ids=comma) == ("", call[:28], [], "stop")


def test_a_quoted_call_is_text_and_an_argument_may_quote_a_mark(saying):
    tokenizer = tokenizer_of("qwen3")
    quoted = SPEECH["qwen3"][1].removesuffix("<|im_end|>") + "<think><|im_end|>"
    arguments = '{"a": "</tool_call>"}'
    real = spelled(tokenizer, f'{{"name": "clock", "arguments": {arguments}}}')
    opening, closing, end = tokenizer.encode("<tool_call></tool_call><|im_end|>")
    ids = [*spelled(tokenizer, quoted), opening, *real, closing, end]
    with saying(tokenizer, ({"tools": TOOLS}, ids)) as (client, _):
        assert ask(client, tools=TOOLS) == ("", quoted, [["clock", arguments]], "tool_calls")


@pytest.mark.parametrize(
    "messages", [[USER | {"content": ""}], [USER | {"role": "system"}]], ids=["empty", "system"]
)
def test_nothing_earlier_in_the_prompt_opens_a_thought_or_a_call(saying, messages):
    tool = {"type": "function", "function": {"name": "f", "description": "Strips <think> tags"}}
    tokenizer = copy.deepcopy(tokenizer_of("qwen2_5"))
    request = {"messages": messages, "tools": [tool]}
    tokenizer.chat_template += "{# <think> #}"  # which is then a mark, and no token
    with saying(tokenizer, (request, "Hello.<|im_end|>")) as (client, _):
        assert ask(client, **request) == ("", "Hello.", [], "stop")


def test_an_earlier_answer_keeps_its_thought_and_opens_no_call(saying):
    tokenizer = tokenizer_of("smollm3")
    if not hasattr(tokenizer, "sanitize_control_tokens"):
        pytest.skip("needs a newer transformers; this one refuses it")
    messages = [USER, {"role": "assistant", "content": "<think>a</think><tool_call>"}, USER]
    with saying(tokenizer, ({"messages": messages}, "a")) as (_, (prompt,)):
        expected = tokenizer.encode("<think>a</think>") + spelled(tokenizer, "<tool_call>")
        assert str(expected)[1:-1] in str(prompt)


def test_only_an_allowed_tool_is_called(saying):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}
    request = {"tools": TOOLS, "tool_choice": allowed}
    none = {"tools": TOOLS, "tool_choice": "none"}
    call = SPEECH["qwen2_5"][1]
    with saying(tokenizer_of("qwen2_5"), (request, call), (none, call)) as (client, _):
        for each in (request, none):
            assert ask(client, **each) == ("", call.removesuffix("<|im_end|>"), [], "stop")
        allowed["allowed_tools"]["mode"] = "required"
        assert ask(client, **request, temperature=50, seed=0)[2][0][0] == "clock"


@pytest.mark.parametrize("family", ["qwen2_5", "smollm2"])
def test_a_named_or_required_tool_is_enforced(random_model, family):
    tools = [openai.pydantic_function_tool(kind) for kind in (Unit, Convert)]
    kinds, seen = {"Unit": Unit, "Convert": Convert}, []
    named = {"type": "function", "function": {"name": "Convert"}}
    with chatting(random_model, tokenizer_of(family)) as client:
        for seed, choice in enumerate([named, *["required"] * 5]):
            options = {"tools": tools, "tool_choice": choice, "seed": seed, "temperature": 50}
            _, content, ((name, arguments),), reason = ask(client, stop="}", **options)
            assert (content, reason) == ("", "tool_calls")
            seen.append(type(kinds[name].model_validate_json(arguments)))
        _, content, calls, reason = ask(client, tools=tools, tool_choice=named, max_tokens=3)
    assert seen[0] is Convert and set(seen[1:]) == {Unit, Convert}
    assert (content[0], calls, reason) == ("{", [], "length")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SPEECH["smollm2"][1], ("", "", [CALL], "tool_calls")),
        ('{"name": "clock", "arguments": {}, "id": 3}', None),
    ],
    ids=["a call", "an answer"],
)
def test_tools_beside_a_response_format_give_either(saying, text, expected):
    request = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    with saying(tokenizer_of("qwen2_5"), (request, text)) as (client, _):
        assert ask(client, **request) == (expected or ("", text, [], "stop"))


def test_parse_gives_the_class(random_model):
    with chatting(random_model, tokenizer_of("qwen2_5")) as client:
        options = {"response_format": Convert, "n": 3, "seed": 0, "temperature": 5}
        reply = client.parse(model="a", messages=[USER], **options)
        assert [type(choice.message.parsed.to) for choice in reply.choices] == [Unit] * 3
        client.create(model="a", messages=[USER, reply.choices[0].message, USER], max_tokens=1)


def test_a_stream_has_every_tokens_log_probability(saying):
    thought, call, _ = SPEECH["qwen3"]
    tokenizer = tokenizer_of("qwen3")
    with saying(tokenizer, ({"tools": TOOLS}, f"{thought}So:\n{call}")) as (client, _):
        options = {"tools": TOOLS, "temperature": 0, "logprobs": True, "stream": True}
        chunks = [each.choices[0] for each in client.create(model="a", messages=[USER], **options)]
    entries = [entry for chunk in chunks for entry in chunk.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == f"{thought}So:\n{call}"
    assert [chunk.delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)


@pytest.mark.parametrize(
    ("begun", "text", "expected"),
    [
        ("a", " b<|im_end|>", ("", " b")),
        ("a <", "b<|im_end|>", ("", "b")),
        ("cout <", "< x;<|im_end|>", ("", "< x;")),
        ("<think>So", " on</think> b<|im_end|>", (" on", "b")),
    ],
)
def test_a_message_is_continued(saying, begun, text, expected):
    request = {"messages": [USER, {"role": "assistant", "content": begun}]}
    request["continue_final_message"] = True
    with saying(tokenizer_of("smollm3"), (request, text)) as (client, (prompt,)):
        assert ask(client, **request) == (*expected, [], "stop")
    assert tokenizer_of("smollm3").decode(prompt).endswith(f"assistant\n{begun}")


def test_the_tokenizers_response_template_is_used_unless_another_is_given(saying):
    def template(opening):
        calls = {"open": opening, "close": "]]", "content": "json", "repeats": True}
        return {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}

    tokenizer = copy.deepcopy(tokenizer_of("qwen2_5"))
    tokenizer.response_template = template("A[[")
    first, second = (f'{mark}[[{{"name": "clock"}}]]' for mark in "AB")
    given = ResponseTemplate("given", template("B[["))
    for settings, content in (({}, second), ({"response_template": given}, first)):
        exchange = {"tools": TOOLS}, f"{first}{second}<|im_end|>"
        with saying(tokenizer, exchange, **settings) as (client, _):
            assert ask(client, tools=TOOLS) == ("", content, [["clock", "{}"]], "tool_calls")


def test_a_sentencepiece_answer_begins_as_decode_gives_it(saying):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    names = ["?", "</s>", "▁", "a", "▁a"]
    core = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [("▁", "a")], unk_token="?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = tiny.transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template="a{{ messages[0].content }}"
    )
    with saying(tokenizer, ({}, [4, 4, 1])) as (client, _):
        assert ask(client)[1] == tokenizer.decode([4, 4]) == "a a"


def test_the_transformers_runner_reads_an_answer_alike():
    tokenizer = tokenizer_of("qwen3")
    prompt = tokenizer.apply_chat_template([USER], tools=TOOLS, add_generation_prompt=True)
    answer = tokenizer.encode("".join(SPEECH["qwen3"][:2]))
    model = tiny.scripted((prompt["input_ids"], answer), **SIZES)
    nf4fuse.unpatch(model)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # whose rounding would lose the script
    with chatting(model, tokenizer, on_engine=False) as client:
        assert ask(client, tools=TOOLS) == ("Hm, so.", "", [CALL], "tool_calls")
