"""From messages to ids, through the tokenizer's chat template."""

from ..packing.prompts import check_text
from .batcher import Batcher


def read_chat(batcher: Batcher, name: str, messages: list[dict[str, str]]) -> list[int]:
    wants_answer = batcher.new_tokens > 0 or messages[-1]["role"] != "assistant"
    try:
        options = {"add_generation_prompt": wants_answer, "tokenize": False}
        text = str(batcher.tokenizer.apply_chat_template(messages, **options))
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(f"the chat template refuses {name}: {error}") from error
    check_text(name, text, batcher.tokenizer)
    return batcher.read_text(name, text, special_tokens=False)  # the template has them
