"""What the routes share: the model's side of reading a request, and the way to the worker."""

import asyncio
import hashlib
import reprlib
import secrets
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastapi import HTTPException, Request

from ..chat.responses import ResponseTemplate
from ..engine.choice import open_runner
from ..engine.model import Model
from ..engine.prompts import PromptReader
from ..engine.rows import Row
from ..engine.runner import Limits
from . import bodies
from .bodies import Schema
from .served import Served
from .submission import Submission
from .worker import Worker

# Fields by which clients, and the gateways that pool them, say whose request it is.
CLIENT_FIELDS = "user", "safety_identifier", "prompt_cache_key", "cache_salt"


@dataclass(frozen=True)
class Settings:
    name: str
    micro_batch_size: int | None
    token_budget: int | None
    api_key: str | None
    max_body_bytes: int
    max_prompts: int
    max_queue: int
    max_cache_bytes: int | None = None
    draft_tokens: int | None = None
    draft_model: Model | None = None
    shares_prefixes: bool = True
    max_text_bytes: int = sys.maxsize
    max_reply_tokens: int = sys.maxsize
    response_template: ResponseTemplate | None = None


class NamedAdapter(NamedTuple):
    name: str
    key: str  # among the model's `adapters`
    tokenizer: Any


class Service:
    """Serves one model.

    `options` are the sampling settings of a request that gives none.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        settings: Settings,
        adapters: Sequence[NamedAdapter] = (),
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        template = settings.response_template
        self.base = Served(settings.name, model, tokenizer, None, template)
        self.adapters = {
            each.name: Served(each.name, model, each.tokenizer, each.key, template)
            for each in adapters
        }
        self.usual_sampling = {"temperature": 1.0, **(options or {})}
        sizes = settings.micro_batch_size, settings.token_budget, settings.max_cache_bytes
        limits = Limits(*sizes, settings.draft_tokens, settings.shares_prefixes)
        self.runner = open_runner(model, limits, settings.draft_model)
        self.worker = Worker(self.runner, settings.max_queue)
        self.started = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()  # the event loop holds tasks weakly

    def served(self, name: Any) -> Served:
        """What a request's `model` names. Where there is only one model, any name means it."""
        if not self.adapters or name in (None, "", self.base.name):
            return self.base
        if isinstance(name, str) and name in self.adapters:
            return self.adapters[name]
        known = ", ".join(map(repr, [self.base.name, *self.adapters]))
        message = f"there is no model {reprlib.repr(name)}; there are {known}"
        raise bodies.CodedError(404, message, "model_not_found")

    async def read(self, request: Request, schema: type[Schema]) -> Schema:
        return await bodies.read(request, schema, self.settings.max_body_bytes)

    def reader(self, served: Served, new_tokens: int, field: str = "max_tokens") -> PromptReader:
        """`field` is the request's own name for `new_tokens`."""
        return PromptReader(
            self.runner,
            served.tokenizer,
            new_tokens,
            most_bytes=self.settings.max_text_bytes,
            scores_past_context=True,  # lm-eval's clients cut their prompts to that
            limit_name=field,
        )

    def check_prompts(self, field: str, prompts: Sequence[Any], copies: int) -> None:
        """What can be refused before any is tokenized. `copies` counts samples or beams."""
        limit = min(self.settings.max_prompts, self.settings.max_queue)
        if not prompts:
            raise ValueError(f"{field} is empty; it must hold at least one prompt")
        if len(prompts) * copies > limit:
            each = f" with {copies} sequences each" if copies > 1 else ""
            raise ValueError(f"{field} has {len(prompts)} prompts{each}, past the limit of {limit}")
        for index, prompt in enumerate(prompts):
            if not isinstance(prompt, (str, list)):
                found = reprlib.repr(prompt)
                raise TypeError(f"{field}[{index}] must be a string or a list of ids, got {found}")
            if type(prompt) is not type(prompts[0]):
                raise TypeError(
                    f"{field} must be all strings or all lists of ids, and {field}[{index}] is "
                    f"unlike {field}[0]"
                )
        self.worker.check_room(len(prompts) * copies)

    async def start(
        self,
        request: Request,
        body: bodies.Body,
        make_groups: Callable[[bytes], list[list[Row]]],
        streams: bool = False,
    ) -> Submission:
        """Submits a request's rows. `make_groups` takes their `client`."""
        client = await bodies.checked(_client_of, request, body)
        groups = await bodies.checked(make_groups, client)
        submission = Submission(groups, self.runner.order_key, streams)
        self._check_reply(submission.rows)
        self.worker.submit(submission)
        request.state.submission = submission
        watcher = asyncio.create_task(self._cancel_when_gone(request, submission))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return submission

    def _check_reply(self, rows: Sequence[Row]) -> None:
        """Refuses a reply that would be too large, since it is held whole until it is sent."""
        count = 0
        limit = self.settings.max_reply_tokens
        for row in rows:
            count += (row.params.max_new_tokens + row.params.scores_prompt * len(row.prompt)) * (
                1 + row.alternatives
            )
        if count > limit:
            raise HTTPException(
                400,
                f"the reply could have {count} new or scored tokens, with their alternatives, past "
                f"the limit of {limit}; ask for fewer, or raise the server's --max-reply-tokens",
            )

    async def _cancel_when_gone(self, request: Request, submission: Submission) -> None:
        """The server also reports a disconnect once the reply is sent, however that went."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.worker.cancel(submission)


def _client_of(request: Request, body: bodies.Body) -> bytes:
    """A digest of all that tells clients apart. Sharing a prefix would reveal it to another."""
    address = request.client and request.client.host
    fields = [(body.model_extra or {}).get(name) for name in CLIENT_FIELDS]
    identity = [address, request.headers.get("authorization"), *fields]
    return hashlib.sha256(bodies.encode(identity)).digest()


def seed_or_random(seed: int | None) -> int:
    return secrets.randbits(62) if seed is None else seed
