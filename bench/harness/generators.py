"""The ways to continue prompts greedily that bench/generate.py races. No token is drafted."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import nf4fuse
from nf4fuse.backends.program import PagedState
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.engine import Engine
from nf4fuse.engine.prompts import PromptReader
from nf4fuse.engine.runner import Limits
from nf4fuse.engine.scheduler import Scheduler

Call = Callable[[], Tensor]  # gives [batch, new tokens]
MOST_STEPS = 512  # of `engine_behind_cache`


def engine(model: Any, prompts: Tensor, new_tokens: int, graphs: bool = True) -> Call:
    lists = prompts.tolist()

    def call() -> Tensor:
        with mock.patch.dict(os.environ, {} if graphs else {"NF4FUSE_DISABLE": "graphs"}):
            made = nf4fuse.generate(model, None, lists, max_new_tokens=new_tokens, draft_tokens=0)
        return torch.tensor([completion.tokens for completion in made])

    return call


def own_generate(model: Any, prompts: Tensor, new_tokens: int) -> Call:
    """A patched model's `generate`, on the engine. An idle logits processor keeps drafts out."""
    options = _greedy(prompts, new_tokens) | {"remove_invalid_values": True}
    return lambda: model.generate(prompts, **options)[:, prompts.shape[1] :]


def transformers_loop(model: Any, prompts: Tensor, new_tokens: int) -> Call:
    """`generate` from a cache of all but the prompts' last tokens, so its prefill is free."""
    cache = model(prompts[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
    # A window's cache and a recurrent state cannot go back.
    can_crop = set(getattr(model.config, "layer_types", None) or ()) <= {"full_attention"}

    def call() -> Tensor:
        own = cache if can_crop else copy.deepcopy(cache)
        tokens = model.generate(prompts, past_key_values=own, **_greedy(prompts, new_tokens))
        if can_crop:
            cache.crop(-new_tokens)
        return tokens[:, prompts.shape[1] :]

    return call


def forward(model: Any, prompts: Tensor) -> Call:
    """A prefill, and its one new token."""
    return lambda: model(prompts, use_cache=True, logits_to_keep=1).logits.argmax(2)


def engine_behind_cache(model: Any, prompt: list[int]) -> Callable[[], object]:
    """Each call is a decode step. The prompt's keys and values are random, and not computed."""
    cached = len(prompt) - 1
    longest = cached + MOST_STEPS
    engine = Engine(Model(model, longest + 1), Limits(1, draft_tokens=0))
    reader = PromptReader(engine, None, MOST_STEPS)
    sequence = reader.row("", prompt, reader.params())
    engine.cache.reserve(longest, engine.cache.layout.need(longest), engine.step_size)
    state = engine.cache.blocks.state_of(sequence)
    state.tables = engine.cache.pool.extended(state.tables, cached)
    state.ids = prompt[:-1]
    for place in engine.cache.layout.places:
        if not isinstance(place, PagedState):
            raise ValueError("no random cache is made for recurrent layers: give other --parts")
        for pages in engine.compiled.memory.pages_of(place)[:2]:
            pages.normal_()
    steps = Scheduler(engine).run([sequence])
    for _ in range(4):  # by then the head is screened
        next(steps)
    return functools.partial(next, steps)


def _greedy(prompts: Tensor, new_tokens: int) -> dict[str, Any]:
    mask = torch.ones_like(prompts)
    return {"attention_mask": mask, "max_new_tokens": new_tokens, "do_sample": False}
