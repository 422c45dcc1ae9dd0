"""From a record to its ids, through the chat template if that is asked for."""

from typing import Any

from ..engine.prompts import PromptReader
from ..jobs.fields import Record
from ..packing.prompts import check_text


def check_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        raise ValueError(f"--chat needs a chat template, and {tokenizer.name_or_path} has none")


def encode(reader: PromptReader, chat: bool, record: Record) -> list[int]:
    name, prompt = record.name, record.prompt
    try:
        if isinstance(prompt, str) and (prompt or not record.may_be_empty):
            check_text(name, prompt, reader.tokenizer)
        if chat:
            return reader.read_chat(name, _messages(name, prompt))
        return (reader.read_text if isinstance(prompt, str) else reader.read)(name, prompt)
    except TypeError as error:  # a file's fault, and no program's
        raise ValueError(str(error)) from error


def _messages(name: str, prompt: Any) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise ValueError(f"with --chat, {name} must be a string, or messages with role and content")
    return messages


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(type(value.get(k)) is str for k in ("role", "content"))
