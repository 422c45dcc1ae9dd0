"""Reads a chat's answer as its ids arrive: the reasoning, the content and whole calls.

This is the one reading of an answer. A stream sends its parts as they come, and any other reply
joins them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..engine.detokenizer import Detokenizer
from ..engine.text import Text
from .calls import Call, Functions, JsonCall
from .controls import BREAK, ControlTokens
from .regions import Chunk, Regions
from .responses import CALLS, CONTENT, REASONING, ResponseTemplate


@dataclass(frozen=True)
class Reading:
    """How to read the answers to one prompt."""

    controls: ControlTokens
    template: ResponseTemplate | None
    ending: str  # of the prompt
    turn_ends: frozenset[int]  # any other end token cuts the answer short
    functions: Functions
    most_calls: int | None = None
    has_schema: bool = False  # then all that follows the reasoning is JSON
    calls_in_json: bool = False  # the content may be a call, as `JsonCall` reads it
    only_function: str | None = None  # the content is its arguments


class Answer(Text):
    """A chat's answer. Its text is the content, and stop strings apply to that alone.

    `asides` has the pieces of the reasoning, as strings, and each `Call`. `context` is the prompt
    if the answer continues a message.
    """

    def __init__(
        self, tokenizer: Any, context: list[int], stops: Sequence[str], reading: Reading
    ) -> None:
        super().__init__(tokenizer, context, stops)
        self._detokenizer = Detokenizer(tokenizer, context, skip_special=False)
        self._reading = reading
        self._calls = 0
        self._has_begun = False
        self._regions: Regions | None = None
        self._json_call: JsonCall | None = None
        self._may_stop = True
        self._ordinary = ""  # the latest text since a control token
        # White space around a thought or a call only sets it apart. So that is held back here,
        # until more text of the same kind follows.
        self._gap: str | None = None  # in the content, if a thought or a call came last
        self._reasoning_gap: str | None = None  # None before any reasoning

    @property
    def certain(self) -> str:
        return super().certain.rstrip() if self._regions else super().certain

    def finish(self, end_token: int | None, is_complete: bool) -> None:
        self._begin()
        self._feed(self._detokenizer.flush())
        has_ended = is_complete or end_token in self._reading.turn_ends
        if self._regions:
            mark = self._reading.controls.by_id.get(end_token, "") if end_token is not None else ""
            self._take(self._regions.finish(mark, has_ended))
        if self._json_call:
            call = self._json_call.call() if has_ended else None
            if call:
                self._add_call(call)
            else:
                self._append(self._json_call.text, may_stop=False)
        if self._gap is not None:
            self.whole = self.whole.rstrip()
        self._regions = None
        self._json_call = None

    def _begin(self) -> None:
        """Makes the parser, which a row needs only once it runs. Thousands may wait."""
        if self._has_begun:
            return
        self._has_begun = True
        reading = self._reading
        if reading.calls_in_json:
            self._json_call = JsonCall(reading.functions, reading.only_function)
        if reading.template:
            functions = {} if reading.has_schema else reading.functions
            self._regions = Regions(reading.template, reading.ending, functions)
            self._resume(self._regions.of_prompt)

    def _resume(self, begun: list[Chunk | Call]) -> None:
        """Takes up the white space where the prompt left off."""
        for part in begun:
            if not isinstance(part, Chunk) or part.kind != CONTENT:
                self._gap = ""
            elif part.text.strip():
                self._gap = None
        last = begun[-1] if begun else None
        if isinstance(last, Chunk) and last.kind == REASONING and last.text.strip():
            self._reasoning_gap = ""

    def _read(self, token: int, may_stop: bool) -> None:
        self._begin()
        self._may_stop = may_stop
        abandoned, own = self._detokenizer.add(token)
        controls = self._reading.controls
        if token in controls.by_id:
            self._ordinary = ""
            self._feed(abandoned + own)
        elif text := abandoned + own:
            before = self._ordinary
            self._ordinary = (before + text)[-controls.longest :]
            self._feed(controls.broken(text, before))

    def _feed(self, text: str) -> None:
        if not text:
            return
        self._take(self._regions.feed(text) if self._regions else [Chunk(CONTENT, text)])
        # Within the JSON, nothing may be taken for a mark.
        if self._regions and self._reading.has_schema and self._has_json:
            regions = self._regions
            self._regions = None
            self._take(regions.finish("", has_ended=False))

    @property
    def _has_json(self) -> bool:
        return bool((self._json_call.text if self._json_call else self.whole).strip())

    def _take(self, parts: Iterable[Chunk | Call]) -> None:
        for part in parts:
            if self.has_stopped:
                return
            if isinstance(part, Call):
                self._interrupt_content()
                self._add_call(part)
            elif part.kind == CALLS:  # which the user gets as the model wrote it
                self._add_content(part.text.replace(BREAK, ""), may_stop=False)
            elif part.kind == REASONING:
                self._interrupt_content()
                self._add_reasoning(self._shown(part.text, ()))
            else:
                self._add_content(self._shown(part.text, self._stops), self._may_stop)

    def _shown(self, text: str, stops: Sequence[str]) -> str:
        """Leaves out special tokens, unless a stop string such as "<|im_start|>user" needs them."""
        return self._reading.controls.without_special(text, stops).replace(BREAK, "")

    def _interrupt_content(self) -> None:
        if self._gap is None:
            self._gap = ""
            if self.whole.isspace():
                self.whole = self._closed = ""

    def _add_content(self, text: str, may_stop: bool) -> None:
        if self._gap is not None:
            if not text.strip():
                self._gap += text
                return
            text = self._gap + text if self.whole else text.lstrip()
            self._gap = None
        if self._json_call:
            if self._json_call.holds(text):
                return
            text = self._json_call.text
            self._json_call = None
        self._append(text, may_stop)

    def _add_reasoning(self, text: str) -> None:
        if kept := text.rstrip():
            gap = self._reasoning_gap
            self.asides.append(kept.lstrip() if gap is None else gap + kept)
            self._reasoning_gap = text[len(kept) :]
        elif self._reasoning_gap is not None:
            self._reasoning_gap += text

    def _add_call(self, call: Call) -> None:
        if self._calls != self._reading.most_calls:
            self._calls += 1
            self.asides.append(call)
