"""Reading an answer: no call that the model did not finish, and no text lost."""

import codecs
import copy
import json
import random
from types import SimpleNamespace

import pytest

from chats import ARGUMENTS, SPEECH, TEMPLATES, USER, WEATHER, chat_template, spelled, tokenizer_of
from nf4fuse.chat.answer import Answer, Reading
from nf4fuse.chat.calls import Call
from nf4fuse.chat.controls import ControlTokens
from nf4fuse.chat.families import family_of
from nf4fuse.chat.regions import Regions
from nf4fuse.chat.responses import ResponseTemplate, response_template_of
from nf4fuse.cli import main
from nf4fuse.engine.params import Params
from nf4fuse.engine.rows import Row

FUNCTIONS = {"get-weather": WEATHER["function"]["parameters"], "f": {}}
HOSTILE = ['"', "\\", "}", "]", "\n", "  ", ";", "é", "😀", "</tool_call>", "<|call|>", "</s>", "a"]


def read(tokenizer, ids, most=None, stops=(), functions=FUNCTIONS, template=None):
    """The reasoning, content, calls and finish reason of a row that gets those ids."""
    template = template or response_template_of("a", tokenizer)
    controls = ControlTokens(tokenizer, template and template.spec)
    family = family_of(tokenizer)
    marks = [tokenizer.eos_token, *(family.end_tokens if family else ())]
    ends = frozenset(token for token, mark in controls.by_id.items() if mark in marks)
    options = {"add_generation_prompt": True, "enable_thinking": True, "tokenize": False}
    ending = tokenizer.apply_chat_template([USER], **options).rpartition(USER["content"])[2]
    in_json = not (template and template.reads_calls)
    reading = Reading(controls, template, ending, ends, functions, calls_in_json=in_json)
    answer = Answer(tokenizer, [], stops, reading)
    row = Row("", [0], Params(max_new_tokens=most or len(ids), end_ids=ends), answer)
    streamed = ""
    while not row.finish_reason:
        assert answer.certain.startswith(streamed)
        streamed = answer.certain
        row.add(ids[len(row.tokens)])
    assert answer.whole.startswith(streamed)
    reasoning = "".join(each for each in answer.asides if isinstance(each, str))
    calls = [(c.name, json.loads(c.arguments)) for c in answer.asides if isinstance(c, Call)]
    return reasoning, answer.whole, calls, row.finish_reason


def random_answer(family, rng):
    """Its ids, and for each call its arguments and how many of the ids finish it."""
    tokenizer = tokenizer_of(family)
    thought, call, _ = SPEECH[family]
    ids = tokenizer.encode(thought)
    own = tokenizer.encode(call)
    is_closed_by_end = family.startswith(("llama", "gptoss", "smollm2", "mistral"))
    expected = []
    for _ in range(1 if is_closed_by_end else 2):
        city = "".join(rng.choices(HOSTILE, k=rng.randint(1, 4)))
        is_raw = family.startswith(("qwen3_5", "gemma"))
        value = city if is_raw else json.dumps(city, ensure_ascii=False)[1:-1]
        before, after = tokenizer.decode(own[:-1]).split("Köln")
        ids += tokenizer.encode(before) + spelled(tokenizer, value) + tokenizer.encode(after)
        expected.append((ARGUMENTS | {"city": city}, len(ids) + is_closed_by_end))
    return ids + own[-1:], expected


@pytest.mark.parametrize("family", SPEECH)
def test_an_answer_that_is_cut_anywhere_has_only_its_finished_calls(family):
    tokenizer = tokenizer_of(family)
    template = response_template_of("a", tokenizer)
    ids, expected = random_answer(family, random.Random(family))
    for count in range(1, len(ids) + 1):
        finished = [("get-weather", arguments) for arguments, end in expected if end <= count]
        reasoning, content, calls, reason = read(tokenizer, ids, count, template=template)
        assert calls == finished, count
        assert reason == ("stop" if count == len(ids) else "length")
        assert "Hm, so.".startswith(reasoning)
        if len(finished) < len(expected) and count == expected[len(finished)][1] - 1:
            assert "get-weather" in content
        if count < len(ids):  # the model itself ends its turn there
            _, _, calls, reason = read(tokenizer, ids[:count] + ids[-1:], template=template)
            whole = [("get-weather", each) for each, end in expected if end <= count + 1]
            assert calls in (finished, whole) and reason == "stop", count


@pytest.mark.parametrize("family", SPEECH)
def test_no_stop_string_cuts_a_call(family):
    rng = random.Random(family)
    for _ in range(10):
        ids, expected = random_answer(family, rng)
        _, content, calls, _ = read(tokenizer_of(family), ids, stops=rng.sample(HOSTILE, 4))
        assert (content, calls) == ("", [("get-weather", each) for each, _ in expected])


def xml(*lines):
    return "\n".join(["<tool_call>", "<function=f>", *lines, "</function>", "</tool_call>"])


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen2_5", "So <tool_call>{no}</tool_call> b"),
        ("qwen2_5", "<tool_call>[1]</tool_call>"),
        ("qwen2_5", '<tool_call>{"name": "g", "arguments": {}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>'),
        ("qwen2_5", '<tool_call>{"name": "f", "arguments": {}}'),
        ("qwen2_5", '{"name": "f", "arguments": {}}'),
        ("qwen2_5", "  indented <think>\n"),
        ("qwen3_coder", xml("<parameter=a>", "1")),
        ("qwen3_coder", xml("<parameter=a>", "1", "<parameter=b>", "2", "</parameter>")),
        ("llama3_1", 'Write {"name": "f", "parameters": {}}'),
        ("llama3_1", '{"name": "f", "parameters": {}} is the form.'),
        ("llama3_1", '{"name": "Ann", "age": 3}'),
        ("gemma4_v10", "<|tool_call>call:f{a:}<tool_call|>"),
        ("smollm2", '{"name": "f", "arguments": {}} is the form.'),
        ("smollm2", '{"name": "g", "arguments": {}}'),
    ],
)
def test_what_is_no_call_comes_back_as_it_was_written(family, text):
    tokenizer = tokenizer_of(family)
    assert read(tokenizer, tokenizer.encode(text + tokenizer.eos_token)) == ("", text, [], "stop")


def test_a_call_after_a_malformed_one_is_read():
    tokenizer = tokenizer_of("qwen2_5")
    bad = "A < b.\n<tool_call>{</tool_call>"
    ids = tokenizer.encode(f"{bad}\n{SPEECH['qwen2_5'][1]}")
    assert read(tokenizer, ids) == ("", bad, [("get-weather", ARGUMENTS)], "stop")


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "    x = 1\n", "    x = 1\n"),
        ({"type": "string"}, "75001", "75001"),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"enum": [1, 2]}, "2", 2),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"$ref": "#/$defs/Unit"}, '{"scale": "C"}', {"scale": "C"}),
        ({"anyOf": [{"$ref": "#/properties/a"}] * 9}, "1", "1"),
        ({"anyOf": [{"type": "integer"}, {"$ref": "#/properties/a/anyOf/0"}]}, "1", 1),
    ],
)
def test_an_argument_in_xml_gets_the_type_of_its_schema(schema, text, expected):
    tokenizer = tokenizer_of("qwen3_coder")
    functions = {"f": {"properties": {"a": schema}, "$defs": {"Unit": {"type": "object"}}}}
    ids = tokenizer.encode(xml("<parameter=a>", text, "</parameter>"))
    assert read(tokenizer, ids, functions=functions)[2] == [("f", {"a": expected})]


@pytest.mark.parametrize(
    "text",
    [
        " to=functions.f<|channel|>commentary json<|message|>{}<|call|>",
        "<|channel|>commentary to=functions.f<|message|>{}<|call|>",
        "<|channel|>analysis to=functions.f <|constrain|>json<|message|>{}<|call|>",
    ],
)
def test_each_form_of_gpt_oss_call_may_follow_a_word_to_the_user(text):
    tokenizer = tokenizer_of("gptoss")
    ids = tokenizer.encode(f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{text}")
    assert read(tokenizer, ids) == ("", "Wait.", [("f", {})], "stop")


def writes_known_calls(name):
    family = family_of(SimpleNamespace(chat_template=chat_template(name)))
    return family and not name.startswith("smollm3")  # whose template writes no calls


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TEMPLATES if writes_known_calls(name)])
def test_a_family_reads_the_call_that_its_chat_template_writes(name):
    tokenizer = tokenizer_of(name)
    function = {"name": "get-weather", "arguments": ARGUMENTS}
    calls = [{"id": "a" * 9, "type": "function", "function": function}]
    messages = [USER, {"role": "assistant", "content": "", "tool_calls": calls}]
    text = tokenizer.apply_chat_template(messages, tokenize=False).rpartition(USER["content"])[2]
    template = response_template_of("a", tokenizer)
    regions = Regions(template, "", FUNCTIONS)
    found = [*regions.feed(template.begun(text)), *regions.finish("", has_ended=True)]
    calls = [(each.name, json.loads(each.arguments)) for each in found if isinstance(each, Call)]
    assert calls == [("get-weather", ARGUMENTS)]


@pytest.mark.parametrize("text", ["null", "None", "123"])
def test_a_string_in_json_stays_one_if_its_schema_allows(text):
    tokenizer = tokenizer_of("qwen2_5")
    properties = {"a": {"type": ["string", "null"]}, "b": {"anyOf": [{}, {"type": "null"}]}}
    call = {"name": "f", "arguments": {"a": text, "b": text}}
    ids = tokenizer.encode(f"<tool_call>{json.dumps(call)}</tool_call>")
    assert read(tokenizer, ids, functions={"f": {"properties": properties}})[2] == [
        (*call.values(),)
    ]


def test_names_and_keys_need_not_be_words():
    tokenizer = tokenizer_of("gemma4_v10")
    text = '<|tool_call>call:fs/read{-n:true,a:{file-path:<|"|>{b-c:"<|"|>}}<tool_call|>'
    calls = read(tokenizer, tokenizer.encode(text), functions={"fs/read": {}})[2]
    assert calls == [("fs/read", {"-n": True, "a": {"file-path": '{b-c:"'}})]


def test_two_calls_may_come_in_one_piece_of_text():
    regions = Regions(ResponseTemplate("a", spec(close="]]")), "", FUNCTIONS)
    found = [*regions.feed('[[{"name": "f"}]][[{]][[{"name": "f"}]]')]
    assert found == [("f", "{}"), ("tool_calls", "[[{]]"), ("f", "{}")]


def test_text_in_no_region_of_a_template_is_content():
    tokenizer = tokenizer_of("smollm2")
    fields = {"content": {"open": "[", "close": "]"}}
    template = ResponseTemplate("a", spec() | {"fields": fields})
    assert read(tokenizer, tokenizer.encode("a[b]c"), template=template)[1] == "abc"


def test_a_schema_waits_for_a_thought_that_the_templates_anchor_takes_in():
    thinking = {"open_pattern": "(?:<think>)?(?=.*?</think>)", "close": "</think>"}
    fields = {"thinking": thinking, "content": {}}
    template = ResponseTemplate("a", {"start_anchor_pattern": "A:(<think>)?", "fields": fields})
    assert template.thought_before_json("A:<think>").opening == ""
    assert template.thought_before_json("A:").opening == "<think>"
    assert template.thought_before_json("A:<think></think>") is None


def spec(**calls):
    fields = {"tool_calls": {"open": "[[", "content": "json"} | calls, "content": {}}
    return {"start_anchor": "assistant\n", "fields": fields}


@pytest.mark.parametrize("close", [{}, {"close_pattern": r"\]\]|$"}])
def test_a_call_that_the_turns_end_closes_is_not_closed_by_a_cut(close):
    tokenizer = tokenizer_of("smollm2")
    template = ResponseTemplate("a", spec(**close))
    ids = tokenizer.encode('[[{"name": "f"}<|im_end|>')
    assert read(tokenizer, ids, template=template) == ("", "", [("f", {})], "stop")
    assert read(tokenizer, ids[:-1], template=template) == ("", '[[{"name": "f"}', [], "length")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ("{", "is not valid JSON"),
        ("[" * 10**5, "is not valid JSON"),
        ([], "is broken: response_template must be a dict"),
        ({"fields": {"content": {}}}, "start_anchor"),
        (spec() | {"fields": {"text": {}}}, "needs a field named content, and has text"),
        (spec(close_pattern="("), "invalid close_pattern"),
        (spec(close_pattern=5), "is broken"),
        (spec(content="yaml"), "unknown content parser"),
        (spec(content="xml-inline"), "needs a tag_pattern"),
        (spec(transform={"name": "{name}"}), "has {name}, which no group sets"),
        (spec() | {"fields": {"content": {"open_pattern": "a*"}}}, "matches the empty text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_template_stops_the_server_by_name(tmp_path, capsys, content, message):
    pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[dev]")
    path = tmp_path / "calls.json"
    if content is not None:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    assert main(["serve", "absent", "--port", "0", "--response-template", str(path)]) == 1
    error = capsys.readouterr().err
    assert "calls.json" in error and message in error


def test_a_tokenizers_broken_template_stops_the_server_before_the_model_loads(tmp_path, capsys):
    pytest.importorskip("fastapi", reason="needs fastapi: install nf4fuse[dev]")
    tokenizer = copy.deepcopy(tokenizer_of("smollm2"))
    tokenizer.response_template = spec(close_pattern="(")
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert main(["serve", str(tmp_path), "--port", "0"]) == 1
    assert f"response_template of {tmp_path}'s tokenizer is broken" in capsys.readouterr().err


def test_a_template_is_read_as_people_save_it(tmp_path):
    from nf4fuse.cli.serve import _read_template

    path = tmp_path / "calls.json"
    text = json.dumps(spec(), indent=1).replace("\n", "\r\n")
    config = json.dumps({"eos_token": "a", "response_template": spec()})
    for data in (codecs.BOM_UTF8 + text.encode(), text.encode("utf-16"), config.encode()):
        path.write_bytes(data)
        assert _read_template(str(path)).spec == spec()
