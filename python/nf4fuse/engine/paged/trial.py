"""Compares the engine with stock on a few tokens, where our tests have not run."""

import functools

import torch
from torch import Tensor

from ...backends import trust
from ...hf import trial
from ..model import Model
from .cache import Cache
from .step import run_steps


def why_unlike_stock(model: Model) -> str:
    """Why the engine may not run a model that it can describe, or ""."""
    like = model.inner.get_input_embeddings().weight
    if model.share or not trial.is_needed(like):  # `load` has tried a split model's family
        return ""
    length = min(model.context, *model.rope.switches, trial.PROMPT_TOKENS + trial.DECODE_STEPS)
    ours = functools.partial(_logits, model)
    try:
        reason = trial.why_unlike_stock(model.inner, "the engine", ours, length)
    except trial.NoYardstickError as error:
        return f"the engine cannot be compared with stock ({error})"
    if reason:
        trust.warn_once(reason)
    return reason


def _logits(model: Model, ids: Tensor) -> Tensor:
    rows, length = ids.shape
    cache = Cache(model, None, shares_prefixes=False)
    cache.allocate(length, rows * cache.layout.need(length))
    assert cache.pool
    prompt = min(trial.PROMPT_TOKENS, length)
    counts = [[prompt] * rows, *[[1] * rows] * (length - prompt)]
    steps = run_steps(cache.step, cache.pool, ids.tolist(), counts)
    return torch.cat([logits.unflatten(0, (rows, -1)) for logits in steps], 1)
