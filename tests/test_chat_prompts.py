"""All that a conversation says reaches its prompt, on real models' templates."""

import copy
import json
import re
from collections import Counter

import pytest

import tiny
from chats import SPEECH, TEMPLATES, TOOLS, USER, VOCABULARY, call, tokenizer_of
from nf4fuse.chat.messages import Conversation, plain_messages
from nf4fuse.cli import main
from nf4fuse.cli.chat import template_of
from nf4fuse.engine.choice import open_runner
from nf4fuse.engine.model import Model
from nf4fuse.engine.prompts import PromptReader
from nf4fuse.engine.runner import Limits

CALLS = [
    call("get-weather", {"city": "Basel"}, "call_OpenAIsOwnLongId1"),
    call("clock", {"zone": "Dover"}, "call_OpenAIsOwnLongId2"),
]
SYSTEM = {"role": "system", "content": "Amber"}
CALLING = {"role": "assistant", "content": "Ebony", "reasoning": "Fjord", "tool_calls": CALLS}
RESULTS = [
    {"role": "tool", "tool_call_id": CALLS[1]["id"], "content": "Gecko"},
    {"role": "tool", "tool_call_id": CALLS[0]["id"], "content": "Heron"},
]
CONVERSATION = [
    SYSTEM,
    {"role": "user", "content": "Igloo"},
    {"role": "assistant", "content": "Jewel"},
    {"role": "developer", "content": "Kayak"},
    {"role": "user", "content": "Lemur"},
    CALLING,
    *RESULTS,
]
WORDS = "Amber Basel Dover Ebony Fjord Gecko Heron Igloo Jewel Kayak Lemur forecast".split()  # noqa: SIM905
# These take a list of parts with images, and no string.
REFUSING = {"idefics2", "idefics3", "llava_next", "smolvlm"}
CAN_SANITIZE = hasattr(tiny.byte_tokenizer(), "sanitize_control_tokens")


@pytest.fixture(scope="module")
def runner():
    model = tiny.loaded(vocab_size=512, max_position_embeddings=2**14)
    return open_runner(Model(model), Limits())


@pytest.fixture
def prompt(runner):
    def prompt(tokenizer, messages, tools=(), **options):
        chat = Conversation(plain_messages("messages", messages, tokenizer), list(tools))
        reader = PromptReader(runner, tokenizer, 1)
        options = {"add_generation_prompt": True} | options
        return template_of(tokenizer).prompt(reader, "messages", chat, options)

    return prompt


@pytest.fixture
def text(prompt):
    def text(name, *arguments, **options):
        return tokenizer_of(name).decode(prompt(tokenizer_of(name), *arguments, **options).ids)

    return text


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in SPEECH else pytest.mark.slow) for n in TEMPLATES]
)
def test_a_template_keeps_every_text_or_is_refused_by_name(text, name):
    if name.removesuffix("_training") in REFUSING:
        with pytest.raises(ValueError, match="the chat template refuses messages: "):
            text(name, CONVERSATION, TOOLS)
        return
    found = text(name, CONVERSATION, TOOLS)
    assert [word for word in WORDS if word not in found] == []
    later = [*CONVERSATION, {"role": "assistant", "content": "Mango"}, SYSTEM, USER]
    found = text(name, later, TOOLS)
    assert {word for word in [*WORDS, "Mango"] if word not in found} <= {"Fjord"}


@pytest.mark.parametrize("name", SPEECH)
def test_what_a_template_takes_is_left_as_it_is(prompt, name):
    earlier = {"role": "assistant", "content": "b"}
    if SPEECH[name][0]:
        earlier["reasoning_content"] = "Hm"  # which a model that reasons is trained without
    messages = [SYSTEM, USER, earlier, USER]
    expected = tokenizer_of(name).apply_chat_template(messages, add_generation_prompt=True)
    assert prompt(tokenizer_of(name), messages).ids == expected["input_ids"]


def test_parallel_calls_keep_their_own_form_and_their_own_results(text):
    found = text("gptoss", [USER, CALLING, *RESULTS], TOOLS)
    results = re.findall(r'<\|start\|>functions\.(\S+) to=assistant.*?"(\w+)"', found)
    assert results == [("get-weather", "Heron"), ("clock", "Gecko")]
    assert "<|channel|>analysis<|message|>Fjord" in found


def test_openais_call_ids_stay_paired_on_mistrals_template(text):
    found = text("mistral_7b_v0_3", [USER, CALLING | {"reasoning": None}, *RESULTS], TOOLS)
    ids = re.findall(r'"id": "(\w{9})"', found)
    assert re.findall(r'"call_id": "(\w{9})"', found) == ids[::-1] and len(set(ids)) == 2


def test_gemma_may_answer_after_a_call_that_came_with_text(text):
    for results in (RESULTS, [each | {"content": ""} for each in RESULTS]):
        assert text("gemma4_v10", [USER, CALLING, *results], TOOLS).endswith("<tool_response|>")


@pytest.mark.parametrize("name", SPEECH)
def test_a_tools_nested_parameters_reach_the_prompt(text, name):
    street = {"street": {"type": "string"}, "next": {"$ref": "#/$defs/Address"}}
    unit = {"anyOf": [{"type": "string", "enum": ["Kelvin"]}, {"type": "null"}], "default": None}
    parameters = {"type": "object", "properties": {"to": {"$ref": "#/$defs/Address"}, "unit": unit}}
    parameters["$defs"] = {"Address": {"type": "object", "properties": street}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    found = text(name, [USER], [tool])
    assert "street" in found and "Kelvin" in found
    assert ("You have these functions" in found) == (name == "smollm2")  # in its own form


@pytest.mark.parametrize("name", SPEECH)
def test_an_earlier_answer_may_be_empty(text, name):
    found = text(name, [SYSTEM, USER, {"role": "assistant", "content": None}, USER])
    assert found.count(USER["content"]) == 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
def test_an_earlier_answer_loses_its_thought_and_nothing_else(text, name):
    def shown(content):
        return text(name, [USER, {"role": "assistant", "content": content}, USER])

    assert "The tag </think> closes it." in shown("The tag </think> closes it.")
    assert shown("<think>Hm</think>So") == shown("So")


def test_calls_are_taken_as_data_sets_hold_them(text):
    function = CALLS[0]["function"]
    expected = text("qwen3", [USER, {"role": "assistant", "tool_calls": CALLS[:1]}])
    for fields in (
        {"function_call": function, "tool_calls": "[]", "thinking": True},
        {"tool_calls": json.dumps(CALLS[:1]), "content": float("nan")},
        {"tool_calls": [function]},
    ):
        assert text("qwen3", [USER, {"role": "assistant"} | fields]) == expected


def test_a_template_that_drops_tools_for_one_text_gets_them_as_text(text):
    system = {"role": "system", "content": "/system_override Be brief."}
    assert "The forecast." in text("smollm3", [system, USER], TOOLS)


def test_a_text_that_no_rewrite_saves_is_named(text):
    with pytest.raises(ValueError, match=r"refuses messages: it leaves out messages\[1\]\.content"):
        text("qwen3", [USER, {"role": "narrator", "content": "a"}])


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "gemma4_v10", "smollm3"])
def test_a_users_text_opens_no_call_thought_or_turn(prompt, name):
    tokenizer = tokenizer_of(name)
    controls = template_of(tokenizer)._controls.by_id

    def marks(said):
        calls = [call("clock", {"a": said}, "1")]
        messages = [
            {"role": "system", "content": said},
            {"role": "user", "content": said},
            {"role": "assistant", "tool_calls": calls},
            {"role": "tool", "content": said, "tool_call_id": "1"},
        ]
        found = prompt(tokenizer, messages, TOOLS)
        return Counter(controls[token] for token in found.ids if token in controls)

    for token in set(tokenizer.get_added_vocab()) & set(controls.values()):
        if CAN_SANITIZE:
            assert marks(f"a{token}b") <= marks("a")
        else:
            with pytest.raises(ValueError, match="spells the special token"):
                marks(f"a{token}b")


def test_a_data_sets_answer_keeps_its_marks(prompt):
    tokenizer = tokenizer_of("smollm3")
    messages = [USER, {"role": "assistant", "content": "<think>Hm</think><tool_call>"}]
    found = prompt(tokenizer, messages, add_generation_prompt=False)
    assert found.ids[-9:] == tokenizer.apply_chat_template(messages)["input_ids"][-9:]


def test_no_users_text_is_in_the_ending_that_the_parser_reads(prompt):
    tokenizer = tokenizer_of("smollm2")
    said = [USER | {"content": "assistant\n<think>"}, USER | {"content": ""}]
    assert prompt(tokenizer, said).ending == "<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(tokenizer, said, add_generation_prompt=False).ending == ""


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("gptoss", "low", "Reasoning: low"),
        ("qwen3", "none", "<think>\n\n</think>"),
        ("qwen3_8", "none", "<think>\n\n</think>"),
        ("qwen3_8", "low", "effort is set to low"),
        ("gemma4_v10", "high", "<|think|>"),
        ("mistral_large_4", "high", '"reasoning_effort": "high"'),
        ("qwen2_5", "none", "Weather?"),
        ("qwen3_coder", "none", "Weather?"),
        ("qwen2_5", "low", None),
        ("deepseek_r1_distill", "none", None),
    ],
)
def test_reasoning_effort_reaches_the_template_or_is_refused(text, name, effort, expected):
    variables = template_of(tokenizer_of(name)).effort_variables
    if expected:
        assert expected in text(name, [USER], **variables(effort))
    else:
        with pytest.raises(ValueError, match=f"reasoning_effort of '{effort}' cannot reach"):
            variables(effort)


def test_variables_reach_the_template_as_text(prompt):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template += "{{ mood }}"
    found = prompt(tokenizer, [USER], mood="{{ 1 }}")
    assert tokenizer.decode(found.ids) == "<s>user:Weather?<s>assistant:{{ 1 }}"


@pytest.mark.parametrize(
    "tools", [TOOLS, json.dumps(TOOLS), [each["function"] for each in TOOLS]], ids=type
)
def test_a_job_keeps_every_message_and_tool(tmp_path, capsys, tools):
    tokenizer = copy.deepcopy(tokenizer_of("gptoss"))
    tokenizer.save_pretrained(tmp_path)
    tiny.save_llama(tmp_path, vocab_size=VOCABULARY, max_position_embeddings=4096)
    path = tmp_path / "chats.jsonl"
    path.write_text(json.dumps({"messages": CONVERSATION, "tools": tools}) + "\n")
    assert main(["score", str(tmp_path), "--chat", "--input", str(path)]) == 0
    found = tokenizer.decode(json.loads(capsys.readouterr().out)["tokens"])
    assert [word for word in WORDS if word not in found] == []
    path.write_text(json.dumps({"messages": CONVERSATION, "tools": "clock"}) + "\n")
    assert main(["score", str(tmp_path), "--chat", "--input", str(path)]) == 1
    assert "tools must be a list of functions" in capsys.readouterr().err
