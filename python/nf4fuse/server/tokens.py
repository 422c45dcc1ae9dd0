"""The tokenizer's routes. With PUT they are those of OpenGPTX's Megatron, and with POST vLLM's."""

from typing import Any

from fastapi import Request, Response

from ..packing.prompts import check_text, checked_ids, tokenize
from . import bodies
from .bodies import Body
from .service import Service


class Texts(Body):
    prompts: list[str]
    is_continuation: bool = False


class Sequences(Body):
    seqs: list[list[Any]]


class OneText(Body):
    prompt: str
    add_special_tokens: bool = True


class OneSequence(Body):
    tokens: list[Any]


async def metadata(service: Service, _request: Request) -> Response:
    sizes = {"vocab_size": service.model.vocabulary, "max_length": service.model.context}
    return await bodies.reply(lambda: sizes | {"eod_token_id": service.end_of_document})


async def tokenizer_info(service: Service, _request: Request) -> Response:
    names = ("eos_token", "bos_token", "pad_token")
    info = {name: getattr(service.tokenizer, name) for name in names}
    template = service.tokenizer.chat_template
    info["chat_template"] = template.get("default") if isinstance(template, dict) else template
    return await bodies.reply(lambda: info)


async def tokenize_many(service: Service, request: Request) -> Response:
    body = await service.read(request, Texts)

    def encode(index: int, text: str) -> list[int]:
        _check(service, f"prompts[{index}]", text)
        if body.is_continuation:
            return service.vocabulary.encode_continuation(text)
        return tokenize(service.tokenizer, [text])[0]

    tokens = await bodies.checked(lambda: [encode(*each) for each in enumerate(body.prompts)])
    return await bodies.reply(lambda: {"tokens": tokens})


async def tokenize_one(service: Service, request: Request) -> Response:
    body = await service.read(request, OneText)
    await bodies.checked(_check, service, "prompt", body.prompt)

    def build() -> dict[str, Any]:
        (ids,) = tokenize(service.tokenizer, [body.prompt], body.add_special_tokens)
        return {"tokens": ids, "count": len(ids), "max_model_len": service.model.context}

    return await bodies.reply(build)


async def detokenize_many(service: Service, request: Request) -> Response:
    body = await service.read(request, Sequences)
    texts = await bodies.checked(
        lambda: [_decode(service, f"seqs[{index}]", ids) for index, ids in enumerate(body.seqs)]
    )
    return await bodies.reply(lambda: {"text": texts})


async def detokenize_one(service: Service, request: Request) -> Response:
    body = await service.read(request, OneSequence)
    text = await bodies.checked(_decode, service, "tokens", body.tokens)
    return await bodies.reply(lambda: {"prompt": text})


def _check(service: Service, name: str, text: str) -> None:
    if text:  # here it may be empty
        check_text(name, text, service.tokenizer)


def _decode(service: Service, name: str, ids: list[Any]) -> str:
    return service.vocabulary.decode(checked_ids(name, ids, service.vocabulary.largest_id))
