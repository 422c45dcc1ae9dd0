"""`PUT /api`, the text generation route of Megatron-LM."""

import functools
import itertools
import reprlib
from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response
from pydantic import Field

from ..engine.beams import Search
from ..engine.logprobs import Logprobs
from ..engine.params import Params
from ..engine.prompts import PromptReader
from ..engine.rows import Row
from ..packing.packer import check_budget
from ..packing.prompts import check_text
from . import bodies
from .sampling import sampling_of
from .served import Served
from .service import Service, seed_or_random

MAX_BEAM_WIDTH = 64
_RETIRED = {"max_len": "tokens_to_generate", "sentences": "prompts"}


class Body(bodies.SamplingBody):
    model: Any = None
    model_name: Any = None  # as OpenGPTX's client calls it
    prompts: list[Any] = []  # noqa: RUF012, for pydantic copies it
    tokens_to_generate: int = Field(64, ge=0)
    logprobs: bool = False
    temperature: float = Field(1.0, gt=0, le=100)
    top_k: int = 0
    top_p: float = Field(0.0, ge=0, le=1)  # 0 turns it off
    top_p_decay: float = Field(0.0, ge=0, le=1)  # 0 turns it off
    top_p_bound: float = 0.0
    add_BOS: bool = False
    stop_on_eol: bool = False
    stop_on_double_eol: bool = False
    prevent_newline_after_colon: bool = False
    random_seed: int | None = Field(None, ge=0)
    no_log: bool = False
    beam_width: int | None = Field(None, ge=1, le=MAX_BEAM_WIDTH)
    length_penalty: float = Field(1.0, ge=-20, le=20)
    stop_token: int | None = None


async def answer(service: Service, request: Request) -> Response:
    body = await service.read(request, Body)
    request.state.is_quiet = body.no_log
    served = service.served(body.model or body.model_name)
    submission = await service.start(
        request, body, functools.partial(_groups, service, served, body)
    )
    async for _ in submission.deltas():
        pass
    return await bodies.reply(_reply(served, body, [group[0] for group in submission.groups]))


def _groups(service: Service, served: Served, body: Body, client: bytes) -> list[list[Row]]:
    _check(body, service.model.vocabulary)
    width = body.beam_width
    if width:
        _check_beams(service, body, width)
    service.check_prompts("prompts", body.prompts, width or 1)
    reader = service.reader(served, body.tokens_to_generate, "tokens_to_generate")
    params = _params(service, served, body, reader, client)
    groups = []
    for index, prompt in enumerate(body.prompts):
        name = f"prompts[{index}]"
        ids = _read(served, reader, name, prompt, body.add_BOS)
        search = None
        if width:
            check_budget(name, len(ids), width, reader.budget, len(ids) + body.tokens_to_generate)
            service.runner.check_cache(name, len(ids), body.tokens_to_generate, width)
            search = Search(width, body.length_penalty)
        rows = [reader.row(name, ids, params, index, search=search) for _ in range(width or 1)]
        groups.append(rows)
    return groups


def _params(
    service: Service, served: Served, body: Body, reader: PromptReader, client: bytes
) -> Params:
    sampling = sampling_of(body, service.usual_sampling, reader)
    sampling["top_p"] = sampling.get("top_p") or 1.0
    sampling["top_p_decay"] = body.top_p_decay or 1.0
    sampling["top_p_bound"] = body.top_p_bound
    if body.beam_width:
        Params(**sampling)  # beams ignore them, but a value out of range is still an error
        sampling = {}
    end_ids = frozenset[int]() if body.ignore_eos else service.model.end_ids
    if body.stop_token is not None:  # for beams, it replaces the model's end tokens
        end_ids = frozenset([body.stop_token, *(() if body.beam_width else end_ids)])
    return reader.params(
        **sampling,
        seed=seed_or_random(body.random_seed),
        banned_after=served.vocabulary.newlines_by_colon
        if body.prevent_newline_after_colon
        else {},
        end_ids=end_ids,
        stops=("\n",) * body.stop_on_eol + ("\n\n",) * body.stop_on_double_eol,
        logprobs=0 if body.logprobs else None,
        scores_prompt=body.logprobs,
        adapter=served.adapter,
        client=client,
    )


def _check(body: Body, vocabulary: int) -> None:
    for old, new in _RETIRED.items():
        if old in (body.model_extra or {}):
            raise ValueError(f"{old} is retired; use {new}")
    if "prompts" not in body.model_fields_set:
        raise ValueError("prompts is required")
    if not body.tokens_to_generate and not body.logprobs:
        raise ValueError("tokens_to_generate of 0 is scoring, and needs logprobs to be true")
    if body.top_k and body.top_p:
        raise ValueError(f"set top_k or top_p, not both; got {body.top_k} and {body.top_p}")
    if body.top_p_decay and not body.top_p:
        raise ValueError(f"top_p_decay of {body.top_p_decay} needs a top_p")
    if body.top_p_bound > body.top_p:
        raise ValueError(f"top_p_bound of {body.top_p_bound} is above top_p of {body.top_p}")
    if body.stop_token is not None and not 0 <= body.stop_token < vocabulary:
        found = reprlib.repr(body.stop_token)
        raise ValueError(f"stop_token is {found}, outside the vocabulary of {vocabulary} tokens")


def _check_beams(service: Service, body: Body, width: int) -> None:
    if (size := service.settings.micro_batch_size) and width > size:
        raise ValueError(f"beam_width of {width} is above the micro-batch size of {size}")
    plain = Body.model_construct()
    for option in (
        "logprobs",
        "stop_on_eol",
        "stop_on_double_eol",
        *bodies.SamplingBody.model_fields,
    ):
        if getattr(body, option) != getattr(plain, option):
            raise ValueError(f"{option} cannot be combined with beam_width")


def _read(served: Served, reader: PromptReader, name: str, prompt: Any, add_bos: bool) -> list[int]:
    if not add_bos:
        return reader.read(name, prompt)
    if served.end_of_document is None:
        raise ValueError("add_BOS needs an end-of-document token, and this model has none")
    if isinstance(prompt, str) and prompt:  # it stands in for the tokenizer's own start token
        check_text(name, prompt, served.tokenizer)
        prompt = reader.read_text(name, prompt, special_tokens=False)
    elif prompt:
        prompt = reader.read(name, prompt)  # so that an error counts the caller's positions
    return reader.read(name, [served.end_of_document, *prompt])


def _reply(served: Served, body: Body, rows: list[Row]) -> dict[str, Any]:
    """The reply to a request that has run. Its lists are built as they are sent."""
    vocabulary = served.vocabulary
    entries = [
        (prompt, row, new)
        for prompt, row in zip(body.prompts, rows, strict=True)
        for new in ([beam.tokens for beam in row.search.best] if row.search else [row.tokens])
    ]

    def text(prompt: Any, row: Row, new: list[int]) -> str:
        tokens = row.prompt + new
        shown = len(tokens) - bool(new and new[-1] in row.params.end_ids)
        if isinstance(prompt, str):  # as it came, whatever the tokenizer makes of it
            return prompt + "".join(vocabulary.segments(tokens)[len(row.prompt) : shown])
        return vocabulary.decode(tokens[body.add_BOS : shown])

    def found() -> Iterator[Logprobs]:
        return (row.prompt_logprobs.then(row.logprobs) for row in rows if row.logprobs)

    reply: dict[str, Any] = {
        "text": itertools.starmap(text, entries),
        "segments": (vocabulary.segments(row.prompt + new) for _, row, new in entries),
        "tokens": (row.prompt + new for _, row, new in entries),
    }
    if body.beam_width:
        return reply | {"scores": [b.score for r in rows if r.search for b in r.search.best]}
    reply["logprobs"] = reply["is_max_logprobs"] = None
    if body.logprobs:
        reply["logprobs"] = (list(map(bodies.finite, each.values)) for each in found())
        reply["is_max_logprobs"] = (each.is_greedy for each in found())
    return reply
