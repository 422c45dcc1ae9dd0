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
    setup = job.Setup({"the command": "score"}, Computation(_row, _result))
    job.run(args, job.Command(lambda _: setup))


def _row(reader: PromptReader, name: str, prompt: list[int], _seed: int, _index: int) -> Row:
    return reader.scoring_row(name, prompt)


def _result(row: Row) -> dict[str, Any]:
    score = score_of(row)
    return {"logprob": math.fsum(score.logprobs), **vars(score)}
