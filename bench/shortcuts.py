"""Times what drafts and shared prefixes save, on a trained model and prompts in plain English.

"our lead" is how many times faster the first row is than that row; under 1 is a loss. Times are of
whole calls, with their prompts. Nothing is timed unless all rows give the same tokens and numbers.
"""

import argparse
import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import command
import nf4fuse
import random_models
import results
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.engine import Engine
from nf4fuse.engine.prompts import PromptReader
from nf4fuse.engine.runner import Limits
from nf4fuse.engine.scheduler import Scheduler
from nf4fuse.hf.weights.synthetic import random_causal_lm
from random_models import count

_PARTS = ["drafts", "scoring", "chat"]
_TEXTS = json.loads((Path(__file__).parent / "shortcuts.json").read_text())
_CONTEXT_TOKENS, _SYSTEM_TOKENS = 300, 1100

Race = tuple[str, int, dict[str, Callable[[], object]]]  # its title, tokens and contenders


def chat_ids(tokenizer: Any, *turns: tuple[str, str]) -> list[int]:
    messages = [{"role": role, "content": text} for role, text in turns]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(text, add_special_tokens=False))


def passages(tokenizer: Any, tokens: int) -> list[int]:
    ids = tokenizer.encode("\n\n".join(_TEXTS["passages"].values()), add_special_tokens=False)
    return list(itertools.islice(itertools.cycle(ids), tokens))


def agreed(contenders: dict[str, Callable[[], object]]) -> Any:
    first, *others = (call() for call in contenders.values())
    if any(other != first for other in others):
        raise ArithmeticError(f"{' and '.join(contenders)} give different results")
    return first


def drafts(model: Any, tokenizer: Any, new_tokens: int) -> Iterator[Race]:
    for task, request in _TEXTS["requests"].items():
        prompt = chat_ids(tokenizer, ("user", request.format_map(_TEXTS["passages"])))
        run = functools.partial(nf4fuse.generate, model, None, [prompt], max_new_tokens=new_tokens)
        pair: dict[str, Any] = {"drafts": run, "no drafts": functools.partial(run, draft_tokens=0)}
        yield f"{task}, after {len(prompt)} tokens", len(agreed(pair)[0].tokens), pair


def guesses(model: Any, tokenizer: Any, args: argparse.Namespace) -> Iterator[Race]:
    """The bad draft model is the good one, with the rows of its head shuffled."""
    good = nf4fuse.load(args.draft_model, device_map="cpu")
    bad = copy.deepcopy(good)
    head = bad.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight[torch.randperm(len(head.weight))])
    options = {"max_new_tokens": args.new_tokens, "temperature": args.temperature, "seed": 0}
    for task, request in _TEXTS["free text"].items():
        prompt = chat_ids(tokenizer, ("user", request))
        run = functools.partial(nf4fuse.generate, model, None, [prompt], **options)
        contenders: dict[str, Any] = {
            "a draft model": functools.partial(run, draft_model=good),
            "no draft model": run,
            "a bad draft model": functools.partial(run, draft_model=bad),
        }
        yield f"{task}, after {len(prompt)} tokens", len(agreed(contenders)[0].tokens), contenders


def scoring(model: Any, tokenizer: Any) -> Iterator[Race]:
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    prompts = [
        passages(tokenizer, _CONTEXT_TOKENS) + encode(f"\n\nQuestion: {question}\nAnswer: {choice}")
        for question, choices in _TEXTS["questions"].items()
        for choice in choices
    ]
    shared = functools.partial(nf4fuse.score, model, None, prompts)

    def unshared() -> object:
        with mock.patch.object(Limits, "checked", lambda *_: Limits(shares_prefixes=False)):
            return shared()

    agreed(pair := {"shared prefixes": shared, "nothing shared": unshared})
    distinct = len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})
    yield f"scoring, with {distinct} distinct tokens", sum(map(len, prompts)), pair


def chat(model: Any, tokenizer: Any) -> Iterator[Race]:
    """Races to a chat's first token, on the scheduler as the server runs it."""
    system = "system", tokenizer.decode(passages(tokenizer, _SYSTEM_TOKENS))
    first, second, *_ = (("user", question) for question in _TEXTS["questions"])
    opening = chat_ids(tokenizer, system, first)

    def answer(scheduler: Scheduler, prompt: list[int], new_tokens: int = 1) -> list[int]:
        reader = PromptReader(scheduler.runner, None, new_tokens)
        for _ in scheduler.run([row := reader.row("", prompt, reader.params())]):
            pass
        return row.tokens

    cold, warm = (Scheduler(Engine(Model(model), Limits(shares_prefixes=s))) for s in (False, True))
    for scheduler in (cold, warm):
        scheduler.runner.reserve(None)
    # The reply stays ids, since those of random weights have no text.
    history = opening + answer(warm, opening, 24)
    so_far = system, first, ("assistant", "")
    # Each question begins with another number, or the last call's would be shared too.
    turns = (
        history + chat_ids(tokenizer, *so_far, ("user", f"{number}. {second[1]}"))[len(opening) :]
        for number in itertools.count()
    )
    turn = next(turns)
    agreed({"shared": lambda: answer(warm, turn, 8), "unshared": lambda: answer(cold, turn, 8)})
    yield f"a first token, after {len(turn)} and {len(opening)} tokens", 1, {
        "a later turn": lambda: answer(warm, next(turns)),
        "the first turn": lambda: answer(cold, opening),
    }  # fmt: skip


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__, seconds=10)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--new-tokens", type=count, default=160, help="at most; default: 160")
    parser.add_argument("--shape", help="random weights of this config, on the model's token ids")
    parser.add_argument("--draft-model", metavar="NAME", help="time it, in place of --parts")
    parser.add_argument("--temperature", type=float, default=0.0, help="with --draft-model")
    parser.set_defaults(device="cpu")
    args = command.parse(parser)
    if args.device != "cpu":
        parser.error("this runs on a CPU, where the results keep their bits")
    if args.draft_model:
        args.parts = ["guesses"]
    if args.shape and {"drafts", "guesses"}.intersection(args.parts):
        parser.error("random weights would flatter drafts: give --parts scoring chat")
    return args


def build(args: argparse.Namespace, vocabulary: int, device: torch.device) -> Any:
    from transformers import AutoConfig

    if not args.shape:
        return nf4fuse.load(args.model, device_map="cpu")
    config = AutoConfig.from_pretrained(args.shape).get_text_config(decoder=True)
    config.vocab_size = max(config.vocab_size, vocabulary)
    stock = random_causal_lm(config, config.num_hidden_layers, torch.bfloat16, device)
    return random_models.patched(stock)


@torch.no_grad()
def main() -> None:
    from transformers import AutoTokenizer

    args = parse_arguments()
    device, machine = command.start(args, __doc__)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    both = build(args, len(tokenizer), device), tokenizer
    races = {
        "drafts": drafts(*both, args.new_tokens),
        "guesses": guesses(*both, args),
        "scoring": scoring(*both),
        "chat": chat(*both),
    }
    rows = []
    for title, tokens, contenders in itertools.chain(*(races[part] for part in args.parts)):
        entries = [results.Entry(name, [call], 0, None) for name, call in contenders.items()]
        rows += results.show_titled(title, results.race(entries, tokens, device, args.seconds))
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
