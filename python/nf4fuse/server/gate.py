"""What every request passes through: the check of its sender, the log line and the latency."""

import hmac
import logging
import time

from fastapi import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .bodies import CLIENT_GONE, error_reply
from .metrics import Metrics
from .origins import why_foreign

_log = logging.getLogger("nf4fuse.server")


class Gate:
    """Middleware that checks each request's sender, and logs and times it.

    Handlers may put a `submission`, `is_quiet` and a stream's `status` in `request.state`.
    """

    def __init__(
        self, app: ASGIApp, api_key: str | None, is_loopback: bool, metrics: Metrics
    ) -> None:
        self._app = app
        self._key = api_key
        self._metrics = metrics
        self._is_loopback = is_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()
        state = scope.setdefault("state", {})
        status = 0
        is_whole = False

        async def noting(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            is_whole = "body" in message and not message.get("more_body")
            await send(message)

        try:
            refusal = self._refusal(scope)
            await (error_reply(refusal) if refusal else self._app)(scope, receive, noting)
        finally:
            status = state.get("status", status if is_whole else CLIENT_GONE)
            self._note(scope, status, time.perf_counter() - start)

    def _refusal(self, scope: Scope) -> HTTPException | None:
        if scope["path"] == "/health":
            return None
        headers = Headers(scope=scope)
        if self._key is None:
            reason = why_foreign(headers, self._is_loopback)
            return HTTPException(403, reason) if reason else None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.strip().encode("latin-1"), self._key.encode())
        if matches and scheme.lower() == "bearer":
            return None
        reason = "send the server's API key in the header 'Authorization: Bearer KEY'"
        return HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        # Not the client's own path, which may hold any text and would make endless labels.
        route = scope["route"].path if "route" in scope else "other"
        self._metrics.note_request(route, status, seconds)
        if scope["state"].get("is_quiet"):
            return
        work = ""
        if submission := scope["state"].get("submission"):
            read = sum(len(group[0].prompt) for group in submission.groups)
            made = sum(len(group[0].tokens) for group in submission.groups)
            work = f" prompts={len(submission.groups)} prompt_tokens={read} new_tokens={made}"
        client = (scope.get("client") or "-")[0]
        _log.info("%s %s %s %d %.3fs%s", client, scope["method"], route, status, seconds, work)
