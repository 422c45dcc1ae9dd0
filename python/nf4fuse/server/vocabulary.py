"""The text of single tokens, and of sequences as clients want to see them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..engine.detokenizer import UNFINISHED, Detokenizer, decode, token_bytes
from ..packing.prompts import tokenize


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self.largest_id = (
            max(size, len(tokenizer)) - 1
        )  # either may have tokens that the other lacks
        # Many tokenizers add a space to the start of a text, and drop it from the first token.
        # So tokens are decoded behind these.
        self._anchor = self._encode("a")
        self._anchor_length = len(self.decode(self._anchor))
        self.piece = functools.cache(lambda token: self._within_text([token]))

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return tokenize(self._tokenizer, [text], special_tokens)[0]

    def decode(self, ids: Sequence[int]) -> str:
        return decode(self._tokenizer, ids, skip_special=False)

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, also for part of a character."""
        piece = self.piece(token)
        return token_bytes(self._tokenizer, token) if UNFINISHED in piece else piece.encode()

    def segments(self, ids: Sequence[int]) -> list[str]:
        """A string for each token. A character that spans tokens is in the last of them."""
        if UNFINISHED not in "".join(pieces := list(map(self.piece, ids))):
            return pieces
        return self._segments_behind(self._anchor, ids)

    def echo(self, prompt: str | list[int], ids: list[int]) -> tuple[str, list[int]]:
        """A prompt's text, and where each of its tokens begins in that."""
        text = prompt if isinstance(prompt, str) else self.decode(ids)
        offsets, end = _places_in(text, self.segments(ids))
        if end == len(text):
            return text, offsets
        if not isinstance(prompt, str):
            segments = self._segments_behind([], ids)
            text = "".join(segments)
            return text, _places_in(text, segments)[0]
        if getattr(self._tokenizer, "is_fast", False):  # it has normalized the text
            spans = self._tokenizer(prompt, return_offsets_mapping=True).offset_mapping
            offsets = list(itertools.accumulate((start for start, _ in spans), max))
        return text, offsets

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenizes with no special token, and no space that the text does not have."""
        ids = self._encode(text)
        if self._within_text(ids) != text:
            for anchor in ("\n", "=", "a"):  # one of them will not merge with the text's start
                behind = self._encode(anchor + text)[len(self._encode(anchor)) :]
                if self._within_text(behind) == text:
                    return behind
        return ids

    @functools.cached_property
    def newlines_by_colon(self) -> dict[int, np.ndarray]:
        """For each token that ends in a colon, all those that begin with a line break."""
        pieces = list(enumerate(map(self.piece, range(self._size))))
        newlines = [token for token, piece in pieces if piece.startswith(("\n", "\r\n"))]
        colons = [token for token, piece in pieces if piece.endswith(":")]
        return dict.fromkeys(colons, np.array(newlines, np.int64))

    def _encode(self, text: str) -> list[int]:
        return self.encode(text, special_tokens=False)

    def _segments_behind(self, context: list[int], ids: Sequence[int]) -> list[str]:
        detokenizer = Detokenizer(self._tokenizer, context, skip_special=False)
        segments = [""]  # the context's
        for token in ids:
            abandoned, own = detokenizer.add(token)
            segments[-1] += abandoned
            segments.append(own)
        segments[-1] += detokenizer.flush()
        return segments[1:]

    def _within_text(self, ids: Sequence[int]) -> str:
        return self.decode([*self._anchor, *ids])[self._anchor_length :]


def _places_in(text: str, segments: list[str]) -> tuple[list[int], int]:
    """Where each segment begins, and the last ends. A text may lack special tokens or a space."""
    if "".join(segments) == text:
        *offsets, end = itertools.accumulate(map(len, segments), initial=0)
        return offsets, end
    offsets = []
    end = 0
    for segment in segments:
        offsets.append(end)
        forms = (segment, segment.removeprefix(" "), "")
        end += len(next(form for form in forms if text.startswith(form, end)))
    return offsets, end
