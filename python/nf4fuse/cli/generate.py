"""`nf4fuse generate`: the continuation of each prompt."""

import argparse
from collections.abc import Mapping

from ..engine.api import completion_of
from ..engine.prompts import PromptReader
from ..engine.rows import Row
from ..engine.sampling import Sampler, Sampling, checked_seed
from ..engine.text import checked_stops
from ..errors import positive_int
from ..jobs.computing import Computation
from ..jobs.fields import Record
from ..jobs.link import rank_and_count
from ..jobs.outputs import PlainText
from . import job


def run(args: argparse.Namespace) -> None:
    new_tokens = positive_int("--max-new-tokens", args.max_new_tokens)
    sampling = Sampling.checked(args.temperature, args.top_k, args.top_p)
    seed = None if args.seed is None else checked_seed(args.seed)
    stops = checked_stops(args.stop)
    prompts = args.prompt and [
        Record(f"prompt {index}", text, {}, may_be_empty=True)
        for index, text in enumerate(args.prompt)
    ]
    screen = PlainText() if prompts and args.output is None else None
    streams = rank_and_count()[1] == 1

    def new_row(reader: PromptReader, name: str, prompt: list[int], seed: int, index: int) -> Row:
        return reader.row(name, prompt, Sampler(sampling, seed, index), stops)

    def preview(rows: Mapping[int, Row]) -> None:
        if screen and streams and (row := rows.get(screen.next_index)):
            screen.preview(row.text.certain)

    computation = Computation(new_row, lambda row: vars(completion_of(row)), preview)
    settings = {
        "the command": "generate", "--max-new-tokens": new_tokens, "--stop": sorted(stops),
        "--temperature": sampling.temperature, "--top-k": sampling.top_k, "--top-p": sampling.top_p,
        "--seed": seed,
    }  # fmt: skip
    job.run(args, job.Command(settings, computation, new_tokens, seed, prompts, screen))
