"""The oracle for anything that batches: the model's plain forward, on one prompt, with no cache."""

import dataclasses
import random
from unittest import mock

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


def scheduler_of(model, max_length=None, draft=None, **limits):
    return Scheduler(
        open_runner(Model(model, max_length), Limits(**limits), draft and Model(draft))
    )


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


@torch.no_grad()
def without_router_ties(model, prompt):
    """The prompt, with another token wherever rounding could change a router's choice."""
    prompt = list(prompt)
    for _ in range(200):
        with mock.patch("torch.topk", wraps=torch.topk) as topk:
            model(torch.tensor([prompt]))
        is_tied = torch.zeros(len(prompt), dtype=torch.bool)
        for call in topk.call_args_list:
            scores = call.args[0].reshape(len(prompt), -1)
            k = call.kwargs.get("k") or call.args[1]
            last, next_best = scores.topk(k + 1).values[:, -2:].T
            is_tied |= last - next_best < 3e-3 * last.abs()
        if not is_tied.any():
            return prompt
        first = is_tied.nonzero()[0].item()
        prompt[first] = 3 + prompt[first] % 93
    raise AssertionError("a router ties whatever the tokens are")
