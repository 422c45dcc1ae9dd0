"""A choice of a reply, or of one chunk of a stream."""

import secrets
from collections import Counter
from typing import Any

from ...chat.calls import Call
from ...engine.logprobs import Logprobs
from ...engine.rows import Row
from ..bodies import finite
from ..submission import Delta
from ..vocabulary import Vocabulary
from .requests import Chat, Completion

Choice = dict[str, Any]


class Completions:
    id_prefix = "cmpl"
    kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, vocabulary: Vocabulary, body: Completion) -> None:
        self._vocabulary = vocabulary
        self._body = body
        self._echoed: dict[int, int] = {}  # the length of each row's echo, once it is out

    def choice(self, row: Row, delta: Delta) -> Choice:
        is_echoed = self._body.echo and delta.number not in self._echoed
        echo = ""
        offsets: list[int] = []
        if is_echoed:
            prompt = self._body.prompts[delta.number // self._body.n]
            echo, offsets = self._vocabulary.echo(prompt, row.prompt)
            self._echoed[delta.number] = len(echo)
        logprobs = None
        if row.logprobs is not None:
            tokens = row.tokens[delta.tokens]
            found = row.logprobs[delta.tokens]
            if is_echoed:
                tokens = row.prompt + tokens
                found = row.prompt_logprobs.then(found)
            start = self._echoed.get(delta.number, 0)
            offsets += [start + offset for offset in _offsets(row, delta)]
            logprobs = self._logprobs(tokens, found) | {"text_offset": offsets}
        return {"text": echo + delta.text} | _common(delta, logprobs)

    def _logprobs(self, tokens: list[int], found: Logprobs) -> dict[str, Any]:
        piece = self._vocabulary.piece
        unscored = len(tokens) - len(found.values)
        tops: list[Any] = [None] * unscored  # nothing precedes a prompt's first token
        for token, logprob, others in zip(tokens[unscored:], found.values, found.top, strict=True):
            top: dict[str, float] = {}
            for candidate, value in [*others, (token, logprob)]:
                top.setdefault(piece(candidate), finite(value))  # of equal texts, the likeliest
            tops.append(top)
        values = [None] * unscored + list(map(finite, found.values))
        return {"tokens": list(map(piece, tokens)), "token_logprobs": values, "top_logprobs": tops}


class Chats:
    id_prefix = "chatcmpl"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, vocabulary: Vocabulary, body: Chat) -> None:
        self._vocabulary = vocabulary
        self._streams = body.stream
        self._calls = Counter[int]()  # of each row, so far

    def choice(self, row: Row, delta: Delta) -> Choice:
        message: dict[str, Any] = {"role": "assistant"} if delta.tokens.start == 0 else {}
        message["content"] = delta.text
        asides = row.text.asides[delta.asides]
        if reasoning := "".join(each for each in asides if isinstance(each, str)):
            message["reasoning_content"] = reasoning
        if calls := [self._call(delta.number, each) for each in asides if isinstance(each, Call)]:
            message["content"] = delta.text or None
            message["tool_calls"] = calls
        if self._calls[delta.number] and delta.finish_reason == "stop":
            delta = delta._replace(finish_reason="tool_calls")
        logprobs = None
        if row.logprobs is not None:
            found = row.logprobs[delta.tokens]
            entries = zip(row.tokens[delta.tokens], found.values, found.top, strict=True)
            content = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*o) for o in others]}
                for token, logprob, others in entries
            ]
            logprobs = {"content": content}
        return {"delta" if self._streams else "message": message} | _common(delta, logprobs)

    def _call(self, row_number: int, call: Call) -> dict[str, Any]:
        place = {"index": self._calls[row_number]} if self._streams else {}
        self._calls[row_number] += 1
        call_id = secrets.token_hex(5)[:9]  # it comes back in a history, and Mistral's wants 9
        return place | {"id": call_id, "type": "function", "function": call._asdict()}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self._vocabulary.piece(token),
            "logprob": finite(logprob),
            "bytes": list(self._vocabulary.bytes_of(token)),
        }


def _offsets(row: Row, delta: Delta) -> list[int]:
    """Where a delta's tokens begin in the row's text. An end token, or a stop's, is at the end."""
    end = delta.offset + len(delta.text)
    offsets = [min(offset, end) for offset in row.text.offsets[delta.tokens]]
    return offsets + [end] * (delta.tokens.stop - delta.tokens.start - len(offsets))


def _common(delta: Delta, logprobs: Any) -> Choice:
    reason = delta.finish_reason or None
    return {"index": delta.number, "logprobs": logprobs, "finish_reason": reason}
