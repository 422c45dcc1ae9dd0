"""Compares our answer to a trainer's call with the model's own."""

from typing import Any

import torch
from torch import Tensor

from ..engine.model import Model
from ..hf import trial
from .batch import Batch
from .scores import LOG_PROBS, Request, read_scores

_NEVER_READ = "logits", "router_logits", "cache", "past_key_values"  # by such a call


def why_unlike(model: Model, batch: Batch, ours: dict[str, Tensor], output: Any) -> str:
    """The first value of the model's output that ours lacks or misses, or ""."""
    stock = {name: value for name, value in output.items() if name not in _NEVER_READ}
    if "logits" in output:  # a loss alone would hide errors that cancel
        stock[LOG_PROBS] = _logprobs(batch, output["logits"])
    labels = int(batch.is_labelled.sum())
    for name, theirs in stock.items():
        if name not in ours or ours[name].shape != theirs.shape:
            return f"the model's own output has a {name}, and ours has none like it"
        if not theirs.is_floating_point() or not theirs.isfinite().all():  # a tie may go either way
            continue
        # A value near 0, such as the log-probability of a sure token, keeps its logits' error.
        size = theirs.float().norm() + (labels**0.5 if theirs.ndim else 1)
        difference = float((ours[name].float() - theirs.float()).norm() / size)
        # Most of the rounding averages out of a loss, and another formula does not.
        share = 1 if theirs.ndim else 0.1 + 0.5 / labels**0.5
        if not difference <= share * trial.limit_of(model.inner):
            return f"our {name} is {difference:.1e} from the model's own"
    return ""


def _logprobs(batch: Batch, logits: Tensor) -> Tensor:
    is_labelled = torch.from_numpy(batch.is_labelled).to(logits.device)
    labels = torch.from_numpy(batch.targets).to(logits.device)
    rows = zip(logits, labels, is_labelled, strict=True)  # one at a time, to spare memory
    parts = [read_scores(row[has], own[has], Request())[0][LOG_PROBS] for row, own, has in rows]
    return batch.spread(torch.cat(parts))
