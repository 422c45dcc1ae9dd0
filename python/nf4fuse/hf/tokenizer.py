"""Reads a checkpoint's tokenizer, and tells a real vocabulary from a made-up one."""

from collections.abc import Mapping
from typing import Any


def read_tokenizer(name: str, **options: Any) -> Any:
    """Always transformers' own kind.

    Where mistral-common is installed it would give Mistral's, which has no Jinja chat template and
    lists no added tokens.
    """
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, mistral_format=False, **options)


def lists_its_tokens(tokenizer: Any) -> bool:
    """Whether it is transformers' own kind. Mistral's spells the same tokens in another way."""
    return isinstance(getattr(tokenizer, "added_tokens_decoder", None), Mapping)


def is_made_up(tokenizer: Any) -> bool:
    """Whether it has no real vocabulary: transformers makes one up where the files are missing."""
    return len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1
