"""The rows that a request asks for."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import Any

from ...engine.chats import plain_messages
from ...engine.grammar import Grammar, checked_schema
from ...engine.logprobs import Logprobs
from ...engine.prompts import PromptReader
from ...engine.rows import Row
from ...engine.sampling import Sampler, Sampling
from ...engine.text import checked_stops
from ...packing.prompts import check_text
from ..sampling import sampling_of
from ..served import Served
from ..service import Service, seed_or_random
from .requests import Chat, Completion, Options, check_extras, checked_message
from .tools import Schema, Tools

MAX_STOP_CHARACTERS = 4096  # of all stops together; the worker searches for each at every step


def completion_rows(service: Service, served: Served, body: Completion) -> list[list[Row]]:
    check_extras(body)
    if body.best_of not in (None, body.n):
        raise ValueError(f"best_of is not supported, unless it equals n; got {body.best_of}")
    service.check_prompts("prompt", body.prompts, body.n)
    reader = service.reader(served, body.max_completion_tokens or body.max_tokens)
    names = ["prompt"] if body.is_single else [f"prompt[{i}]" for i in range(len(body.prompt))]
    ids = list(map(reader.read, names, body.prompts))
    groups = _rows(service, reader, body, names, ids, body.logprobs, Tools())
    for (row,) in groups:
        row.scores_prompt = (body.echo and body.logprobs is not None) or not reader.new_tokens
    return groups


def chat_rows(service: Service, served: Served, body: Chat, tools: Tools) -> list[list[Row]]:
    check_extras(body)
    if not served.tokenizer.chat_template:
        raise ValueError("messages need a chat template, and this model has none")
    if body.top_logprobs and not body.logprobs:
        raise ValueError(f"top_logprobs of {body.top_logprobs} needs logprobs to be true")
    service.check_prompts("messages", [""], body.n)
    asked = body.max_completion_tokens or body.max_tokens
    reader = service.reader(served, asked or 1)
    ids = _read_chat(reader, served, body, tools)
    share = service.settings.max_reply_tokens // (body.n * (1 + body.top_logprobs))
    reader = service.reader(
        served, asked or min(reader.most_new_tokens(len(ids)), share or 1), True
    )
    alternatives = body.top_logprobs if body.logprobs else None
    return _rows(service, reader, body, ["messages"], [ids], alternatives, tools)


def answer_schema(body: Options) -> Schema | None:
    wanted = body.response_format
    if wanted.type != "json_schema":
        for name, value in wanted:  # llama.cpp's clients give `json_object` a schema
            if name != "type" and value is not None:
                raise ValueError(f"response_format.{name[:64]} is not supported with {wanted.type}")
        return {"type": "object"} if wanted.type == "json_object" else None
    if wanted.json_schema is None:
        raise ValueError("response_format.json_schema is required")
    return wanted.json_schema.value


def _read_chat(reader: PromptReader, served: Served, body: Chat, tools: Tools) -> list[int]:
    given = [checked_message(f"messages[{i}]", each) for i, each in enumerate(body.messages)]
    messages = plain_messages("messages", given, served.tokenizer)
    served.template.check_variables("chat_template_kwargs", body.chat_template_kwargs)
    if body.continue_final_message and body.add_generation_prompt:
        raise ValueError("continue_final_message and add_generation_prompt exclude each other")
    calls = [message["tool_calls"] for message in messages if "tool_calls" in message]
    _check_size([tools.shown, calls, body.chat_template_kwargs], reader.most_bytes)
    options = body.chat_template_kwargs | {
        "tools": tools.shown,
        "continue_final_message": body.continue_final_message,
        "add_generation_prompt": body.add_generation_prompt is not False
        and not body.continue_final_message,
    }
    return served.template.read(reader, "messages", messages, **options)


def _check_size(data: Any, limit: float) -> None:
    """Templates indent JSON, so that deep nesting grows far past its size in the body."""
    sizes = itertools.accumulate(map(len, json.JSONEncoder(indent=4).iterencode(data)))
    if any(size > limit for size in sizes):
        raise ValueError(
            f"tools, tool_calls and chat_template_kwargs are past the limit of {limit} bytes as "
            "indented JSON; the server's --max-text-bytes sets it"
        )


def _rows(
    service: Service, reader: PromptReader, body: Options, names: Sequence[str],
    prompts: Sequence[list[int]], alternatives: int | None, tools: Tools,
) -> list[list[Row]]:  # fmt: skip
    stops = () if tools.schema else _stops(body, reader)  # one would leave a call unfinished
    sampling = _sampling(service, reader, body, tools, len(prompts) * body.n)
    seed, groups = seed_or_random(body.seed) % 2**64, list[list[Row]]()
    for name, prompt in zip(names, prompts, strict=True):
        for _ in range(body.n):
            row = reader.row(name, prompt, Sampler(sampling, seed, len(groups)), stops)
            row.logprobs = None if alternatives is None else Logprobs(alternatives)
            if body.ignore_eos:
                row.end_ids = frozenset()
            if tools.reader and not tools.schema:
                row.text.keep_special_tokens()
            groups.append([row])
    return groups


def _sampling(
    service: Service, reader: PromptReader, body: Options, tools: Tools, rows: int
) -> Sampling:
    sampling = sampling_of(body, service.usual_sampling, reader)
    name, schema = (
        "tools" if tools.schema else "response_format",
        tools.schema or answer_schema(body),
    )
    if schema is None:
        return sampling
    for option in ("min_tokens", "ignore_eos", "continue_final_message"):
        if getattr(body, option, None):
            raise ValueError(f"{option} cannot be combined with the schema of {name}")
    size = service.model.vocabulary
    grammar = Grammar(name, checked_schema(name, schema), reader.tokenizer, size, rows)
    return dataclasses.replace(sampling, grammar=grammar)


def _stops(body: Options, reader: PromptReader) -> tuple[str, ...]:
    given = [body.stop] if isinstance(body.stop, str) else body.stop
    if isinstance(given, list):  # clients send an empty string to mean no stop
        given = [each for each in given if each != ""]
    stops = checked_stops(given)
    if (size := sum(map(len, stops))) > MAX_STOP_CHARACTERS:
        raise ValueError(f"stop has {size} characters, past the limit of {MAX_STOP_CHARACTERS}")
    for stop in stops:
        check_text("stop", stop, reader.tokenizer)
    return stops
