"""Cuts an answer's text into reasoning, content and calls, with transformers' parser."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .calls import Call, Functions, parsed_calls
from .controls import BREAK
from .responses import CALLS, KINDS, ResponseTemplate


class Chunk(NamedTuple):
    kind: str  # CONTENT or REASONING; or CALLS, for the whole text of what gave no call
    text: str


class Regions:
    """Parses one answer. `ending` is the prompt's, which may have opened a region."""

    def __init__(self, template: ResponseTemplate, ending: str, functions: Functions) -> None:
        self._field = template.calls
        self._functions = functions
        self._parser = template.parser(reads_calls=bool(functions))
        self._body: list[str] | None = None  # of the call that is open
        self._searched = 0  # no further call opens before this place in the text
        self._is_cut = False
        self._end_token = ""
        begun = template.begun(ending)
        self._pieces: list[str] = []
        self._prompt_length = 0
        self._may_hold_prompt = False
        self.of_prompt = list(self.feed(begun))
        self._prompt_length = len(begun)
        self._may_hold_prompt = True

    def feed(self, text: str) -> Iterator[Chunk | Call]:
        self._pieces.append(text)
        return self._read(self._parser.feed(text))

    def finish(self, end_token: str, has_ended: bool) -> Iterator[Chunk | Call]:
        """Gives what was held back. `has_ended` says that the model ended its turn by itself."""
        self._is_cut = not has_ended
        close = self._field and self._field.close_re
        if self._body is not None and close and not close.match(""):
            self._end_token = end_token  # it may be the call's closing mark
            yield from self.feed(end_token)
        yield from self._read(self._parser.finalize()[1])

    def _read(self, events: list[dict[str, Any]]) -> Iterator[Chunk | Call]:
        for event in events:
            kind = KINDS.get(event["field"])
            if kind == CALLS:
                yield from self._read_call(event)
            elif kind and event["type"] == "region_chunk":
                yield Chunk(kind, self._without_prompt(event["text"]))
            elif kind and event["type"] == "region_open":
                yield Chunk(kind, "")

    def _without_prompt(self, chunk: str) -> str:
        """The parser holds back what may begin a delimiter, and that may be the prompt's end."""
        if not self._may_hold_prompt:
            return chunk
        self._may_hold_prompt = False
        start = "".join(self._pieces).rfind(chunk)
        return chunk[max(self._prompt_length - start, 0) :]

    def _read_call(self, event: dict[str, Any]) -> Iterator[Chunk | Call]:
        if event["type"] == "region_open":
            self._body = []
        elif event["type"] == "region_chunk" and self._body is not None:
            self._body.append(event["text"])
        elif self._body is not None:
            body = "".join(self._body)
            self._body = None
            yield from self._closed(body)

    def _closed(self, body: str) -> Iterator[Chunk | Call]:
        """Judges a call's region. The parser also closes one that the text ends in."""
        text = "".join(self._pieces)
        self._pieces = [text]
        openings = self._field.open_re.finditer(text, self._searched)
        *_, opening = (each for each in openings if text.startswith(body, each.end()))
        end = opening.end() + len(body)
        groups = opening.groupdict()
        is_whole = not self._is_cut
        if self._field.close_re:
            # Behind a cut, more text stands in for the rest, so that no `$` matches.
            closing = self._field.close_re.match(text + BREAK if self._is_cut else text, end)
            is_whole = bool(closing)
            if closing:
                end = closing.end()
                groups |= closing.groupdict()
        self._searched = end
        calls = []
        if is_whole:
            groups = {name: value for name, value in groups.items() if value is not None}
            calls = parsed_calls(self._field, body, groups, self._functions)
        for call in calls:
            yield call._replace(arguments=call.arguments.replace(BREAK, ""))
        if not calls:
            own = text[max(opening.start(), self._prompt_length) : end]
            yield Chunk(CALLS, own.removesuffix(self._end_token))
