"""Times a step of the engine under each way to pick tokens, and with a LoRA.

Drafts are off. The speed-up is the option's cost: how many times as long its step takes as a greedy
one. The LoRA has rank 8, is on every linear layer, and is in float32.
"""

from collections.abc import Callable
from typing import Any

import torch

import nf4fuse
from harness import command, models
from harness.machine import DTYPE_NAMES
from harness.prompts import TEXTS, chat_ids
from harness.results import Entry, race
from nf4fuse.engine.grammar import Grammar, checked_schema
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.engine import Engine
from nf4fuse.engine.prompts import PromptReader
from nf4fuse.engine.runner import Limits
from nf4fuse.engine.scheduler import Scheduler

_STEPS_A_CALL = 4
_NEW_TOKENS = 256  # a race makes about 40 calls
_FIELDS = {"name": {"type": "string", "maxLength": 40}, "year": {"type": "integer"}}
_FIELDS |= {"kind": {"enum": ["person", "place", "thing"]}}
_ITEM = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
_SCHEMA = {"type": "array", "minItems": 1000, "items": {"type": "object"} | _ITEM}


def stepper(
    model: Model, tokenizer: Any, sampling: dict[str, Any], batch_size: int
) -> Callable[[], None]:
    """A function that runs a few decode steps. Its sequences are prefilled, and never end."""
    engine = Engine(model, Limits(batch_size, draft_tokens=0, shares_prefixes=False))
    reader = PromptReader(engine, tokenizer, _NEW_TOKENS)
    texts = list(TEXTS["passages"].values())
    running = []
    for index in range(batch_size):
        request = f"{index}. List what this names, as JSON.\n\n{texts[index % len(texts)]}"
        prompt = chat_ids(tokenizer, ("user", request))
        params = reader.params(end_ids=frozenset(), **sampling)
        running.append(reader.row("", prompt, params, index))
    steps = Scheduler(engine).run(running)
    while not all(row.tokens for row in running):
        next(steps)

    def call() -> None:
        for _ in range(_STEPS_A_CALL):
            next(steps)
        if not all(row.is_live for row in running):
            raise ArithmeticError("a sequence has ended, so its steps are too cheap")

    return call


@torch.no_grad()
def main() -> None:
    import peft
    from transformers import AutoTokenizer

    parser = command.parser(__doc__, seconds=20)
    parser.add_argument("model", nargs="?", default=command.SMALL_MODEL)
    parser.add_argument("--batch-sizes", nargs="+", type=command.count, default=[1, 32])
    args = parser.parse_args()
    device, results = command.start(args, __doc__)
    models.quieten()
    plain = nf4fuse.load(args.model, device_map={"": device})
    model = Model(plain)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    grammar = Grammar("", checked_schema("", _SCHEMA), tokenizer, model.vocabulary)
    lora = peft.LoraConfig(r=8, target_modules="all-linear")
    tuned = peft.get_peft_model(nf4fuse.load(args.model, device_map={"": device}), lora)
    sampled = {"temperature": 0.7}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5}
    options: dict[str, tuple[Model, dict[str, Any]]] = {
        "greedy": (model, {}),
        "temperature 0.7": (model, sampled),
        "the same, with top-p 0.9": (model, sampled | {"top_p": 0.9}),
        "with top-k 50 and top-p 0.9": (model, sampled | {"top_k": 50, "top_p": 0.9}),
        "with three penalties": (model, sampled | penalties),
        "with a JSON schema": (model, sampled | {"grammar": grammar}),
        "greedy, with a LoRA": (Model(tuned.eval()), {}),
    }
    for size in args.batch_sizes:
        entries = [
            Entry(name, [stepper(own, tokenizer, sampling, size)], repeats=_STEPS_A_CALL)
            for name, (own, sampling) in options.items()
        ]
        rows = race(entries, size, device, args.seconds, sample_seconds=1e-9)
        results.add(rows, models.title_of(args.model), DTYPE_NAMES[plain.dtype], f"batch {size}")


if __name__ == "__main__":
    main()
