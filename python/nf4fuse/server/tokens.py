"""The tokenizer's routes. With PUT they are those of OpenGPTX's Megatron, and with POST vLLM's."""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Request, Response
from pydantic import Field

from ..packing.prompts import check_text, checked_ids
from . import bodies
from .served import Served
from .service import Service

# Long texts take turns on one thread, since malloc keeps each thread's largest use for it.
_LONG_TEXT = 2**16
_LONG_TEXTS_THREAD = ThreadPoolExecutor(1)


class Body(bodies.Body):
    model: Any = None


class Texts(Body):
    prompts: list[str] = Field(fail_fast=True)
    is_continuation: bool = False


class Sequences(Body):
    seqs: list[list[Any]] = Field(fail_fast=True)


class OneText(Body):
    prompt: str
    add_special_tokens: bool = True


class OneSequence(Body):
    tokens: list[Any]


async def metadata(service: Service, _request: Request) -> Response:
    sizes = {"vocab_size": service.model.vocabulary, "max_length": service.model.context}
    return await bodies.reply(sizes | {"eod_token_id": service.base.end_of_document})


async def tokenizer_info(service: Service, _request: Request) -> Response:
    tokenizer = service.base.tokenizer
    info = {name: getattr(tokenizer, name) for name in ("eos_token", "bos_token", "pad_token")}
    template = tokenizer.chat_template
    info["chat_template"] = template.get("default") if isinstance(template, dict) else template
    return await bodies.reply(info)


async def tokenize_many(service: Service, request: Request) -> Response:
    body = await service.read(request, Texts)
    served = service.served(body.model)
    names = map("prompts[{}]".format, range(len(body.prompts)))
    await bodies.checked(_check_texts, service, served, zip(names, body.prompts, strict=True))
    encode = (
        served.vocabulary.encode_continuation if body.is_continuation else served.vocabulary.encode
    )
    return await bodies.reply({"tokens": (_ids(encode, text) for text in body.prompts)})


async def tokenize_one(service: Service, request: Request) -> Response:
    body = await service.read(request, OneText)
    served = service.served(body.model)
    await bodies.checked(_check_texts, service, served, [("prompt", body.prompt)])
    encode = functools.partial(served.vocabulary.encode, special_tokens=body.add_special_tokens)
    ids = await bodies.checked(_ids, encode, body.prompt)
    return await bodies.reply(
        {"tokens": ids, "count": len(ids), "max_model_len": service.model.context}
    )


async def detokenize_many(service: Service, request: Request) -> Response:
    body = await service.read(request, Sequences)
    served = service.served(body.model)
    names = map("seqs[{}]".format, range(len(body.seqs)))
    await bodies.checked(_check_ids, service, served, zip(names, body.seqs, strict=True))
    return await bodies.reply({"text": map(served.vocabulary.decode, body.seqs)})


async def detokenize_one(service: Service, request: Request) -> Response:
    body = await service.read(request, OneSequence)
    served = service.served(body.model)
    await bodies.checked(_check_ids, service, served, [("tokens", body.tokens)])
    return await bodies.reply(
        {"prompt": await bodies.checked(served.vocabulary.decode, body.tokens)}
    )


def _ids(encode: Callable[[str], list[int]], text: str) -> list[int]:
    return (
        encode(text) if len(text) < _LONG_TEXT else _LONG_TEXTS_THREAD.submit(encode, text).result()
    )


def _check_texts(service: Service, served: Served, texts: Iterable[tuple[str, str]]) -> None:
    reader = service.reader(served, 0)
    for name, text in texts:
        if text:  # here it may be empty
            check_text(name, text, served.tokenizer)
            reader.check_bytes(name, text)


def _check_ids(service: Service, served: Served, seqs: Iterable[tuple[str, list[Any]]]) -> None:
    for name, ids in seqs:
        if len(ids) > (limit := service.settings.max_text_bytes):
            raise ValueError(
                f"{name} has {len(ids)} ids, past the limit of {limit} for one text; the server's "
                "--max-text-bytes sets it"
            )
        checked_ids(name, ids, served.vocabulary.largest_id)
