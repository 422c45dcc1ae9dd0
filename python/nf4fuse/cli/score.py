"""`nf4fuse score`: the log-probability of each prompt."""

import argparse
import math
from typing import Any

from ..engine.api import score_of
from ..engine.prompts import PromptReader
from ..engine.rows import Row
from ..jobs.computing import Computation
from . import job


def run(args: argparse.Namespace) -> None:
    job.run(args, job.Command(_set_up))


def _set_up(reader: PromptReader) -> job.Setup:
    return job.Setup({"the command": "score"}, Computation(reader.params(), _result))


def _result(row: Row) -> dict[str, Any]:
    score = score_of(row)
    return {"logprob": math.fsum(score.logprobs), **vars(score)}
