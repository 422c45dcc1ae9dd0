"""The oracle for anything that batches: the model's plain forward, on one prompt, with no cache."""

import dataclasses
import random

import torch

import tiny
from nf4fuse.engine.choice import open_runner
from nf4fuse.engine.model import Model
from nf4fuse.engine.params import Params
from nf4fuse.engine.rows import Row
from nf4fuse.engine.runner import Limits
from nf4fuse.engine.scheduler import Scheduler
from nf4fuse.engine.text import Text

_rng = random.Random(0)
PROMPTS = [_rng.choices(range(96), k=length) for length in (5, 1, 9, 3, 9, 12, 2, 7, 4)]
NEW = 4


def row(prompt, new, ends=(), sampling=Params(), search=None, **options):  # noqa: B008
    params = dataclasses.replace(sampling, max_new_tokens=new, end_ids=frozenset(ends), **options)
    return Row("", prompt, params, Text(None, prompt, ()), len(prompt), search)


def scheduler_of(model, max_length=None, **limits):
    return Scheduler(open_runner(Model(model, max_length), Limits(**limits)))


def solo_logits(model, prompt):
    return tiny.logits(model, torch.tensor([prompt]), use_cache=False)[0, -len(prompt) :]


def solo_tokens(model, prompt, count=NEW):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(solo_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def solo_odds(model, tokens):
    """The log-probability of each token after the first, and whether it is the likeliest."""
    logits, targets = solo_logits(model, tokens)[:-1].double(), torch.tensor(tokens)[1:]
    logprobs = logits.log_softmax(1)[range(len(targets)), targets]
    return logprobs.tolist(), (logits.argmax(1) == targets).tolist()
