"""From a record to its ids, through the chat template if that is asked for."""

from typing import Any

from ..engine.chats import ChatTemplate, Message, plain_messages
from ..engine.prompts import PromptReader
from ..jobs.fields import Record
from ..packing.prompts import check_text


def check_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        raise ValueError(f"--chat needs a chat template, and {tokenizer.name_or_path} has none")


def encode(reader: PromptReader, template: ChatTemplate | None, record: Record) -> list[int]:
    name, prompt = record.name, record.prompt
    try:
        if isinstance(prompt, str) and (prompt or not record.may_be_empty):
            check_text(name, prompt, reader.tokenizer)
        if template:
            messages = plain_messages(
                f"{name}: messages", _messages(name, prompt), reader.tokenizer
            )
            wants_answer = reader.new_tokens > 0 or messages[-1]["role"] != "assistant"
            return template.read(reader, name, messages, add_generation_prompt=wants_answer)
        return (reader.read_text if isinstance(prompt, str) else reader.read)(name, prompt)
    except TypeError as error:  # a file's fault, and no program's
        raise ValueError(str(error)) from error


def _messages(name: str, prompt: Any) -> list[Message]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list) or not messages or not all(map(_has_role, messages)):
        raise ValueError(f"with --chat, {name} must be a string, or messages with role and content")
    return messages


def _has_role(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("role")) is str
