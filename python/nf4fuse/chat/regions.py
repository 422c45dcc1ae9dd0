"""Cuts an answer's text into reasoning, content and calls, with transformers' parser."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .calls import Call, Functions, parsed_calls
from .controls import BREAK
from .responses import CALLS, CONTENT, KINDS, REASONING, ResponseTemplate


class Chunk(NamedTuple):
    kind: str  # CONTENT or REASONING; or CALLS, for the whole text of what gave no call
    text: str


class Regions:
    """Parses one answer. `ending` is the prompt's, which may have opened a region.

    The parser's events leave out the delimiters. So this follows it through the text, to see
    whether a call was closed, and to give back one that was not as the model wrote it.
    """

    def __init__(self, template: ResponseTemplate, ending: str, functions: Functions) -> None:
        self._fields = template.fields
        self._functions = functions
        self._parser = template.parser(reads_calls=bool(functions))
        self._pieces: list[str] = []  # of the text
        self._position = 0  # the parser's. Between regions, it may be a delimiter further on.
        self._opening: Any = None  # the match that opened the current region
        self._is_in_call = False
        self._is_cut = False
        self._end_token = ""
        self._held = ""
        begun = template.begun(ending)
        self._prompt_length = len(begun)
        self.of_prompt = list(self.feed(begun))
        self._held = template.held_back(begun, reads_calls=bool(functions))

    def feed(self, text: str) -> Iterator[Chunk | Call]:
        self._pieces.append(text)
        return self._read(self._parser.feed(text))

    def finish(self, end_token: str, has_ended: bool) -> Iterator[Chunk | Call]:
        """Gives what was held back. `has_ended` says that the model ended its turn by itself."""
        self._is_cut = not has_ended
        close = self._is_in_call and self._fields[CALLS].close_re
        if close and not close.match(""):
            self._end_token = end_token  # it may be the call's closing mark
            yield from self.feed(end_token)
        yield from self._read(self._parser.finalize()[1])

    def _read(self, events: list[dict[str, Any]]) -> Iterator[Chunk | Call]:
        for event in events:
            field = self._fields[event["field"]]
            kind = KINDS.get(field.name)
            if event["type"] == "region_chunk":
                self._position += len(event["text"])
                if kind in (CONTENT, REASONING):
                    yield Chunk(kind, self._without_prompt(event["text"]))
            elif field.open_re and event["type"] == "region_open":
                self._open(field)
                if kind == REASONING:
                    yield Chunk(kind, "")
            elif field.open_re:
                yield from self._close(field)

    def _without_prompt(self, chunk: str) -> str:
        """Leaves out the prompt's end, if the parser had held that back as a possible delimiter."""
        held = self._held
        if held.startswith(chunk):
            self._held = held[len(chunk) :]
            return ""
        self._held = ""
        return chunk.removeprefix(held)

    def _text(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    def _open(self, field: Any) -> None:
        self._opening = field.open_re.search(self._text(), self._position)
        self._position = self._opening.end()
        self._is_in_call = field.name == CALLS
        self._held = ""

    def _close(self, field: Any) -> Iterator[Chunk | Call]:
        """The parser also closes a region that the text ends in, which makes no call whole."""
        text = self._text()
        body = text[self._opening.end() : self._position]
        groups = self._opening.groupdict()
        is_whole = not self._is_cut
        if field.close_re:
            # Behind a cut, more text stands in for the rest, so that no `$` matches.
            closing = field.close_re.match(text + BREAK if self._is_cut else text, self._position)
            is_whole = bool(closing)
            if closing:
                self._position = closing.end()
                groups |= closing.groupdict()
        self._held = ""
        self._is_in_call = False
        if field.name != CALLS:
            return
        groups = {name: value for name, value in groups.items() if value is not None}
        calls = parsed_calls(field, body, groups, self._functions) if is_whole else []
        for call in calls:
            yield call._replace(arguments=call.arguments.replace(BREAK, ""))
        if not calls:
            own = text[max(self._opening.start(), self._prompt_length) : self._position]
            yield Chunk(CALLS, own.removesuffix(self._end_token))
