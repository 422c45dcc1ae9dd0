"""One request's rows, and the way by which their progress reaches its handler."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from fastapi import HTTPException

from ..engine.rows import Request, Row
from .bodies import CLIENT_GONE


class Delta(NamedTuple):
    """What a row has gained. The worker may be further on by the time that this is read."""

    number: int  # of the row
    text: str
    tokens: slice
    offset: int  # the length of the row's earlier text
    finish_reason: str
    asides: slice  # of the row's `text.asides`


class Submission(Request):
    """A request as the scheduler runs it, which reports its progress to its handler.

    A group is the rows that must share a batch: one, or the beams of one prompt.
    """

    def __init__(
        self,
        groups: Sequence[list[Row]],
        order_key: Callable[[list[int]], list[int]],
        streams: bool = False,
    ) -> None:
        super().__init__(sorted(groups, key=lambda group: order_key(group[0].prompt)))
        self.groups = groups
        self.rows = [row for group in groups for row in group]
        self.prompt_tokens = sum(len(row.prompt) + row.finishes_prompt for row in self.rows)
        self._streams = streams
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[list[Delta] | HTTPException | None] = asyncio.Queue()
        self._open = {row: _nothing_yet(number) for number, row in enumerate(self.rows)}

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Unless the submission streams, there is just one list, with the whole of every row."""
        while (news := await self._news.get()) is not None:
            if isinstance(news, HTTPException):
                raise news
            yield news

    def note(self, rows: Sequence[Row]) -> None:
        """The worker calls it after each step, with the rows that were in it."""
        for row in rows:
            if row.finishes_prompt and row.finish_reason:
                row.finish_prompt()
        deltas = [delta for row in rows if self._streams and (delta := self._delta(row))]
        for row in rows:
            if row.finish_reason:
                del self._open[row]
        if not (self._streams or self._open):
            deltas = [_whole(number, row) for number, row in enumerate(self.rows)]
        if deltas:
            self._send(deltas)
        if not self._open:
            self._send(None)

    def end(self, error: HTTPException | None = None) -> None:
        """Ends the submission, from any thread. Without an error, the client has gone."""
        self._send(error or HTTPException(CLIENT_GONE, "the client has gone"))

    def _delta(self, row: Row) -> Delta | None:
        last = self._open[row]
        text = row.text.whole if row.finish_reason else row.text.certain
        offset = last.offset + len(last.text)
        asides = slice(last.asides.stop, len(row.text.asides))
        has_news = len(text) > offset or asides.stop > asides.start
        # Log-probabilities go out with their tokens' text, and so wait until none is held back.
        is_ready = has_news and (row.logprobs is None or text == row.text.whole)
        if not (is_ready or row.finish_reason):
            return None
        tokens = slice(last.tokens.stop, len(row.tokens))
        delta = Delta(last.number, text[offset:], tokens, offset, row.finish_reason, asides)
        self._open[row] = delta
        return delta

    def _send(self, news: list[Delta] | HTTPException | None) -> None:
        self._loop.call_soon_threadsafe(self._news.put_nowait, news)


def _nothing_yet(number: int) -> Delta:
    return Delta(number, "", slice(0, 0), 0, "", slice(0, 0))


def _whole(number: int, row: Row) -> Delta:
    tokens = slice(0, len(row.tokens))
    asides = slice(0, len(row.text.asides))
    return Delta(number, row.text.whole, tokens, 0, row.finish_reason, asides)
