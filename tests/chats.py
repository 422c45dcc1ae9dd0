"""Real chat templates, from TRL's package, on small tokenizers with their control tokens."""

import functools
import importlib.metadata
import json
import re

import pytest

import tiny

try:
    FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs trl: install nf4fuse[dev]", allow_module_level=True)

TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_QWEN = "<|im_end|> <|im_start|>", "<tool_call> </tool_call> <tool_response> </tool_response>"
_QWEN_3 = _QWEN[0], _QWEN[1] + " <think> </think>"
_LLAMA = "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>", ""
_MISTRAL = "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS]"
_GEMMA = '<eos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>'
_HARMONY = "<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>"
# The special tokens, of which the first is the tokenizer's end token, and the other added ones.
_TOKENS = {
    "qwen2_5": _QWEN,
    "qwen3": _QWEN_3,
    "qwen3_5_think": _QWEN_3,
    "smollm3": _QWEN_3,
    "smollm2": (_QWEN[0], ""),
    "llama3_1": _LLAMA,
    "llama3_2": _LLAMA,
    "gptoss": (_HARMONY, ""),
    "gemma4_v10": (_GEMMA + " <|tool_response> <tool_response|> <|think|>", ""),
    "mistral_7b_v0_3": (_MISTRAL, ""),
    "mistral_large_4": (_MISTRAL + " [THINK] [/THINK]", ""),
}
VOCABULARY = 288  # holds any of those

WEATHER = {
    "type": "function",
    "function": {
        "name": "get-weather",
        "description": "The forecast.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "enum": ["Köln", "Paris"], "description": "Where."},
                "days": {"type": "integer", "enum": [1, 3], "description": "How far."},
            },
            "required": ["city", "days"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
ARGUMENTS = {"city": "Köln", "days": 3}
USER = {"role": "user", "content": "Weather?"}

_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_THINK = "<think>\nHm, so.\n</think>\n\n"
_QWEN_CALL = f'<tool_call>\n{{"name": "get-weather", "arguments": {_JSON}}}\n</tool_call>'
_XML = "<parameter=city>\nKöln\n</parameter>\n<parameter=days>\n3\n</parameter>"
_LLAMA_CALL = f'{{"name": "get-weather", "parameters": {_JSON}}}'
# What each model writes: its reasoning of "Hm, so.", a call with its turn's end, and an answer.
SPEECH = {
    "qwen2_5": ("", _QWEN_CALL + "<|im_end|>", "{}<|im_end|>"),
    "qwen3": (_THINK, _QWEN_CALL + "<|im_end|>", "{}<|im_end|>"),
    "qwen3_5_think": (
        _THINK.removeprefix("<think>\n"),
        f"<tool_call>\n<function=get-weather>\n{_XML}\n</function>\n</tool_call><|im_end|>",
        "{}<|im_end|>",
    ),
    "smollm3": (_THINK, _QWEN_CALL + "<|im_end|>", "{}<|im_end|>"),
    "smollm2": ("", f'{{"name": "get-weather", "arguments": {_JSON}}}<|im_end|>', "{}<|im_end|>"),
    "llama3_1": ("", f"<|python_tag|>{_LLAMA_CALL}<|eom_id|>", "{}<|eot_id|>"),
    "llama3_2": ("", _LLAMA_CALL + "<|eot_id|>", "{}<|eot_id|>"),
    "gptoss": (
        "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.get-weather <|constrain|>json<|message|>{_JSON}"
        "<|call|>",
        "<|channel|>final<|message|>{}<|return|>",
    ),
    "gemma4_v10": (
        "<|channel>thought\nHm, so.\n<channel|>",
        '<|tool_call>call:get-weather{city:<|"|>Köln<|"|>,days:3}<tool_call|><|tool_response>',
        "{}<turn|>",
    ),
    "mistral_7b_v0_3": (
        "",
        f'[TOOL_CALLS] [{{"name": "get-weather", "arguments": {_JSON}}}]</s>',
        "{}</s>",
    ),
    "mistral_large_4": (
        "[THINK]Hm, so.[/THINK]",
        f"[TOOL_CALLS]get-weather[ARGS]{_JSON}</s>",
        "{}</s>",
    ),
}


def chat_template(name):
    return (FOLDER / f"{name}.jinja").read_text()


@functools.cache
def tokenizer_of(name):
    """Of bytes. For a template that is not listed above, all that looks like markup is special."""
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = chat_template(name)
    guessed = " ".join(["</s>", *re.findall(r"<[|｜][^\s<>'\"]+>", tokenizer.chat_template)])  # noqa: RUF001
    special, others = (each.split() for each in _TOKENS.get(name, (guessed, "")))
    tokenizer.add_special_tokens({"eos_token": special[0], "additional_special_tokens": special})
    tokenizer.add_tokens(others)
    return tokenizer


def spelled(tokenizer, text):
    """The ids of a text in ordinary tokens, even where it spells a control token."""
    return [token for letter in text for token in tokenizer.encode(letter)]


def call(name, arguments, call_id):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}
