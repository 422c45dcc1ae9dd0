"""Times what reading a chat's answer adds to a streamed step of the engine, and to a long answer.

The model's tokenizer gets Qwen3's marks, so that reasoning and calls are looked for. Reading is
timed within real steps, with drafts off. "cost" is what it takes beyond plain text, over a step.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import command
import nf4fuse
import results
from nf4fuse.chat.answer import Answer, Reading
from nf4fuse.chat.controls import ControlTokens
from nf4fuse.chat.responses import response_template_of
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.engine import Engine
from nf4fuse.engine.prompts import PromptReader
from nf4fuse.engine.runner import Limits
from nf4fuse.engine.scheduler import Scheduler
from nf4fuse.engine.text import Text
from random_models import count
from shortcuts import chat_ids, passages

_MARKS = "<think>", "</think>", "<tool_call>", "</tool_call>"
_KINDS = {"content": "", "reasoning": "<think>", "a call": '<tool_call>{"name": "f", "a": "'}


class Streamed:
    """Stands for a row's text, and times all that a stream does with it."""

    def __init__(self, text: Text) -> None:
        self.text = text
        self.seconds = 0.0

    def add(self, token: int, may_stop: bool = True) -> None:
        start = time.perf_counter()
        self.text.add(token, may_stop)
        _ = self.text.certain
        self.seconds += time.perf_counter() - start

    def __getattr__(self, name: str) -> Any:
        return getattr(self.text, name)


def readers(tokenizer: Any) -> dict[str, Callable[[], Text]]:
    tokenizer.add_tokens(list(_MARKS))
    tokenizer.chat_template += "{# <tool_call><function-name> #}"  # by which the family is known
    template = response_template_of("", tokenizer)
    controls = ControlTokens(tokenizer, template and template.spec)
    reading = Reading(controls, template, "", frozenset(), {"f": {}})
    return {
        "plain": lambda: Text(tokenizer, [], ()),
        "parsed": lambda: Answer(tokenizer, [], (), reading),
    }


def step_times(
    model: Model, tokenizer: Any, new_text: Callable[[], Text], rows: int, new_tokens: int
) -> Callable[[], tuple[float, float]]:
    """A function that runs a decode step, and gives its seconds and those of its reading."""
    engine = Engine(model, Limits(rows, draft_tokens=0, shares_prefixes=False))
    reader = PromptReader(engine, tokenizer, new_tokens)
    running: list[Any] = []
    for index in range(rows):
        prompt = chat_ids(tokenizer, ("user", f"Write story number {index}."))
        text: Any = Streamed(new_text())
        running.append(reader.row("", prompt, reader.params(end_ids=frozenset()), index, text))
    steps = Scheduler(engine).run(running)
    while not all(row.tokens for row in running):
        next(steps)

    def step() -> tuple[float, float]:
        read = sum(row.text.seconds for row in running)
        start = time.perf_counter()
        next(steps)
        return time.perf_counter() - start, sum(row.text.seconds for row in running) - read

    return step


def long_answer(tokenizer: Any, new_text: Callable[[], Text], opening: str, tokens: int) -> float:
    """The seconds that a token takes, in an answer of that many."""
    text = Streamed(new_text())
    for token in tokenizer.encode(opening, add_special_tokens=False) + passages(tokenizer, tokens):
        text.add(token)
    return text.seconds / tokens


@torch.no_grad()
def main() -> None:
    from transformers import AutoTokenizer

    parser = command.parser(__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", nargs="+", type=count, default=[1, 8, 32], metavar="N")
    parser.add_argument("--steps", type=count, default=200, help="default: 200")
    parser.add_argument("--lengths", nargs="+", type=count, default=[1000, 8000, 64000])
    args = command.parse(parser)
    device, machine = command.start(args, __doc__)
    model = Model(nf4fuse.load(args.model, device_map={"": device}))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = readers(tokenizer)
    found: list[dict[str, Any]] = []

    print(f"\n{'rows':>4}{'ms a step':>11}{'us plain':>10}{'us parsed':>11}{'cost':>8}")
    for rows in args.rows:
        most = args.steps + rows + 1  # the first rows decode while the last are read
        both = [step_times(model, tokenizer, new_text, rows, most) for new_text in texts.values()]
        rounds = [[*both[0](), *both[1]()] for _ in range(args.steps)]
        step, plain, _, parsed = map(statistics.median, zip(*rounds, strict=True))
        cost = (parsed - plain) / step
        print(f"{rows:4}{1e3 * step:11.2f}{1e6 * plain:10.0f}{1e6 * parsed:11.0f}{cost:8.1%}")
        found.append({"rows": rows, "step": step, "plain": plain, "parsed": parsed, "cost": cost})

    print(f"\n{'within':10}{'tokens':>7}{'us a token':>12}")
    for (kind, opening), tokens in itertools.product(_KINDS.items(), args.lengths):
        seconds = min(long_answer(tokenizer, texts["parsed"], opening, tokens) for _ in range(3))
        print(f"{kind:10}{tokens:7}{1e6 * seconds:12.1f}")
        found.append({"within": kind, "tokens": tokens, "seconds": seconds})
    if args.json:
        results.save(args.json, machine, found)


if __name__ == "__main__":
    main()
