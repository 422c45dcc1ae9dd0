"""Reads the forms in which callers give prompts. `name` says which prompt an error is about."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from torch import Tensor

from ..checks import check_storage

Prompt = str | Sequence[int] | np.ndarray | Tensor
LARGEST_ID = 2**63 - 1


def as_list(name: str, items: Any) -> list[Any]:
    """A new list. A string would silently give its letters, and a dict its keys."""
    is_scalar = getattr(items, "ndim", 1) == 0
    is_table = hasattr(items, "columns")  # a data frame gives its column names
    wrong = isinstance(items, (str, bytes, bytearray, Mapping, Set))
    if wrong or is_scalar or is_table or not _is_iterable(items):
        raise TypeError(f"{name} must be a list, got {type(items).__name__}: {reprlib.repr(items)}")
    return list(items)


def _is_iterable(items: object) -> bool:
    return isinstance(items, Iterable) or hasattr(items, "__getitem__")  # as a torch Dataset is


def check_tokenizer(tokenizer: Any) -> None:
    if tokenizer is not None and (not callable(tokenizer) or isinstance(tokenizer, type)):
        raise TypeError(f"tokenizer must be one from transformers, got {reprlib.repr(tokenizer)}")


def check_text(name: str, text: str, tokenizer: Any) -> None:
    if tokenizer is None:
        raise TypeError(f"{name} is a string, so it needs a tokenizer")
    if not text:  # even if the tokenizer would give it a start token
        check_length(name, 0)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        found = f"{text[error.start]!r} at position {error.start}"
        raise ValueError(f"{name} must be valid UTF-8, and has the surrogate {found}") from None


def tokenize(tokenizer: Any, texts: list[str], special_tokens: bool = True) -> list[list[int]]:
    # Not verbose, or it warns of lengths by a limit of its own.
    options = {"add_special_tokens": special_tokens, "verbose": False}
    return list(tokenizer(texts, **options)["input_ids"])


def check_length(name: str, length: int) -> None:
    if not length:
        raise ValueError(f"{name} is empty; it must hold at least one token")


def as_vector(name: str, prompt: Any) -> Any:
    """A sequence or a 1-D array, whose ids are not checked yet."""
    if isinstance(prompt, Tensor):
        prompt = as_array(name, prompt)
    if isinstance(prompt, np.ndarray):
        if prompt.ndim != 1:
            raise ValueError(f"{name} must have one dimension, got shape {prompt.shape}")
        return prompt if type(prompt) is np.ndarray else prompt.tolist()  # it may be masked
    if not isinstance(prompt, Sequence) or isinstance(prompt, (bytes, bytearray)):
        raise TypeError(f"{name} must be a string or a list of ids, got {reprlib.repr(prompt)}")
    return prompt


def as_array(name: str, tensor: Tensor) -> np.ndarray:
    if tensor.is_floating_point() and tensor.numel():
        raise TypeError(f"{name} must hold integers, got a tensor of {tensor.dtype}")
    try:
        check_storage(name, tensor)
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:  # sparse, nested or on the meta device
        raise TypeError(f"{name} is a tensor that cannot be read: {error}") from error


def checked_ids(name: str, vector: Any, largest: int) -> list[int]:
    """A new list of plain ints."""
    ids = vector.tolist() if isinstance(vector, np.ndarray) else list(vector)
    for position, value in enumerate(ids):
        if type(value) is not int:
            if isinstance(value, (Tensor, np.ndarray, np.generic)) and value.ndim == 0:
                value = value.item()
            if isinstance(value, bool) or not isinstance(value, int):
                found = f"{reprlib.repr(value)} at position {position}"
                raise TypeError(f"{name} has {found}, which is not an integer")
            value = ids[position] = int(value)
        if not 0 <= value <= largest:
            shown = value if value.bit_length() < 128 else f"of {value.bit_length()} bits"
            found = f"{name} has the id {shown} at position {position}"
            if value < 0:
                raise ValueError(f"{found}, which is negative")
            if largest == LARGEST_ID:
                raise ValueError(f"{found}, which is past int64")
            raise ValueError(f"{found}, outside the vocabulary of {largest + 1} tokens")
    return ids
