"""`nf4fuse generate`: the continuation of each prompt."""

import argparse
import hashlib
from collections.abc import Mapping

from ..checks import positive_int
from ..distributed.world import rank_and_count
from ..engine.api import completion_of
from ..engine.grammar import Grammar
from ..engine.params import OPTIONS, Params, checked_count
from ..engine.prompts import PromptReader
from ..engine.rows import Row
from ..engine.text import checked_stops
from ..jobs.computing import Computation
from ..jobs.fields import Record
from ..jobs.outputs import PlainText
from . import job
from .sampling import all_options, given_options, read_schema


def run(args: argparse.Namespace) -> None:
    new_tokens = positive_int("--max-new-tokens", args.max_new_tokens)
    given = given_options(args)
    schema = None if args.json_schema is None else read_schema(args.json_schema)
    seed = None if args.seed is None else checked_count("seed", args.seed)
    stops = checked_stops(args.stop)
    prompts = args.prompt and [
        Record(f"prompt {index}", text, {}, may_be_empty=True)
        for index, text in enumerate(args.prompt)
    ]
    screen = PlainText() if prompts and args.output is None else None
    streams = rank_and_count()[1] == args.tensor_parallel  # then rank 0 computes every row

    def preview(rows: Mapping[int, Row]) -> None:
        if screen and streams and (row := rows.get(screen.next_index)):
            screen.preview(row.text.certain)

    def set_up(reader: PromptReader) -> job.Setup:
        options = all_options(args, reader.model, given, Params())
        if schema:
            vocabulary = reader.model.vocabulary
            options["grammar"] = Grammar("--json-schema", schema, reader.tokenizer, vocabulary)
        params = reader.params(stops=stops, **options)
        settings = {
            "the command": "generate", "--max-new-tokens": new_tokens, "--stop": sorted(stops),
            **{f"--{name.replace('_', '-')}": getattr(params, name) for name in OPTIONS},
            "--seed": seed, "--generation-config": args.generation_config,
            "--json-schema": schema and hashlib.sha256(schema.encode()).hexdigest()[:16],
        }  # fmt: skip
        return job.Setup(
            settings, Computation(params, lambda row: vars(completion_of(row)), preview)
        )

    job.run(args, job.Command(set_up, new_tokens, seed, prompts, screen))
