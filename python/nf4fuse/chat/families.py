"""Response templates for tokenizers that have none, in transformers' format.

A family is known by the marks in its chat template, so that fine-tunes and borrowed templates are
read rightly too. No pattern may begin with unbounded white space: the parser would scan a run of
it again for every token.
"""

from typing import Any, NamedTuple

from ..engine.grammar import Thought
from .controls import template_source

Field = dict[str, Any]


class Family(NamedTuple):
    name: str
    marks: tuple[str, ...]
    fields: dict[str, Field]
    end_tokens: tuple[str, ...]  # of a turn. Many a generation config lacks one.


THINK = Thought("<think>", "</think>")
_MISTRAL = Thought("[THINK]", "[/THINK]")
_GEMMA = Thought("<|channel>thought\n", "<channel|>")
_HARMONY = Thought(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)
THOUGHTS = THINK, _MISTRAL, _GEMMA, _HARMONY

# After these, the answer begins. The parser is given only what follows the caller's last text, so
# it does no harm if a model has none of them.
_ANCHORS = [
    "<|im_start|>assistant\n",
    "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "<|start|>assistant",
    "<|turn>model\n",
    "<tool_response|>",
    "[/INST]",
]
_SPACE = r"\s{0,8}"
_NAME = r"(?P<name>[^\s<>{\[\"]{1,128})"
_NAMED = {"transform": {"name": "{name}", "arguments": "{content}"}}
_JSON = {"content": "json"}

_QWEN_JSON_CALL = {"open": "<tool_call>", "close": "</tool_call>"} | _JSON
_QWEN_XML_CALL = _NAMED | {
    "open_pattern": rf"<tool_call>{_SPACE}<function={_NAME}>",
    "close_pattern": rf"</function>{_SPACE}</tool_call>",
    "content": "xml-inline",
    # A value stands on lines of its own. Any other white space is part of it, as in code.
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)"
        r"\n?</parameter>(?=\s*(?:<parameter=|\Z))"
    },
}
# Nothing marks Llama's call, so it must be the whole answer, or follow <|python_tag|>.
_LLAMA_CALL = _NAMED | _JSON
_LLAMA_CALL["open_pattern"] = _SPACE.join([
    r"(?:<\|python_tag\|>|\A)", r"\{", r'(?:"type": ?"function",)?',
    '"name":', f'"{_NAME}",', '"(?:parameters|arguments)":',
])  # fmt: skip
_LLAMA_CALL["close_pattern"] = rf"\}}{_SPACE}<\|(?:eot_id|eom_id|end_of_text)\|>"
_GEMMA_CALL = _NAMED | {
    "open_pattern": rf"<\|tool_call>call:{_NAME}",
    "close": "<tool_call|>",
    "content": "json",
    "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
}
# The function is named before the channel in a prompt, and after it by the model.
_HARMONY_TYPE = r" ?(?:<\|constrain\|> ?)?\w{0,16}<\|message\|>"
_HARMONY_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"
_HARMONY_TO = rf" to=(?:functions\.)?{_NAME}"
_HARMONY_CALL = _NAMED | _JSON
_HARMONY_CALL["open_pattern"] = (
    f"(?:{_HARMONY_CHANNEL}{_HARMONY_TO}(?:{_HARMONY_CHANNEL})?|{_HARMONY_TO}{_HARMONY_CHANNEL})"
    + _HARMONY_TYPE
)
_HARMONY_CALL["close"] = "<|call|>"
# The headers of the messages that are for the user, and any header that was cut short.
_HARMONY_HEADERS = (
    rf"<\|start\|>assistant|<\|channel\|>(?:final|commentary){_HARMONY_TYPE}"
    r"|<\|(?:start|channel)\|>\w{0,16}\Z"
)
_MISTRAL_CALL = _NAMED | _JSON
_MISTRAL_CALL["open_pattern"] = rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w{{9}})?\[ARGS\]"
_MISTRAL_CALL["close_pattern"] = r"(?=\[TOOL_CALLS\])|</s>"
_MISTRAL_LIST_OF_CALLS = {"open": "[TOOL_CALLS]", "close": "</s>"} | _JSON

_FAMILIES = (
    Family(
        "gpt-oss",
        ("<|channel|>analysis<|message|>",),
        {
            "reasoning_content": {"open": _HARMONY.opening, "close": "<|end|>"},
            "tool_calls": _HARMONY_CALL,
            "content": {"close_pattern": _HARMONY_HEADERS},
        },
        ("<|return|>", "<|call|>"),
    ),
    Family(
        "Gemma 4",
        ("<|tool_call>call:",),
        {
            "reasoning_content": {"open": _GEMMA.opening, "close": _GEMMA.closing},
            "tool_calls": _GEMMA_CALL,
        },
        ("<turn|>", "<|tool_response>"),
    ),
    Family(
        "Qwen 3.5",
        ("<tool_call>", "<function=", "<parameter="),
        {"tool_calls": _QWEN_XML_CALL},
        ("<|im_end|>",),
    ),
    Family(
        "Qwen 2.5 and 3",
        ("<tool_call>", "<function-name>"),
        {"tool_calls": _QWEN_JSON_CALL},
        ("<|im_end|>",),
    ),
    Family(
        "Llama 3",
        ("<|end_header_id|>", '"parameters": '),
        {"tool_calls": _LLAMA_CALL},
        ("<|eot_id|>", "<|eom_id|>"),
    ),
    Family("Mistral", ("[TOOL_CALLS]", "[ARGS]"), {"tool_calls": _MISTRAL_CALL}, ()),
    Family("Mistral 7B and Nemo", ("[TOOL_CALLS]",), {"tool_calls": _MISTRAL_LIST_OF_CALLS}, ()),
)


def family_of(tokenizer: Any) -> Family | None:
    source = template_source(tokenizer)
    return next((each for each in _FAMILIES if all(mark in source for mark in each.marks)), None)


def built_in_template(tokenizer: Any) -> tuple[str, dict[str, Any]] | None:
    """The name and the response template for a tokenizer's calls or reasoning, if any is known."""
    family = family_of(tokenizer)
    fields = dict(family.fields) if family else {}
    source = template_source(tokenizer)
    added = tokenizer.get_added_vocab()
    for thought in (THINK, _MISTRAL):
        if thought.opening in source or thought.opening in added:
            fields.setdefault(
                "reasoning_content", {"open": thought.opening, "close": thought.closing}
            )
    if not fields:
        return None
    name = family.name if family else fields["reasoning_content"]["open"]
    return name, {"start_anchor": _ANCHORS, "fields": {"content": {}} | fields}
