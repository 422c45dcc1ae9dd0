"""Turns tokens into text one at a time, in time that grows in step with their count."""

import codecs
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

UNFINISHED = "\ufffd"  # what bytes that are no whole character decode to
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")  # SentencePiece's token for one byte
_ESCAPED_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), UNFINISHED)


class Gain(NamedTuple):
    """The text that one token has settled."""

    abandoned: str  # stands for the bytes of earlier tokens, which this one did not continue
    own: str


def decode(tokenizer: Any, ids: Sequence[int], skip_special: bool) -> str:
    options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(ids, **options))


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """The bytes of a token that may hold part of a character."""
    name = tokenizer.convert_ids_to_tokens(token)
    if found := _FALLBACK_BYTE.fullmatch(name):
        return bytes.fromhex(found[1])
    alone = decode(tokenizer, [token], skip_special=False)
    if all(letter in _BYTE_LEVEL for letter in name):
        data = bytes(_BYTE_LEVEL[letter] for letter in name)
        if data.decode(errors="replace") == alone:
            return data
    return alone.encode()


class Detokenizer:
    """Decodes the tokens that follow `context`.

    Many tokenizers drop a text's first space, so each token is decoded behind the last one. A token
    with part of a character goes by its bytes instead.
    """

    def __init__(self, tokenizer: Any, context: Sequence[int], skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._skip_special = skip_special
        self._pending = b""  # the start of a character
        # Byte-level tokenizers write one U+FFFD for a broken character, and SentencePiece one for
        # each of its bytes.
        self._errors = "replace"

    @property
    def unfinished(self) -> str:
        """What the text ends in, if no token follows."""
        return self._pending.decode(errors=self._errors).translate(_ESCAPED_BYTES)

    def add(self, token: int) -> Gain:
        piece = self._piece(token)
        if piece == "" and self._tokenizer.convert_ids_to_tokens(token) is None:
            return Gain("", "")  # an id that only the model has
        self._context = [token]
        if piece is not None:
            return Gain(self.flush(), piece)
        data = token_bytes(self._tokenizer, token)
        if _FALLBACK_BYTE.fullmatch(self._tokenizer.convert_ids_to_tokens(token)):
            self._errors = "surrogateescape"
        is_continued = len((self._pending + data[:1]).decode(errors="replace")) == 1
        abandoned = "" if is_continued else self.flush()
        data = self._pending + data
        text, used = codecs.utf_8_decode(data, self._errors, False)
        self._pending = data[used:]
        return Gain(abandoned, text.translate(_ESCAPED_BYTES))

    def flush(self) -> str:
        """Gives up on an unfinished character, and gives what stands for it."""
        text = self.unfinished
        self._pending = b""
        return text

    def _piece(self, token: int) -> str | None:
        """The token's text in its place, or None if broken bytes are in it or before it."""
        before = self._decode(self._context)
        after = self._decode([*self._context, token])
        piece = after[len(before) :]
        if not after.startswith(before) or UNFINISHED in piece:
            return None
        if before.endswith(UNFINISHED) and UNFINISHED in self._decode([token]):
            return None  # it continues a character, and does not end it
        return piece

    def _decode(self, ids: Sequence[int]) -> str:
        return decode(self._tokenizer, ids, self._skip_special)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others in order from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    return alphabet | {chr(0x100 + place): byte for place, byte in enumerate(others)}


_BYTE_LEVEL = _byte_level_alphabet()
