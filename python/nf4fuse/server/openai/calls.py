"""Finds the tool calls in an answer's text, as it arrives. An unstreamed answer arrives at once."""

import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from ...engine.detokenizer import decode

_TEXT_FIELDS = {"content": "content"} | dict.fromkeys(
    ("reasoning_content", "reasoning", "thinking"), "reasoning_content"
)


@dataclass
class Found:
    """What is new in the message. `calls` are as in a stream's chunks."""

    texts: dict[str, str] = field(default_factory=lambda: {"content": ""})
    calls: list[dict[str, Any]] = field(default_factory=list)


class Reader(Protocol):
    count: int  # of the calls so far

    def read(self, text: str, finish_reason: str) -> Found: ...


class EnforcedCall:
    """The text is the arguments of the one function that may be called."""

    def __init__(self, name: str) -> None:
        self._name, self.count = name, 0

    def read(self, text: str, finish_reason: str) -> Found:
        if self.count:
            return Found(calls=[{"index": 0, "function": {"arguments": text}}])
        self.count = 1
        return Found(calls=[_call(0, self._name, text)])


class ChosenCall:
    """The text is {"name": ..., "arguments": ...} for one of the functions, or else an answer."""

    def __init__(self, names: Iterable[str]) -> None:
        self._openings = {f'{{"name":"{name}","arguments":{{': name for name in names}
        self.count, self._held, self._is_answer = 0, "", False

    def read(self, text: str, finish_reason: str) -> Found:
        text, self._held = self._held + text, ""
        start = "".join(text.split())
        for opening, name in () if self._is_answer else self._openings.items():
            if not finish_reason and opening.startswith(start[: len(opening)]):
                self._held = text
                return Found()
            if start.startswith(opening) and (arguments := _last_value(text)):
                self.count = 1
                return Found(calls=[_call(0, name, arguments)])
        self._is_answer = True
        return Found({"content": text})


def _last_value(text: str) -> str | None:
    """The first object within that JSON object, if it is whole and nothing else follows it."""
    start = text.index("{", 1)
    try:
        _, end = json.JSONDecoder().raw_decode(text, start)
    except (RecursionError, ValueError):
        return None
    return text[start:end] if text[end:].strip() == "}" else None


class ParsedCalls:
    """Calls in the model's own form, which transformers reads by the tokenizer's response template.

    From a call that it cannot read, such as one cut short, the text is plain content.
    """

    def __init__(
        self, tokenizer: Any, tools: list[Any], most: int | None, prompt: list[int]
    ) -> None:
        self.count, self._most = 0, most
        self._unanswered = list[str]()  # the letters since the parser last gave something
        self._spaces: dict[str, str] = {}  # at the end of each field that has begun
        try:
            prefix = decode(tokenizer, prompt, skip_special=False)
            self._parser = tokenizer.get_response_parser(prefix=prefix, tools=tools)
            for event in self._parser.initial_events:  # of a message that is being continued
                if event["field"] in _TEXT_FIELDS and event.get("text", "").strip():
                    self._spaces[_TEXT_FIELDS[event["field"]]] = ""
        except (TypeError, ValueError):  # the prompt has begun a malformed call
            self._parser = None

    def read(self, text: str, finish_reason: str) -> Found:
        found, letters = Found(), iter(text)
        try:
            # One at a time, so that what precedes a failure does not depend on a stream's chunks.
            for letter in letters if self._parser else ():
                self._unanswered.append(letter)
                self._note(self._parser.feed(letter), found)
            if self._parser and finish_reason == "stop":
                self._note(self._parser.finalize()[1], found)
            elif self._parser and finish_reason:  # finalizing could make a whole call of half a one
                self._give_up(found)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            self._give_up(found)
        found.texts["content"] += "".join(letters)
        return found

    def _give_up(self, found: Found) -> None:
        self._parser = None
        found.texts["content"] += self._spaces.get("content", "") + "".join(self._unanswered)

    def _note(self, events: list[dict[str, Any]], found: Found) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if name in _TEXT_FIELDS and kind == "region_chunk":
                self._add_text(_TEXT_FIELDS[name], event["text"], found)
            elif (kind, name) == ("region_close", "tool_calls"):
                calls = event["value"]
                for call in calls if isinstance(calls, list) else [calls]:
                    self._add_call(call.get("function", call), found)
            elif kind != "region_close" or name == "content":  # that closes as a call opens
                continue
            self._unanswered.clear()

    def _add_text(self, name: str, text: str, found: Found) -> None:
        """Adds text, less the white space around it, which only sets it apart from calls."""
        text = self._spaces[name] + text if name in self._spaces else text.lstrip()
        if text:
            kept = text.rstrip()
            self._spaces[name] = text[len(kept) :]
            found.texts[name] = found.texts.get(name, "") + kept

    def _add_call(self, function: Any, found: Found) -> None:
        name, arguments = function["name"], function.get("arguments", function.get("parameters"))
        if not isinstance(name, str) or (arguments is None and len(function) > 1):
            raise TypeError("a call needs a name, and its arguments")
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
        if self.count != self._most:
            found.calls.append(_call(self.count, name, arguments))
            self.count += 1


def _call(index: int, name: str, arguments: str) -> dict[str, Any]:
    call_id = secrets.token_hex(5)[:9]  # it comes back in a history, and Mistral's templates want 9
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": call_id, "type": "function", "function": function}
