"""What differs between transformers' tokenizers, as far as their vocabularies go."""

from typing import Any


def added_ids(tokenizer: Any) -> frozenset[int]:
    """The ids of the tokens that were added to its base vocabulary, such as the special ones."""
    try:
        return frozenset(tokenizer.added_tokens_decoder)
    except (AttributeError, NotImplementedError):  # as in Mistral's own
        return frozenset(getattr(tokenizer, "all_special_ids", ()))


def is_made_up(tokenizer: Any) -> bool:
    """Whether it has no real vocabulary: transformers makes one up where the files are missing."""
    return len(tokenizer) <= len(added_ids(tokenizer)) + 1
