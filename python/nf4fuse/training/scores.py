"""What is read from a token's logits: its label's log-probability, and what trainers log."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# By the names that TRL gives them. Only the first two have gradients.
LOG_PROBS = "log_probs"
ENTROPY = "entropy"
NAMES = LOG_PROBS, ENTROPY, "log_sum_sq_probs", "mean_logits", "is_top1"

Scores = dict[str, Tensor]  # by name, a value for each label


class Request(NamedTuple):
    names: Collection[str] = (LOG_PROBS,)
    temperature: float = 1.0
    router_logits: bool = False  # also those of each mixture, for every real token


def read_scores(logits: Tensor, labels: Tensor, request: Request) -> tuple[Scores, Tensor]:
    """The scores of logits of [labels, vocabulary], and all probabilities. Both are float32."""
    logits = logits.float() if request.temperature == 1 else logits.float() / request.temperature
    logprobs = logits.log_softmax(1)
    probabilities = logprobs.exp()
    scores = {LOG_PROBS: logprobs.gather(1, labels[:, None])[:, 0]}
    if ENTROPY in request.names:
        scores[ENTROPY] = -(probabilities * logprobs).sum(1)
    with torch.no_grad():
        if "log_sum_sq_probs" in request.names:
            scores["log_sum_sq_probs"] = probabilities.square().sum(1).log()
        if "mean_logits" in request.names:
            scores["mean_logits"] = logits.mean(1)
        if "is_top1" in request.names:
            scores["is_top1"] = logits.max(1).indices == labels
    return scores, probabilities


def join(parts: Sequence[Scores]) -> Scores:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
