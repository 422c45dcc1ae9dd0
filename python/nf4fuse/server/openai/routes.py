"""From a request to its reply, whole or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from .. import bodies
from ..job import Delta, Job
from ..service import Service
from . import requests
from .choices import Chats, Choice, Completions


async def complete(service: Service, request: Request) -> Response:
    body = await service.read(request, requests.Completion)
    job = await service.start(request, lambda: requests.completion_rows(service, body), body.stream)
    return await _Reply(service, body, job, Completions(service.vocabulary, body)).send(request)


async def chat(service: Service, request: Request) -> Response:
    body = await service.read(request, requests.Chat)
    job = await service.start(request, lambda: requests.chat_rows(service, body), body.stream)
    return await _Reply(service, body, job, Chats(service.vocabulary, body)).send(request)


async def models(service: Service, _request: Request) -> Response:
    return await bodies.reply(lambda: {"object": "list", "data": [_card(service)]})


async def one_model(service: Service, _request: Request) -> Response:
    return await bodies.reply(lambda: _card(service))


def _card(service: Service) -> dict[str, Any]:
    card = {"id": service.settings.name, "object": "model", "created": service.started}
    return card | {"owned_by": "nf4fuse", "max_model_len": service.model.context}


class _Reply:
    def __init__(
        self, service: Service, body: requests.Options, job: Job, form: Completions | Chats
    ) -> None:
        self._body, self._job, self._form = body, job, form
        self._head = {
            "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
            "object": form.chunk_kind if body.stream else form.kind,
            "created": int(time.time()),
            "model": service.settings.name,
        }

    async def send(self, request: Request) -> Response:
        if self._body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for proxies
            return StreamingResponse(self._events(request), 200, headers, "text/event-stream")
        (deltas,) = [deltas async for deltas in self._job.deltas()]
        return await bodies.reply(lambda: self._with_usage(list(map(self._choice, deltas))))

    async def _events(self, request: Request) -> AsyncIterator[bytes]:
        try:
            async for deltas in self._job.deltas():
                yield await asyncio.to_thread(b"".join, map(self._chunk, deltas))
        except HTTPException as error:  # the status line has long gone out
            request.state.status = error.status_code
            yield _event(bodies.error_content(error))
            return
        if self._body.stream_options.include_usage:
            yield _event(self._with_usage([]))
        yield b"data: [DONE]\n\n"

    def _choice(self, delta: Delta) -> Choice:
        return self._form.choice(self._job.rows[delta.number], delta)

    def _chunk(self, delta: Delta) -> bytes:
        return _event(self._head | {"choices": [self._choice(delta)]})

    def _with_usage(self, choices: list[Choice]) -> dict[str, Any]:
        rows, n = self._job.rows, self._body.n
        read, made = sum(len(row.prompt) for row in rows) // n, sum(len(row.tokens) for row in rows)
        # A prompt counts once, so what its samples share among themselves does not count.
        cached = sum(min(r.cached_tokens for r in rows[i : i + n]) for i in range(0, len(rows), n))
        usage: dict[str, Any] = {"prompt_tokens": read, "completion_tokens": made}
        usage |= {"total_tokens": read + made, "prompt_tokens_details": {"cached_tokens": cached}}
        return self._head | {"choices": choices, "usage": usage}


def _event(content: Any) -> bytes:
    # In ASCII, since some clients also split lines at U+2028.
    return b"data: " + bodies.encode(content, ascii_only=True) + b"\n\n"
