"""The text of a completion, as its tokens arrive."""

import array
import reprlib
from collections import deque
from collections.abc import Sequence
from typing import Any

from ..packing.prompts import as_list
from .detokenizer import Detokenizer, Gain, decode


def checked_stops(stop: Any) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else as_list("stop", () if stop is None else stop)
    for each in stops:
        if not isinstance(each, str):
            raise TypeError(f"stop must hold strings, got {reprlib.repr(each)}")
        if not each:
            raise ValueError("stop must not hold an empty string")
    return tuple(stops)


class Text:
    """`whole` is the text so far, without a stop string. `offsets` has each token's place in it."""

    def __init__(self, tokenizer: Any, prompt: list[int], stops: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special=True)
        self._closed = ""  # the text before any unfinished character
        self.whole = ""
        self.offsets = array.array("q")
        self.has_stopped = False
        self.asides: list[Any] = []  # what a chat's answer has beside its text
        self._may_lag = False
        self._unread = deque[tuple[int, bool]]()

    def let_lag(self) -> None:
        """Leaves decoding to `catch_up`, unless a stop string could end the row."""
        self._may_lag = not self._stops

    def add(self, token: int, may_stop: bool = True) -> None:
        if self._tokenizer is not None:
            self._unread.append((token, may_stop))
        if not self._may_lag:
            self.catch_up()

    def catch_up(self) -> None:
        while self._unread:
            self._read(*self._unread.popleft())

    def finish(self, end_token: int | None, is_complete: bool) -> None:
        """The row has ended: at that token, with its schema's value, or else cut short."""

    def _read(self, token: int, may_stop: bool) -> None:
        abandoned, own = self._gain(token)
        self.offsets.append(len(self._closed) + len(abandoned))
        self._append(abandoned + own, may_stop, self._detokenizer.unfinished)

    def _append(self, text: str, may_stop: bool, unfinished: str = "") -> None:
        searched = len(self._closed) + 1  # a stop string must end here or later
        self._closed += text
        self.whole = self._closed + unfinished
        found = (self.whole.find(stop, max(searched - len(stop), 0)) for stop in self._stops)
        if may_stop and (places := [at for at in found if at >= 0]):
            self.whole = self.whole[: min(places)]
            self.has_stopped = True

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

    def _gain(self, token: int) -> Gain:
        is_shown = decode(self._tokenizer, [token], skip_special=True)
        if is_shown or not (special := decode(self._tokenizer, [token], False)):
            return self._detokenizer.add(token)
        # It is left out, unless a stop string such as "<|im_start|>user" needs it to match.
        if any(special in stop for stop in self._stops):
            return Gain(self._detokenizer.flush(), special)
        return Gain("", "")
