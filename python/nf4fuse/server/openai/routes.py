"""From a request to its reply, whole or as server-sent events."""

import asyncio
import functools
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from ...engine.paged.block_manager import shown_tokens
from .. import bodies
from ..served import Served
from ..service import Service
from ..submission import Delta, Submission
from . import requests
from .choices import Chats, Choice, Completions
from .rows import chat_rows, completion_rows

_NO_RESPONSES = (
    "this server has no Responses API, so have your client use chat completions "
    "(POST /v1/chat/completions): client.chat.completions.create in the openai package, "
    "set_default_openai_api('chat_completions') in OpenAI's Agents SDK, use_responses_api=False "
    "in LangChain, OpenAIChatModel in Pydantic AI, or openai.chat(model) in Vercel's AI SDK"
)


async def complete(service: Service, request: Request) -> Response:
    body = await service.read(request, requests.Completion)
    served = service.served(body.model)
    rows = functools.partial(completion_rows, service, served, body)
    submission = await service.start(request, body, rows, body.stream)
    return await _Reply(served, body, submission, Completions(served.vocabulary, body)).send(
        request
    )


async def chat(service: Service, request: Request) -> Response:
    body = await service.read(request, requests.Chat)
    served = service.served(body.model)
    rows = functools.partial(chat_rows, service, served, body)
    submission = await service.start(request, body, rows, body.stream)
    return await _Reply(served, body, submission, Chats(served.vocabulary, body)).send(request)


async def responses(_service: Service, _request: Request) -> Response:
    raise bodies.CodedError(404, _NO_RESPONSES, "unsupported_api")


async def models(service: Service, _request: Request) -> Response:
    cards = [_card(service, served) for served in (service.base, *service.adapters.values())]
    return await bodies.reply({"object": "list", "data": cards})


async def one_model(service: Service, request: Request) -> Response:
    return await bodies.reply(_card(service, service.served(request.path_params["name"])))


def _card(service: Service, served: Served) -> dict[str, Any]:
    card = {"id": served.name, "object": "model", "created": service.started}
    card |= {"owned_by": "nf4fuse", "max_model_len": service.model.context}
    return card | ({"parent": service.base.name} if served.adapter else {})


class _Reply:
    def __init__(
        self,
        served: Served,
        body: requests.Options,
        submission: Submission,
        form: Completions | Chats,
    ) -> None:
        self._body = body
        self._submission = submission
        self._form = form
        self._head = {
            "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
            "object": form.chunk_kind if body.stream else form.kind,
            "created": int(time.time()),
            "model": served.name,
        }
        self._read = submission.prompt_tokens // body.n
        self._sent = 0  # new tokens in the chunks so far

    async def send(self, request: Request) -> Response:
        if self._body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for proxies
            return StreamingResponse(self._events(request), 200, headers, "text/event-stream")
        (deltas,) = [deltas async for deltas in self._submission.deltas()]
        return await bodies.reply(self._with_usage(map(self._choice, deltas)))

    async def _events(self, request: Request) -> AsyncIterator[bytes]:
        try:
            async for deltas in self._submission.deltas():
                yield await asyncio.to_thread(b"".join, map(self._chunk, deltas))
        except HTTPException as error:  # the status line has long gone out
            request.state.status = error.status_code
            yield _event(bodies.error_content(error))
            return
        if self._body.stream_options.include_usage:
            yield _event(self._with_usage([]))
        yield b"data: [DONE]\n\n"

    def _choice(self, delta: Delta) -> Choice:
        return self._form.choice(self._submission.rows[delta.number], delta)

    def _chunk(self, delta: Delta) -> bytes:
        chunk = self._head | {"choices": [self._choice(delta)]}
        self._sent += delta.tokens.stop - delta.tokens.start
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._counts(self._sent)
        return _event(chunk)

    def _with_usage(self, choices: Iterable[Choice]) -> dict[str, Any]:
        rows = self._submission.rows
        n = self._body.n
        # A prompt counts once, so what its samples share among themselves does not count.
        prompts = (rows[first : first + n] for first in range(0, len(rows), n))
        cached = sum(shown_tokens(min(row.cached_tokens for row in own)) for own in prompts)
        usage = self._counts(sum(len(row.tokens) for row in rows))
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return self._head | {"choices": choices, "usage": usage}

    def _counts(self, made: int) -> dict[str, Any]:
        read = self._read
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _event(content: Any) -> bytes:
    # In ASCII, since some clients also split lines at U+2028.
    return b"data: " + bodies.encode(content, ascii_only=True) + b"\n\n"
