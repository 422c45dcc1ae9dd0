"""The table of routes."""

from collections.abc import Awaitable, Callable
from typing import Any

import prometheus_client
from fastapi import FastAPI, HTTPException, Request, Response
from starlette.exceptions import HTTPException as RoutingError

from . import bodies, megatron, openai, tokens
from .gate import Gate
from .service import Service

Handler = Callable[[Service, Request], Awaitable[Response]]


async def _health(service: Service, _request: Request) -> Response:
    service.worker.check_alive()
    return Response(bodies.encode({"status": "ok"}), media_type="application/json")


async def _metrics(service: Service, _request: Request) -> Response:
    text = prometheus_client.generate_latest(service.worker.metrics.registry)
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


_ROUTES: list[tuple[str, str, Handler]] = [
    ("PUT", "/api", megatron.answer),
    ("PUT", "/metadata", tokens.metadata),
    ("PUT", "/tokenize", tokens.tokenize_many),
    ("PUT", "/detokenize", tokens.detokenize_many),
    ("POST", "/v1/completions", openai.complete),
    ("POST", "/v1/chat/completions", openai.chat),
    ("GET", "/v1/models", openai.models),
    ("GET", "/v1/models/{name:path}", openai.one_model),
    ("GET", "/tokenizer_info", tokens.tokenizer_info),
    ("POST", "/tokenize", tokens.tokenize_one),
    ("POST", "/detokenize", tokens.detokenize_one),
    ("GET", "/health", _health),
    ("HEAD", "/health", _health),
    ("GET", "/metrics", _metrics),
]


def create_app(service: Service, is_loopback: bool) -> Gate:
    handlers: dict[Any, Any] = {RoutingError: _refuse, Exception: _apologise}
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    for method, path, handler in _ROUTES:
        app.add_api_route(path, _bound(handler, service), methods=[method])
    app.add_api_route("/v1/responses", _bound(openai.responses, service), methods=["POST"])
    return Gate(app, service.settings.api_key, is_loopback, service.worker.metrics)


def _bound(handler: Handler, service: Service) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return await handler(service, request)

    return endpoint


async def _refuse(request: Request, error: HTTPException) -> Response:
    if error.status_code in (404, 405) and not isinstance(error, bodies.CodedError):
        known = ", ".join(f"{method} {path}" for method, path, _ in _ROUTES)
        error.detail = f"no route for {request.method} {request.url.path[:100]}; there are {known}"
    return bodies.error_reply(error)


async def _apologise(_request: Request, error: Exception) -> Response:
    return bodies.error_reply(HTTPException(500, f"the server failed: {type(error).__name__}"))
