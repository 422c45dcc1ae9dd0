"""Times what penalties and a JSON schema add to a step of the engine.

Drafts and the screened head are off in every row. "cost" is the share that a step takes longer than
one without the option, as the median within a round.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import command
import nf4fuse
import results
from nf4fuse.engine.grammar import Grammar, checked_schema
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.engine import Engine
from nf4fuse.engine.prompts import PromptReader
from nf4fuse.engine.runner import Limits
from nf4fuse.engine.scheduler import Scheduler
from random_models import count
from shortcuts import chat_ids
from timing import measure

_PASSAGES = json.loads((Path(__file__).parent / "shortcuts.json").read_text())["passages"]
_STEPS_A_CALL, _NEW_TOKENS = 4, 256  # `measure` makes about 40 calls
_FIELDS = {"name": {"type": "string", "maxLength": 40}, "year": {"type": "integer"}}
_FIELDS |= {"kind": {"enum": ["person", "place", "thing"]}}
_ITEM = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_SCHEMA = {"type": "array", "minItems": 1000, "items": {"type": "object"} | _ITEM}


def stepper(
    model: Model, tokenizer: Any, sampling: dict[str, Any], rows: int
) -> Callable[[], None]:
    """A function that runs one decode step. Its rows have read their prompts, and never end."""
    engine = Engine(model, Limits(rows, draft_tokens=0, shares_prefixes=False))
    reader, texts, running = PromptReader(engine, tokenizer, _NEW_TOKENS), [*_PASSAGES.values()], []
    for index in range(rows):
        request = f"{index}. List what this names, as JSON.\n\n{texts[index % len(texts)]}"
        prompt = chat_ids(tokenizer, ("user", request))
        running.append(
            reader.row("", prompt, reader.params(end_ids=frozenset(), **sampling), index)
        )
    steps = Scheduler(engine).run(running)
    while not all(row.tokens for row in running):
        next(steps)

    def call() -> None:
        for _ in range(_STEPS_A_CALL):
            next(steps)
        if not all(row.is_live for row in running):
            raise ArithmeticError("a row has ended, so its steps are too cheap")

    return call


@torch.no_grad()
def main() -> None:
    from transformers import AutoTokenizer

    parser = command.parser(__doc__, seconds=20)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", nargs="+", type=count, default=[1, 8, 32], metavar="N")
    args = command.parse(parser)
    device, machine = command.start(args, __doc__)
    model = Model(nf4fuse.load(args.model, device_map={"": device}))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    grammar = Grammar("", checked_schema("", _SCHEMA), tokenizer, model.vocabulary)
    options: dict[str, dict[str, Any]] = {
        "none": {},
        "penalties": {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5},
        "schema": {"grammar": grammar},
    }
    print(f"\n{'rows':>4}  {'picking':9}{'option':11}{'ms a step':>10}{'cost':>8} runs")
    found = []
    for rows in args.rows:
        for picking, temperature in (("greedy", 0.0), ("sampled", 0.7)):
            with mock.patch("nf4fuse.engine.paged.screen._has_plain_head", return_value=False):
                each = (own | {"temperature": temperature} for own in options.values())
                calls = [[stepper(model, tokenizer, sampling, rows)] for sampling in each]
            timings = measure(calls, device, args.seconds, sample_seconds=1e-9)
            for option, timing in zip(options, timings, strict=True):
                step, runs = timing.quantile(0.5) / _STEPS_A_CALL, len(timing.samples)
                cost = timing.times_slower_than(timings[0]) - 1
                print(f"{rows:4}  {picking:9}{option:11}{1e3 * step:10.2f}{cost:8.1%}{runs:5}")
                row = {"rows": rows, "picking": picking, "option": option}
                found.append(row | {"seconds": step, "cost": cost, "runs": runs})
    if args.json:
        results.save(args.json, machine, found)


if __name__ == "__main__":
    main()
