"""Checks that a draft model's ids mean what those of the model do."""

import contextlib
import warnings
import weakref
from typing import Any, NamedTuple

from ..errors import FallbackWarning
from ..hf.tokenizer import is_made_up, lists_its_tokens, read_tokenizer
from .model import Model

_MOST_PADDING = 0.01  # of a vocabulary. Models of one family round its size up differently.


class _Vocabulary(NamedTuple):
    tokens: dict[int, str]
    added: frozenset[int]  # fine-tunes add and rename those


# Kept by tokenizer, or by the model that it lies with. Reading one takes as long as many steps.
_VOCABULARIES = weakref.WeakKeyDictionary[Any, _Vocabulary | None]()


def checked_draft_model(module: Any, tokenizer: Any, model: Model | None = None) -> Model:
    """The draft model, or a ValueError if its ids mean other tokens than the tokenizer's.

    With a tokenizer of None, the one that lies with `model`'s files is used.
    """
    try:
        draft = Model(module)
    except TypeError:
        found = type(module).__name__
        raise TypeError(f"draft_model must be a model from nf4fuse.load, got {found}") from None
    name = f"the draft model {draft.inner.name_or_path}".strip()
    if draft.share:
        raise ValueError(f"{name} must be whole, but tensor_parallel has split it")
    own = _vocabulary_of(draft.inner)
    needed = _vocabulary_of(model.inner if model and not lists_its_tokens(tokenizer) else tokenizer)
    if own and needed:
        difference = _first_difference(own, needed)
    else:  # only their sizes are left to go by
        size = model.vocabulary if model else len(tokenizer)
        is_close = abs(draft.vocabulary - size) <= _MOST_PADDING * size
        difference = "" if is_close else f"it has {draft.vocabulary} tokens, and the model {size}"
    if difference:
        raise ValueError(f"{name} must have the model's tokenizer, but {difference}")
    return draft


def warn_of_no_guesses(reason: str) -> None:
    message = f"nf4fuse goes without the draft model, since {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=1)


def _first_difference(own: _Vocabulary, needed: _Vocabulary) -> str:
    if own.tokens == needed.tokens:
        return ""
    for token in sorted((own.tokens.keys() | needed.tokens.keys()) - own.added - needed.added):
        ours, theirs = (each.tokens.get(token) for each in (own, needed))
        if ours != theirs:
            return f"its id {token} is {_shown(ours)}, and the model's is {_shown(theirs)}"
    return ""


def _shown(token: str | None) -> str:
    return "unused" if token is None else repr(token)


def _vocabulary_of(owner: Any) -> _Vocabulary | None:
    """The vocabulary of a tokenizer, or of the one that lies with a model's files, if any."""
    with contextlib.suppress(KeyError, TypeError):  # not every tokenizer can be a key
        return _VOCABULARIES[owner]
    tokenizer = owner if hasattr(owner, "get_vocab") else _own_tokenizer(owner)
    is_real = lists_its_tokens(tokenizer) and not is_made_up(tokenizer)
    found = _read_vocabulary(tokenizer) if is_real else None
    with contextlib.suppress(TypeError):
        _VOCABULARIES[owner] = found
    return found


def _read_vocabulary(tokenizer: Any) -> _Vocabulary:
    tokens = {token: text for text, token in tokenizer.get_vocab().items()}
    return _Vocabulary(tokens, frozenset(tokenizer.added_tokens_decoder))


def _own_tokenizer(model: Any) -> Any:
    if not (name := getattr(model, "name_or_path", "")):
        return None
    try:
        revision = getattr(model.config, "_commit_hash", None)
        return read_tokenizer(name, revision=revision, trust_remote_code=False)
    except Exception:  # a missing one raises errors of any kind
        return None
