"""`nf4fuse score`: the log-probability of each prompt."""

import argparse
import math
from typing import Any

from ..inference.batcher import Batcher
from ..inference.scores import score_batch
from . import job


def run(args: argparse.Namespace) -> None:
    job.run(args, job.Command({"the command": "score"}, _compute))


def _compute(batcher: Batcher, request: job.Request) -> list[dict[str, Any]]:
    scores = score_batch(batcher.model, request["prompts"], request["names"], batcher.size)
    return [{"logprob": math.fsum(score.logprobs), **vars(score)} for score in scores]
