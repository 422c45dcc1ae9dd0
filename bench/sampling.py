"""Times a step of the engine under each way to pick tokens, and with a LoRA.

Drafts are off. "cost" is how many times as long a step takes as a greedy one, as the median
within a round. The LoRA has rank 8, is on every linear layer, and is in float32.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
    import peft
    from transformers import AutoTokenizer

    parser = command.parser(__doc__, seconds=20)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", nargs="+", type=count, default=[1, 8, 32], metavar="N")
    args = command.parse(parser)
    device, machine = command.start(args, __doc__)
    model = Model(nf4fuse.load(args.model, device_map={"": device}))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    grammar = Grammar("", checked_schema("", _SCHEMA), tokenizer, model.vocabulary)
    lora = peft.LoraConfig(r=8, target_modules="all-linear")
    tuned = peft.get_peft_model(nf4fuse.load(args.model, device_map={"": device}), lora)
    sampled = {"temperature": 0.7}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    options: dict[str, tuple[Model, dict[str, Any]]] = {
        "greedy": (model, {}),
        "temperature 0.7": (model, sampled),
        "temperature 1": (model, {"temperature": 1.0}),
        "0.7, top-p 0.9": (model, sampled | {"top_p": 0.9}),
        "0.7, top-k 50, top-p 0.9": (model, sampled | {"top_k": 50, "top_p": 0.9}),
        "0.7, penalties": (model, sampled | penalties),
        "0.7, a schema": (model, sampled | {"grammar": grammar}),
        "greedy, a LoRA": (Model(tuned.eval()), {}),
    }
    print(f"\n{'rows':>4}  {'option':26}{'ms a step':>10}{'cost':>7} runs")
    found = []
    for rows in args.rows:
        calls = [[stepper(own, tokenizer, sampling, rows)] for own, sampling in options.values()]
        timings = measure(calls, device, args.seconds, sample_seconds=1e-9)
        for option, timing in zip(options, timings, strict=True):
            step = timing.quantile(0.5) / _STEPS_A_CALL
            runs = len(timing.samples)
            cost = timing.times_slower_than(timings[0])
            print(f"{rows:4}  {option:26}{1e3 * step:10.2f}{cost:7.2f}{runs:5}")
            found.append(
                {"rows": rows, "option": option, "seconds": step, "cost": cost, "runs": runs}
            )
    if args.json:
        results.save(args.json, machine, found)


if __name__ == "__main__":
    main()
