"""From a record to its ids, through the chat template if that is asked for."""

import json
from typing import Any

from ..chat.controls import ControlTokens
from ..chat.families import built_in_template
from ..chat.messages import Conversation, Message, checked_tools, plain_messages
from ..chat.template import ChatTemplate
from ..engine.prompts import PromptReader
from ..jobs.fields import Record
from ..packing.prompts import check_text


def check_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        raise ValueError(f"--chat needs a chat template, and {tokenizer.name_or_path} has none")


def template_of(tokenizer: Any) -> ChatTemplate:
    _, built_in = built_in_template(tokenizer) or ("", None)
    controls = ControlTokens(tokenizer, getattr(tokenizer, "response_template", None) or built_in)
    return ChatTemplate(tokenizer, controls, trusts_assistant=True)


def encode(reader: PromptReader, template: ChatTemplate | None, record: Record) -> list[int]:
    name = record.name
    prompt = record.prompt
    try:
        if isinstance(prompt, str) and (prompt or not record.may_be_empty):
            check_text(name, prompt, reader.tokenizer)
        if template:
            messages = plain_messages(
                f"{name}: messages", _messages(name, prompt), reader.tokenizer
            )
            wants_answer = reader.new_tokens > 0 or messages[-1]["role"] != "assistant"
            chat = Conversation(messages, _tools(record))
            return template.prompt(reader, name, chat, {"add_generation_prompt": wants_answer}).ids
        return (reader.read_text if isinstance(prompt, str) else reader.read)(name, prompt)
    except TypeError as error:  # a file's fault, and no program's
        raise ValueError(str(error)) from error


def _messages(name: str, prompt: Any) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list) or not messages or not all(map(_has_role, messages)):
        raise ValueError(f"with --chat, {name} must be a string, or messages with role and content")
    return messages


def _tools(record: Record) -> list[dict[str, Any]]:
    """The record's field `tools`. Data sets often hold it as JSON text, or with bare functions."""
    name = f"{record.name}: tools"
    tools = record.others.get("tools")
    if not tools or tools != tools:  # a data frame's NaN
        return []
    if isinstance(tools, str):
        try:
            tools = json.loads(tools) or []
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} must be a list of functions, or its JSON: {error}") from None
    if isinstance(tools, list):
        tools = [
            {"type": "function", "function": tool}
            if isinstance(tool, dict) and "function" not in tool
            else tool
            for tool in tools
        ]
    return checked_tools(name, tools)


def _has_role(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("role")) is str
