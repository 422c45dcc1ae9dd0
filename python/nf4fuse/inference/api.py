"""`score` and `generate`: they check every prompt, and then run batch after batch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..errors import positive_int
from ..packing.prompts import Prompt, as_list
from .batcher import Batcher
from .decoding import steps
from .model import Model
from .rows import Row
from .sampling import Sampler, Sampling, checked_seed
from .scores import Score, score_batch
from .text import Text, checked_stops

Result = TypeVar("Result")


@dataclass(frozen=True)
class Completion:
    """The new tokens only. They include an end token or a stop string; the text does not."""

    text: str
    tokens: list[int]
    finish_reason: str  # "stop" or "length"


def score(
    model: Any,
    tokenizer: Any,
    prompts: Iterable[Prompt],
    *,
    micro_batch_size: int | None = None,
    token_budget: int | None = None,
    max_length: int | None = None,
) -> list[Score]:
    """Each prompt's `.tokens`, and the `.logprobs` and `.is_greedy` of those after the first.

    Args:
        model: any causal model from transformers, patched or not.
        tokenizer: may be None, if the prompts are ids.
        micro_batch_size: the model always sees exactly this many rows.
        token_budget: the most rows x width in a batch. Without a size, there are no fillers.
        max_length: replaces the model's context length as the limit of a prompt.
    """
    batcher = Batcher(Model(model, max_length), tokenizer, micro_batch_size, token_budget, 0)

    def run(batch: list[list[int]], indices: list[int]) -> list[Score]:
        return score_batch(batcher.model, batch, [*map(_name, indices)], batcher.size)

    return _run_all(batcher, prompts, run)


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Iterable[Prompt],
    *,
    micro_batch_size: int | None = None,
    token_budget: int | None = None,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    max_length: int | None = None,
) -> list[Completion]:
    """Each prompt's continuation: its `.text`, `.tokens` and `.finish_reason`.

    The arguments of `score` mean the same, with a row's new tokens counted in.

    Args:
        temperature: 0 is greedy.
        stop: strings that end a completion.
        seed: with a prompt's index, it fixes that prompt's random stream. None takes one from
            torch's generator.
    """
    count = positive_int("max_new_tokens", max_new_tokens)
    sampling, stops = Sampling.checked(temperature, top_k, top_p), checked_stops(stop)
    if stops and tokenizer is None:
        raise TypeError("stop strings need a tokenizer")
    if seed is None:
        seed = 0 if sampling.is_greedy else int(torch.randint(2**62, (), device="cpu"))
    seed = checked_seed(seed)
    batcher = Batcher(Model(model, max_length), tokenizer, micro_batch_size, token_budget, count)

    def run(batch: list[list[int]], indices: list[int]) -> list[Completion]:
        rows = [
            new_row(batcher, _name(index), prompt, Sampler(sampling, seed, index), stops)
            for prompt, index in zip(batch, indices, strict=True)
        ]
        for _ in steps(batcher.model, rows, batcher.size):
            pass
        return [Completion(row.text.whole, row.tokens, row.finish_reason) for row in rows]

    return _run_all(batcher, prompts, run)


def new_row(
    batcher: Batcher, name: str, prompt: list[int], sampler: Sampler, stops: Sequence[str]
) -> Row:
    text = Text(batcher.tokenizer, prompt, stops)
    return Row(name, prompt, batcher.new_tokens, batcher.model.end_ids, sampler, text)


def _name(index: int) -> str:
    return f"prompt {index}"


def _run_all(
    batcher: Batcher,
    prompts: Iterable[Prompt],
    run: Callable[[list[list[int]], list[int]], list[Result]],
) -> list[Result]:
    ids = [batcher.read(_name(i), prompt) for i, prompt in enumerate(as_list("prompts", prompts))]
    results: dict[int, Result] = {}
    with batcher.model.evaluating():
        for indices in batcher.plan(ids):
            results.update(zip(indices, run([ids[i] for i in indices], indices), strict=True))
    return [results[index] for index in range(len(ids))]
