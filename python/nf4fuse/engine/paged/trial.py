"""Runs a compiled model on a few tokens, to check it where our tests have not run."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ...backends import trust
from ...hf import trial
from ...torch_compat import without_autocast
from ..model import Model
from .block_manager import BlockManager, SequenceState
from .compiled import CompiledModel
from .pool import Pool
from .step import Run, flatten


def why_unlike_stock(model: Model, compiled: CompiledModel) -> str:
    """Why the engine may not run a model that it can describe, or ""."""
    length = min(model.context, *model.rope.switches, trial.PROMPT_TOKENS + trial.DECODE_STEPS)
    ours = functools.partial(_logits, compiled)
    try:
        reason = trial.why_unlike_stock(model.inner, "the engine", ours, length)
    except trial.NoYardstickError as error:
        reason = f"the engine cannot be compared with stock ({error})"
    if reason:
        trust.warn_once(reason)
    return reason


def run_steps(
    compiled: CompiledModel, pool: Pool, ids: Sequence[list[int]], counts: Iterable[Sequence[int]]
) -> list[Tensor]:
    """Runs rows of ids, in steps that each have a count for every row. Gives each step's logits."""
    blocks = BlockManager(pool, compiled.switch, shares_prefixes=False)
    states = [SequenceState(pool.empty_tables(), 0) for _ in ids]
    logits = []
    for step_counts in counts:
        runs = []
        for row, state, count in zip(ids, states, step_counts, strict=True):
            start = len(state.ids)
            transitions = blocks.begin_step(state, count, 0)
            runs.append(Run(row[start : start + count], start, 0, state.tables, transitions))
        inputs = flatten(runs, range(sum(step_counts)))
        inputs = inputs._replace(ids=compiled.description.embedded_ids(inputs.ids))
        logits.append(compiled.step().run(inputs).clone())
        for state, run in zip(states, runs, strict=True):
            blocks.end_step(state, run.ids)
    return logits


def _logits(compiled: CompiledModel, ids: Tensor) -> Tensor:
    rows, length = ids.shape
    pages = rows * compiled.layout.need(length)
    prompt = min(trial.PROMPT_TOKENS, length)
    counts = [[prompt] * rows, *[[1] * rows] * (length - prompt)]
    with without_autocast(ids.device):
        compiled.allocate(length, pages, pages)
        pool = Pool(compiled.layout, pages, compiled.copy_page)
        steps = run_steps(compiled, pool, ids.tolist(), counts)
    compiled.suspend()
    return torch.cat([logits.unflatten(0, (rows, -1)) for logits in steps], 1)
