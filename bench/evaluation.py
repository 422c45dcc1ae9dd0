"""Times a 5-shot task with four choices in lm-eval: in process, and through the server.

Both run the same patched model in float32, and are timed from the task's strings to their scores.
Each round has new questions, so the server has never seen them. "time" is against the faster batch
size in process, as the median within a round. "worst" is the largest difference from its scores.
"""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import command
import nf4fuse
import results
from random_models import count
from server import put, serving

_SHOTS, _CHUNK, _CLOSE = 5, 20, 0.05  # OpenGPTX's client sends chunks of 20
_GOODS = "apples", "bolts", "candles", "stamps", "tiles", "lamps", "ropes", "spoons"
# Whether all questions have the same examples, and whether an answer is a letter or a phrase.
TASKS = {
    "same shots, letters": (True, True),
    "own shots, letters": (False, True),
    "own shots, phrases": (False, False),
}

Pairs = list[tuple[str, str]]  # of a context and a continuation
Scorer = Callable[[Pairs], list[float]]


def question(rng: random.Random, has_letters: bool) -> tuple[str, list[str], str]:
    """A random question of arithmetic: its text, its choices, and the right one."""
    goods, first, second = rng.choice(_GOODS), rng.randrange(10, 500), rng.randrange(10, 500)
    text = f"A shop has {first} {goods} and is sent {second} more. How many does it have now?\n"
    errors = rng.sample([0, 1, -10, 100], 4)
    choices = [f" {first + second + error} {goods} in all" for error in errors]
    if has_letters:
        text += "".join(f"{a}.{b}\n" for a, b in zip("ABCD", choices, strict=True))
        choices = [f" {letter}" for letter in "ABCD"]
    return f"{text}Answer:", choices, choices[errors.index(0)]


def task(rng: random.Random, questions: int, same_shots: bool, has_letters: bool) -> Pairs:
    pairs, shots = [], ""
    for _ in range(questions):
        if not (shots and same_shots):
            examples = (question(rng, has_letters) for _ in range(_SHOTS))
            shots = "".join(f"{text}{answer}\n\n" for text, _, answer in examples)
        text, choices, _ = question(rng, has_letters)
        pairs += [(shots + text, choice) for choice in choices]
    return pairs


def harness(backend: Any) -> Scorer:
    from lm_eval.api.instance import Instance

    def score(pairs: Pairs) -> list[float]:
        requests = [Instance("loglikelihood", {}, pair, i) for i, pair in enumerate(pairs)]
        return [logprob for logprob, _ in backend.loglikelihood(requests)]

    return score


def megatron(url: str) -> Scorer:
    """The requests that OpenGPTX's `megatronlm` client sends, and its use of the replies."""

    def ids(texts: list[str], is_continuation: bool = False) -> list[list[int]]:
        body = {"prompts": texts, "is_continuation": is_continuation}
        return list(put(f"{url}/tokenize", body)["tokens"])

    def score(pairs: Pairs) -> list[float]:
        contexts, endings = map(list, zip(*pairs, strict=True))
        starts, _, rests = ids(contexts), ids(endings), ids(endings, is_continuation=True)
        ids([context + ending for context, ending in pairs])  # it compares the spellings
        wholes, scores = [a + b for a, b in zip(starts, rests, strict=True)], [0.0] * len(pairs)
        order = sorted(range(len(pairs)), key=lambda i: (-len(wholes[i]), wholes[i]))
        for places in (order[first : first + _CHUNK] for first in range(0, len(order), _CHUNK)):
            body = {"prompts": [wholes[i] for i in places], "tokens_to_generate": 0}
            reply = put(f"{url}/api", body | {"logprobs": True, "top_k": 1})
            for place, logprobs in zip(places, reply["logprobs"], strict=True):
                scores[place] = sum(logprobs[len(starts[place]) - 1 :])
        return scores

    return score


def contenders(name: str, device: torch.device, url: str) -> dict[str, Scorer]:
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    model = nf4fuse.load(name, dtype=torch.float32, device_map={"": device})
    found = {f"in process, {n}": harness(HFLM(model, tokenizer=name, batch_size=n)) for n in (1, 4)}
    options = {"base_url": f"{url}/v1/completions", "tokenizer_backend": "huggingface"}
    client = LocalCompletionsAPI(model=name, batch_size=_CHUNK, **options)
    return found | {"local-completions": harness(client), "Megatron's routes": megatron(url)}


def race(title: str, found: dict[str, Scorer], questions: int, rounds: int) -> list[results.Row]:
    names, rng = list(found), random.Random(title)
    seconds, worst = {name: list[float]() for name in names}, dict.fromkeys(names, 0.0)
    for turn in range(rounds):
        pairs, scores = task(rng, questions, *TASKS[title]), {}
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start = time.perf_counter()
            scores[name] = torch.tensor(found[name](pairs))
            seconds[name].append(time.perf_counter() - start)
        for name in names:
            worst[name] = max(worst[name], float((scores[name] - scores[names[0]]).abs().max()))
            if not worst[name] <= _CLOSE:
                raise ArithmeticError(f"{name} differs by {worst[name]} from {names[0]}")
    base, rows = min((seconds[name] for name in names[:2]), key=statistics.median), []
    print(f"\n{title:22}{'questions/s':>12}{'time':>8}{'worst':>10}")
    for name in names:
        rate = questions / statistics.median(seconds[name])
        ratio = statistics.median(a / b for a, b in zip(seconds[name], base, strict=True))
        print(f"  {name:20}{rate:12.2f}{ratio:7.2f}x{worst[name]:10.1e}", flush=True)
        rows.append({"task": title, "contender": name, "questions_per_second": rate})
        rows[-1] |= {"times_in_process": ratio, "worst": worst[name]}
    return rows


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=count, default=10, help="in a round; default: 10")
    parser.add_argument("--rounds", type=count, default=5, help="default: 5")
    args = command.parse(parser)
    device, machine = command.start(args, __doc__)
    with serving(args.model, device) as url:
        found = contenders(args.model, device, url)
        rows = [row for title in TASKS for row in race(title, found, args.questions, args.rounds)]
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
