"""The text of a completion, as its tokens arrive."""

import reprlib
from collections.abc import Sequence
from typing import Any

from ..packing.prompts import as_list

UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


def checked_stops(stop: Any) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else as_list("stop", () if stop is None else stop)
    for each in stops:
        if not isinstance(each, str):
            raise TypeError(f"stop must hold strings, got {reprlib.repr(each)}")
        if not each:
            raise ValueError("stop must not hold an empty string")
    return tuple(stops)


def decode(tokenizer: Any, ids: Sequence[int], skip_special: bool) -> str:
    options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
    return str(tokenizer.decode(ids, **options))


class Text:
    """Tokens are decoded behind earlier ones, since many tokenizers drop a text's first space."""

    def __init__(self, tokenizer: Any, prompt: list[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._behind, self._open = prompt, list[int]()  # open: no whole characters yet
        self._closed = ""  # the text of all tokens before the open ones
        self.whole = ""  # so far, and without a stop string
        self.has_stopped = False
        self._may_lag, self._unread = False, list[tuple[int, bool]]()
        self._skips_special = True

    def let_lag(self) -> None:
        """Leaves decoding to `catch_up`, unless a stop string could end the row."""
        self._may_lag = not self._stops

    def keep_special_tokens(self) -> None:
        """Leaves special tokens in the text, for a parser whose marks they are."""
        self._skips_special = False

    def add(self, token: int, may_stop: bool = True) -> None:
        if self._tokenizer is not None:
            self._unread.append((token, may_stop))
        if not self._may_lag:
            self.catch_up()

    def catch_up(self) -> None:
        while self._unread:
            self._read(*self._unread.pop(0))

    def _read(self, token: int, may_stop: bool) -> None:
        searched = len(self._closed) + 1  # a stop string must end here or later
        if not self._decode([token]) and (special := decode(self._tokenizer, [token], False)):
            # It is left out, unless a stop string such as "<|im_start|>user" needs it to match.
            if any(special in stop for stop in self._stops):
                self.whole = self._closed = self.whole + special
                self._behind, self._open = self._open or self._behind, []
        else:
            self._extend(token)
        found = (self.whole.find(stop, max(searched - len(stop), 0)) for stop in self._stops)
        if may_stop and (places := [at for at in found if at >= 0]):
            self.whole, self.has_stopped = self.whole[: min(places)], True

    @property
    def certain(self) -> str:
        """The start of the text that no later token can change or cut."""
        text = self._closed[: len(self.whole)]
        begun = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop), len(text)) + 1)
            if text.endswith(stop[:size])
        )
        return text[: len(text) - max(begun, default=0)]

    def _extend(self, token: int) -> None:
        # A run of U+FFFD stays open, and is decoded again at each step. With byte fallback, a cut
        # in it could fall inside a character, and change the text.
        self._open.append(token)
        before, after = self._decode(self._behind), self._decode(self._behind + self._open)
        # With byte fallback, one stray byte spoils the whole run of bytes that it follows.
        new = after[len(before) :] if after.startswith(before) else self._decode(self._open)
        self.whole = self._closed + new
        if new and not new.endswith(UNFINISHED):
            self._closed, self._behind, self._open = self.whole, self._open, []

    def _decode(self, ids: list[int]) -> str:
        return decode(self._tokenizer, ids, self._skips_special)
