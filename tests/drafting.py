"""Watches the engine's steps, and stands in for the clock that a draft model is judged by."""

import contextlib
import copy
from unittest import mock

import torch

import tiny  # noqa: F401  (it skips without transformers, which the engine needs)
from nf4fuse.engine.draft_policy import Ledger
from nf4fuse.engine.drafts import step_cost
from nf4fuse.engine.paged import engine, guesser


@contextlib.contextmanager
def reading(module=engine):
    """Collects the count of tokens in each step of the model, or with `guesser` of its draft."""
    counts, flatten = [], module.flatten

    def counted(runs, wanted):
        counts.append(sum(len(run.ids) for run in runs))
        return flatten(runs, wanted)

    with mock.patch.object(module, "flatten", counted):
        yield counts


@contextlib.contextmanager
def ticking(guess_cost=0.1):
    """Steps take what the engine expects of their tokens, and the draft model's that share."""
    note_step, note_draft_step = Ledger.note_step, Ledger.note_draft_step

    def step(self, tokens, *counts):
        note_step(self, tokens, *counts[:-1], step_cost(tokens, self._token_cost))

    def draft_step(self, tokens, _):
        note_draft_step(self, tokens, guess_cost * step_cost(tokens, self._token_cost))

    with (
        mock.patch.multiple(Ledger, note_step=step, note_draft_step=draft_step),
        mock.patch.object(guesser, "Ledger", lambda token_cost, _: Ledger(token_cost, guess_cost)),
    ):
        yield


def near(model, noise):
    """A copy whose head has that much noise, as a share of its own size."""
    draft = copy.deepcopy(model)
    head = draft.get_output_embeddings().weight.data
    head += noise * head.std() * torch.randn_like(head)
    return draft
