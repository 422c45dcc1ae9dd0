"""Times what drafts and shared prefixes save, on a trained model and prompts in plain English.

Times are of whole calls, with their prompts. Nothing is timed unless a shortcut leaves every token
and every number as it was.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import nf4fuse
from harness import command, models
from harness.machine import DTYPE_NAMES
from harness.prompts import TEXTS, chat_ids, passages
from harness.results import Entry, race
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.engine import Engine
from nf4fuse.engine.prompts import PromptReader
from nf4fuse.engine.runner import Limits
from nf4fuse.engine.scheduler import Scheduler

_PARTS = ["drafts", "scoring", "chat"]
_CONTEXT_TOKENS = 300
_SYSTEM_TOKENS = 1100

Race = tuple[str, int, dict[str, Callable[[], object]]]  # its work, tokens and contenders


def agreed(contenders: dict[str, Callable[[], object]]) -> Any:
    first, *others = (call() for call in contenders.values())
    if any(other != first for other in others):
        raise ArithmeticError(f"{' and '.join(contenders)} give different results")
    return first


def drafts(model: Any, tokenizer: Any, new_tokens: int) -> Iterator[Race]:
    for task, request in TEXTS["requests"].items():
        prompt = chat_ids(tokenizer, ("user", request.format_map(TEXTS["passages"])))
        run = functools.partial(nf4fuse.generate, model, None, [prompt], max_new_tokens=new_tokens)
        pair = {"nf4fuse": run, "without drafts": functools.partial(run, draft_tokens=0)}
        yield f"drafts: {task}", len(agreed(pair)[0].tokens), pair


def draft_model(model: Any, tokenizer: Any, args: argparse.Namespace) -> Iterator[Race]:
    """All requests for free text, one after another. Without it, drafts come from the prompt."""
    small = nf4fuse.load(args.draft_model, device_map="cpu")
    prompts = [chat_ids(tokenizer, ("user", request)) for request in TEXTS["free text"].values()]

    def run(**options: Any) -> list[list[int]]:
        options |= {"max_new_tokens": args.new_tokens, "temperature": args.temperature, "seed": 0}
        return [nf4fuse.generate(model, None, [each], **options)[0].tokens for each in prompts]

    pair = {"nf4fuse": functools.partial(run, draft_model=small), "without it": run}
    how = f"temperature {args.temperature}" if args.temperature else "greedy"
    work = f"{models.title_of(args.draft_model)} as draft model: free text, {how}"
    yield work, sum(map(len, agreed(pair))), pair


def scoring(model: Any, tokenizer: Any) -> Iterator[Race]:
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    prompts = [
        passages(tokenizer, _CONTEXT_TOKENS) + encode(f"\n\nQuestion: {question}\nAnswer: {choice}")
        for question, choices in TEXTS["questions"].items()
        for choice in choices
    ]
    shared = functools.partial(nf4fuse.score, model, None, prompts)

    def unshared() -> object:
        with mock.patch.object(Limits, "checked", lambda *_: Limits(shares_prefixes=False)):
            return shared()

    agreed(pair := {"nf4fuse": shared, "without sharing": unshared})
    tokens = sum(map(len, prompts))
    distinct = len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})
    yield f"scoring {tokens:,} tokens, of which {distinct} are distinct", tokens, pair


def chat(model: Any, tokenizer: Any) -> Iterator[Race]:
    """Races to a chat's first token, on the scheduler as the server runs it."""
    system = "system", tokenizer.decode(passages(tokenizer, _SYSTEM_TOKENS))
    first, second, *_ = (("user", question) for question in TEXTS["questions"])
    opening = chat_ids(tokenizer, system, first)

    def answer(scheduler: Scheduler, prompt: list[int], new_tokens: int = 1) -> list[int]:
        reader = PromptReader(scheduler.runner, None, new_tokens)
        for _ in scheduler.run([row := reader.row("", prompt, reader.params())]):
            pass
        return row.tokens

    cold, warm = (Scheduler(Engine(Model(model), Limits(shares_prefixes=s))) for s in (False, True))
    for scheduler in (cold, warm):
        scheduler.runner.reserve(None)
    history = opening + answer(warm, opening, 24)
    so_far = system, first, ("assistant", "")
    # Each question begins with another number, or the last call's would be shared too.
    turns = (
        history + chat_ids(tokenizer, *so_far, ("user", f"{number}. {second[1]}"))[len(opening) :]
        for number in itertools.count()
    )
    turn = next(turns)
    agreed({"shared": lambda: answer(warm, turn, 8), "unshared": lambda: answer(cold, turn, 8)})
    pair = {
        "nf4fuse": lambda: answer(warm, next(turns)),
        "without sharing": lambda: answer(cold, turn),
    }
    yield f"the first token of a follow-up message, in a chat of {len(turn):,}", 1, pair


@torch.no_grad()
def main() -> None:
    from transformers import AutoTokenizer

    parser = command.parser(__doc__, seconds=5, cpu_only=True)  # where results keep their bits
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    add("--new-tokens", type=command.count, default=160, help="at most; default: 160")
    add("--draft-model", metavar="NAME", help="time it, in place of --parts")
    add("--temperature", type=float, default=0.0, help="with --draft-model")
    args = parser.parse_args()
    device, results = command.start(args, __doc__)
    models.quieten()
    model = nf4fuse.load(args.model, device_map="cpu")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    parts = {
        "drafts": drafts(model, tokenizer, args.new_tokens),
        "scoring": scoring(model, tokenizer),
        "chat": chat(model, tokenizer),
    }
    races = itertools.chain(*(parts[part] for part in args.parts))
    for work, tokens, pair in draft_model(model, tokenizer, args) if args.draft_model else races:
        entries = [Entry(name, [call]) for name, call in pair.items()]
        rows = race(entries, tokens, device, args.seconds)
        results.add(rows, models.title_of(args.model), DTYPE_NAMES[model.dtype], work)


if __name__ == "__main__":
    main()
