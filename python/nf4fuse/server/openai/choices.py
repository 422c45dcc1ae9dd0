"""A choice of a reply, or of one chunk of a stream."""

from typing import Any

from ...engine.logprobs import Logprobs
from ...engine.rows import Row
from ...engine.text import UNFINISHED
from ..bodies import finite
from ..job import Delta
from ..vocabulary import Vocabulary
from .requests import Chat, Completion

Choice = dict[str, Any]


class Completions:
    id_prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, vocabulary: Vocabulary, body: Completion) -> None:
        self._vocabulary, self._body = vocabulary, body
        self._echoed: dict[int, int] = {}  # the length of each row's echo, once it is out

    def choice(self, row: Row, delta: Delta) -> Choice:
        echo = self._echo(delta.number)
        logprobs = None
        if row.logprobs is not None:
            start = self._echoed.get(delta.number, 0) + delta.offset
            tokens, found = row.tokens[delta.tokens], row.logprobs[delta.tokens]
            offsets = self._vocabulary.offsets(tokens, delta.text, start)
            if echo is not None:
                tokens, found = row.prompt + tokens, row.prompt_logprobs.then(found)
                offsets = self._vocabulary.offsets(row.prompt, echo, 0) + offsets
            logprobs = self._logprobs(tokens, found) | {"text_offset": offsets}
        return {"text": (echo or "") + delta.text} | _common(delta, logprobs)

    def _echo(self, number: int) -> str | None:
        if not self._body.echo or number in self._echoed:
            return None
        prompt = self._body.prompts[number // self._body.n]
        text = prompt if isinstance(prompt, str) else self._vocabulary.decode(prompt)
        self._echoed[number] = len(text)
        return text

    def _logprobs(self, tokens: list[int], found: Logprobs) -> dict[str, Any]:
        piece, unscored = self._vocabulary.piece, len(tokens) - len(found.values)
        tops: list[Any] = [None] * unscored  # nothing precedes a prompt's first token
        for token, logprob, others in zip(tokens[unscored:], found.values, found.top, strict=True):
            top: dict[str, float] = {}
            for candidate, value in [*others, (token, logprob)]:
                top.setdefault(piece(candidate), finite(value))  # of equal texts, the likeliest
            tops.append(top)
        values = [None] * unscored + list(map(finite, found.values))
        return {"tokens": list(map(piece, tokens)), "token_logprobs": values, "top_logprobs": tops}


class Chats:
    id_prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, vocabulary: Vocabulary, body: Chat) -> None:
        self._vocabulary, self._key = vocabulary, "delta" if body.stream else "message"

    def choice(self, row: Row, delta: Delta) -> Choice:
        message = {"role": "assistant"} if delta.tokens.start == 0 else {}
        logprobs = None
        if row.logprobs is not None:
            found = row.logprobs[delta.tokens]
            entries = zip(row.tokens[delta.tokens], found.values, found.top, strict=True)
            content = [
                self._entry(token, logprob) | {"top_logprobs": [self._entry(*o) for o in others]}
                for token, logprob, others in entries
            ]
            logprobs = {"content": content}
        return {self._key: message | {"content": delta.text}} | _common(delta, logprobs)

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._vocabulary.piece(token)
        encoded = None if UNFINISHED in piece else list(piece.encode())
        return {"token": piece, "logprob": finite(logprob), "bytes": encoded}


def _common(delta: Delta, logprobs: Any) -> Choice:
    reason = delta.finish_reason or None
    return {"index": delta.number, "logprobs": logprobs, "finish_reason": reason}
