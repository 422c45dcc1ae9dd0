"""The rows that a request asks for."""

import itertools
import json
import sys
from typing import Any

from ...chat.answer import Answer, Reading
from ...chat.messages import Conversation, plain_messages
from ...chat.schemas import Schema
from ...chat.template import Prompt
from ...engine.grammar import Grammar, Thought, checked_schema
from ...engine.prompts import PromptReader
from ...engine.rows import Row
from ...engine.text import checked_stops
from ...packing.prompts import check_text, checked_ids
from ..sampling import sampling_of
from ..served import Served
from ..service import Service, seed_or_random
from .requests import Chat, Completion, Options, check_extras, checked_message
from .tools import Tools, plan_tools

MAX_STOP_CHARACTERS = 4096  # of all stops together; the worker searches for each at every step


def completion_rows(
    service: Service, served: Served, body: Completion, client: bytes
) -> list[list[Row]]:
    check_extras(body)
    if body.best_of not in (None, body.n):
        raise ValueError(f"best_of is not supported, unless it equals n; got {body.best_of}")
    service.check_prompts("prompt", body.prompts, body.n)
    asked = body.max_completion_tokens or body.max_tokens
    reader = service.reader(served, asked, _limit_name(body))
    names = ["prompt"] if body.is_single else [f"prompt[{i}]" for i in range(len(body.prompt))]
    ids = list(map(reader.read, names, body.prompts))
    sampling = _sampling(service, body, reader)
    if (schema := _answer_schema(body)) is not None:
        sampling["grammar"] = _grammar(reader, body, "response_format", schema, len(ids) * body.n)
    params = reader.params(
        **sampling,
        end_ids=_end_ids(reader, body, service.model.end_ids, schema is not None),
        logprobs=body.logprobs,
        scores_prompt=(body.echo and body.logprobs is not None) or not reader.new_tokens,
        adapter=served.adapter,
        client=client,
    )
    samples = [pair for pair in zip(names, ids, strict=True) for _ in range(body.n)]
    return [[reader.row(name, prompt, params, i)] for i, (name, prompt) in enumerate(samples)]


def chat_rows(service: Service, served: Served, body: Chat, client: bytes) -> list[list[Row]]:
    check_extras(body)
    if not served.tokenizer.chat_template:
        raise ValueError("messages need a chat template, and this model has none")
    if body.top_logprobs and not body.logprobs:
        raise ValueError(f"top_logprobs of {body.top_logprobs} needs logprobs to be true")
    service.check_prompts("messages", [""], body.n)
    answer_schema = _answer_schema(body)
    tools = plan_tools(body, answer_schema)
    schema = tools.schema or answer_schema
    asked = body.max_completion_tokens or body.max_tokens
    reader = service.reader(served, asked or 1, _limit_name(body))
    prompt = _chat_prompt(reader, served, body, tools)
    if not asked:
        share = service.settings.max_reply_tokens // (body.n * (1 + body.top_logprobs))
        reader = service.reader(served, min(reader.most_new_tokens(len(prompt.ids)), share or 1))

    sampling = _sampling(service, body, reader)
    template = served.response_template
    if schema is not None:
        thought = template.thought_before_json(prompt.ending) if template else None
        if not thought:
            template = None  # all of the answer is JSON
        name = "tools" if tools.schema else "response_format"
        sampling["grammar"] = _grammar(reader, body, name, schema, body.n, thought)
    reading = Reading(
        controls=served.controls,
        template=template,
        ending=prompt.ending,
        turn_ends=served.turn_ends,
        functions=tools.functions,
        most_calls=None if body.parallel_tool_calls else 1,
        has_schema=schema is not None,
        calls_in_json=bool(tools.schema) or prompt.has_json_calls,
        only_function=tools.only,
    )
    params = reader.params(
        **sampling,
        end_ids=_end_ids(reader, body, served.turn_ends, schema is not None),
        logprobs=body.top_logprobs if body.logprobs else None,
        adapter=served.adapter,
        client=client,
    )
    context = prompt.ids if body.continue_final_message else []
    answers = [Answer(served.tokenizer, context, params.stops, reading) for _ in range(body.n)]
    return [[reader.row("messages", prompt.ids, params, i, text)] for i, text in enumerate(answers)]


def _limit_name(body: Options) -> str:
    return "max_completion_tokens" if body.max_completion_tokens else "max_tokens"


def _answer_schema(body: Options) -> Schema | None:
    wanted = body.response_format
    if wanted.type != "json_schema":
        for name, value in wanted:  # llama.cpp's clients give `json_object` a schema
            if name != "type" and value is not None:
                raise ValueError(f"response_format.{name[:64]} is not supported with {wanted.type}")
        return {"type": "object"} if wanted.type == "json_object" else None
    if wanted.json_schema is None:
        raise ValueError("response_format.json_schema is required")
    return wanted.json_schema.value


def _chat_prompt(reader: PromptReader, served: Served, body: Chat, tools: Tools) -> Prompt:
    given = [checked_message(f"messages[{i}]", each) for i, each in enumerate(body.messages)]
    messages = plain_messages("messages", given, served.tokenizer)
    if body.continue_final_message and body.add_generation_prompt:
        raise ValueError("continue_final_message and add_generation_prompt exclude each other")
    calls = [message["tool_calls"] for message in messages if "tool_calls" in message]
    _check_size([tools.shown, calls, body.chat_template_kwargs], reader.most_bytes)
    begins_turn = body.add_generation_prompt is not False and not body.continue_final_message
    options = _template_variables(served, body)
    options["continue_final_message"] = body.continue_final_message
    options["add_generation_prompt"] = begins_turn
    # A model that is shown tools in its own form calls them in that, and we must then read it.
    reads_calls = served.response_template and served.response_template.reads_calls
    as_text = bool(tools.shown) and not (tools.schema or reads_calls)
    chat = Conversation(messages, tools.shown)
    return served.template.prompt(reader, "messages", chat, options, as_text, tools.only)


def _template_variables(served: Served, body: Chat) -> dict[str, Any]:
    given = body.chat_template_kwargs
    served.template.check_variables("chat_template_kwargs", given)
    effort = body.reasoning_effort
    implied = served.template.effort_variables(effort) if effort else {}
    for name, value in implied.items():
        if given.get(name, value) != value:
            raise ValueError(
                f"reasoning_effort of {effort!r} contradicts chat_template_kwargs.{name}"
            )
    return given | implied


def _check_size(data: Any, limit: float) -> None:
    """Refuses JSON that would be too long once it is indented.

    Templates indent JSON, so that deep nesting grows far past its size in the body.
    """
    sizes = itertools.accumulate(map(len, json.JSONEncoder(indent=4).iterencode(data)))
    if any(size > limit for size in sizes):
        raise ValueError(
            f"tools, tool_calls and chat_template_kwargs are past the limit of {limit} bytes as "
            "indented JSON; the server's --max-text-bytes sets it"
        )


def _sampling(service: Service, body: Options, reader: PromptReader) -> dict[str, Any]:
    """The fields of Params that completions and chats have alike."""
    sampling = sampling_of(body, service.usual_sampling, reader)
    if sampling.get("top_k") == -1:  # vLLM's clients turn it off so
        sampling["top_k"] = 0
    if sampling.get("top_p") == 0:  # which keeps the likeliest token
        sampling["top_p"] = sys.float_info.min
    return sampling | {"seed": seed_or_random(body.seed) % 2**64, "stops": _stops(body, reader)}


def _end_ids(
    reader: PromptReader, body: Options, usual: frozenset[int], has_schema: bool
) -> frozenset[int]:
    stop_ids = checked_ids("stop_token_ids", body.stop_token_ids, reader.model.vocabulary - 1)
    end_ids = frozenset[int]() if body.ignore_eos else usual
    # A schema would ban them until its value is whole.
    return end_ids if has_schema else end_ids.union(stop_ids)


def _grammar(
    reader: PromptReader,
    body: Options,
    name: str,
    schema: Schema,
    rows: int,
    thought: Thought | None = None,
) -> Grammar:
    for option in ("min_tokens", "ignore_eos", "continue_final_message"):
        if getattr(body, option, None):
            raise ValueError(f"{option} cannot be combined with the schema of {name}")
    grammar = checked_schema(name, schema)
    return Grammar(name, grammar, reader.tokenizer, reader.model.vocabulary, rows, thought)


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
