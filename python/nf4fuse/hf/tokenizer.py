"""Reads a checkpoint's tokenizer, and tells a real vocabulary from a made-up one."""

from collections.abc import Mapping
from typing import Any


def read_tokenizer(name: str, **options: Any) -> Any:
    """Always transformers' own kind.

    Where mistral-common is installed it would give Mistral's, which has no Jinja chat template and
    lists no added tokens.
    """
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(name, mistral_format=False, **options)
    is_converted = str(tokenizer.init_kwargs.get("vocab_file")).endswith("tekken.json")
    if is_converted and tokenizer.bos_token is None:
        # That file alone does not say so, but Mistral's models expect the start token.
        tokenizer.bos_token = "<s>"
        tokenizer.eos_token = "</s>"
        tokenizer.add_bos_token = True
    return tokenizer


def lists_its_tokens(tokenizer: Any) -> bool:
    """Whether it is transformers' own kind. Mistral's spells the same tokens in another way."""
    return isinstance(getattr(tokenizer, "added_tokens_decoder", None), Mapping)


def is_made_up(tokenizer: Any) -> bool:
    """Whether it has no real vocabulary: transformers makes one up where the files are missing."""
    return len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1
