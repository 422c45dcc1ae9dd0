"""`nf4fuse generate`: the continuation of each prompt."""

import argparse
from typing import Any

from ..errors import positive_int
from ..inference.api import new_row
from ..inference.batcher import Batcher
from ..inference.decoding import steps
from ..inference.sampling import Sampler, Sampling, checked_seed
from ..inference.text import checked_stops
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

    def compute(batcher: Batcher, request: job.Request) -> list[dict[str, Any]]:
        rows = {
            index: new_row(batcher, name, prompt, Sampler(sampling, request["seed"], index), stops)
            for index, name, prompt in zip(
                request["indices"], request["names"], request["prompts"], strict=True
            )
        }
        for _ in steps(batcher.model, [*rows.values()], batcher.size):
            if screen and streams and (row := rows.get(screen.next_index)):
                screen.preview(row.text.certain)
        return [
            {"text": row.text.whole, "tokens": row.tokens, "finish_reason": row.finish_reason}
            for row in rows.values()
        ]

    settings = {
        "the command": "generate", "--max-new-tokens": new_tokens, "--stop": sorted(stops),
        "--temperature": sampling.temperature, "--top-k": sampling.top_k, "--top-p": sampling.top_p,
        "--seed": seed,
    }  # fmt: skip
    job.run(args, job.Command(settings, compute, new_tokens, seed, prompts, screen))
