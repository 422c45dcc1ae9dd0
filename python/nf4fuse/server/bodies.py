"""JSON in and out, and the one shape of an error."""

import asyncio
import functools
import gc
import itertools
import json
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import pydantic
from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from ..errors import ContextLengthError

CLIENT_GONE = 499  # for the log and the metrics; nobody is left to read it
SILENCE_SECONDS = 60  # or a stalled client would hold up a shutdown for ever
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
# Of arrays and objects in a body. Each takes two bytes there, and a hundred once it is parsed.
_MOST_BRACKETS = 2**21
_BYTES_A_BRACKET = 16
_CHUNK_BYTES = 2**19  # of a reply. Work on one goes on after its client has gone.


class CodedError(HTTPException):
    """An error with one of OpenAI's codes, by which clients react to it."""

    def __init__(self, status: int, message: str, code: str) -> None:
        super().__init__(status, message)
        self.code = code


class Body(pydantic.BaseModel):
    """A request's JSON.

    Unknown fields are kept in `model_extra`. A null is the same as a missing field.
    """

    model_config = pydantic.ConfigDict(
        strict=True, allow_inf_nan=False, extra="allow", protected_namespaces=()
    )


class SamplingBody(Body):
    """What both protocols take beside their own sampling fields. Params checks the ranges."""

    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[str, Any] = pydantic.Field(default_factory=dict)
    min_tokens: int = pydantic.Field(0, ge=0)
    ignore_eos: bool = False


Schema = TypeVar("Schema", bound=Body)
Result = TypeVar("Result")


async def read(request: Request, schema: type[Schema], limit: int) -> Schema:
    """Clients label their JSON in many ways, so the content type is not looked at."""
    too_large = HTTPException(413, f"the body is past the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(SILENCE_SECONDS) as deadline:
            async for chunk in request.stream():
                if len(data) + len(chunk) > limit:
                    raise too_large
                data += chunk
                deadline.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)
    except ClientDisconnect:
        raise HTTPException(CLIENT_GONE, "the client has gone") from None
    except TimeoutError:
        raise HTTPException(408, f"the body stopped for {SILENCE_SECONDS} seconds") from None
    return await checked(_parse, data, schema, max(_MOST_BRACKETS, limit // _BYTES_A_BRACKET))


async def checked(function: Callable[..., Result], *arguments: Any) -> Result:
    """Runs code that reads a request, off the event loop. What it refuses is a 400."""
    try:
        return await asyncio.to_thread(function, *arguments)
    except ContextLengthError as error:  # LiteLLM and LangChain look for these words
        message = f"{error}: the prompt is too long"
        raise CodedError(400, message, "context_length_exceeded") from error
    except (TypeError, ValueError) as error:
        raise HTTPException(400, str(error)) from error
    except RecursionError:
        raise HTTPException(400, "the body's JSON is nested too deeply") from None


def _parse(data: bytearray, schema: type[Schema], most_brackets: int) -> Schema:
    if (count := data.count(b"[") + data.count(b"{")) > most_brackets:
        raise ValueError(f"the body has {count} brackets, past the limit of {most_brackets}")
    # Not pydantic's parser, which cannot say in which prompt a lone surrogate is.
    gc.disable()  # or millions of empty lists hold the GIL for many seconds
    try:
        fields = json.loads(data)
    except ValueError as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    finally:
        gc.enable()
    if not isinstance(fields, dict):
        raise ValueError(f"the body must be a JSON object, got {reprlib.repr(fields)}")
    try:
        body = schema.model_validate({k: v for k, v in fields.items() if v is not None})
    except pydantic.ValidationError as error:
        raise ValueError(_explain(error.errors(include_url=False)[0])) from None
    for name, value in (body.model_extra or {}).items():
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{reprlib.repr(name)} is not valid JSON: {error}") from None
    return body


def _explain(error: Mapping[str, Any]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"])
    name = "".join(parts).removeprefix(".") or "the body"
    if error["type"] == "missing":
        return f"{name} is required"
    reason = "should be an object" if error["type"] == "model_type" else error["msg"]
    return f"{name}: {reason.removeprefix('Input ')}, got {reprlib.repr(error['input'])}"


def encode(content: Any, ascii_only: bool = False) -> bytes:
    text = json.dumps(content, ensure_ascii=ascii_only, allow_nan=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # which is JSON's own escape of a surrogate


async def reply(content: Mapping[str, Any]) -> Response:
    """A value may be an iterator, for a list that is too slow or too large to build at once.

    It then runs off the event loop, and a chunk at a time as the client reads.
    """
    chunks = iter(functools.partial(_next_chunk, _pieces(content)), b"")
    if len(first := await asyncio.to_thread(next, chunks)) < _CHUNK_BYTES:
        return Response(first, media_type="application/json")
    return StreamingResponse(itertools.chain([first], chunks), media_type="application/json")


def _pieces(content: Mapping[str, Any]) -> Iterator[bytes]:
    for number, (key, value) in enumerate(content.items()):
        yield (b"," if number else b"{") + encode(key) + b":"
        if isinstance(value, Iterator):
            yield b"["
            yield from (b"," * bool(place) + encode(each) for place, each in enumerate(value))
            yield b"]"
        else:
            yield encode(value)
    yield b"}"


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    chunk = bytearray()
    while len(chunk) < _CHUNK_BYTES and (piece := next(pieces, None)):
        chunk += piece
    return bytes(chunk)


def error_content(error: HTTPException) -> dict[str, Any]:
    """The body of an error. Megatron's clients read `message`, and OpenAI's read `error`."""
    kind = _ERROR_TYPES.get(error.status_code, "invalid_request_error")
    code = error.code if isinstance(error, CodedError) else None
    details = {"message": error.detail, "type": kind, "param": None, "code": code}
    return {"message": error.detail, "error": details}


def error_reply(error: HTTPException) -> Response:
    content = encode(error_content(error))
    return Response(content, error.status_code, error.headers, "application/json")


def finite(logprob: float) -> float:
    """A log-probability that JSON can hold.

    JSON has no infinity. OpenAI writes an impossible token like this.
    """
    return -9999.0 if logprob == -math.inf else logprob
