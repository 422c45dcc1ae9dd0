"""`score` and `generate`: they check every prompt, and then hand them to the scheduler."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..checks import positive_int
from ..packing.prompts import Prompt, as_list, check_tokenizer
from .choice import open_runner
from .draft_model import checked_draft_model
from .generation_config import with_generation_config
from .grammar import Grammar, checked_schema
from .model import Model
from .params import Params, checked_count
from .prompts import PromptReader
from .rank_zero import refusing_on_all_ranks, run_on_rank_zero
from .rows import Row
from .runner import Limits
from .scheduler import Scheduler
from .text import checked_stops


@dataclass(frozen=True)
class Score:
    """`logprobs` and `is_greedy` have an entry for each of the prompt's tokens after the first."""

    tokens: list[int]
    logprobs: list[float]
    is_greedy: list[bool]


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
    max_cache_bytes: int | None = None,
) -> list[Score]:
    """Each prompt's `.tokens`, and the `.logprobs` and `.is_greedy` of those after the first.

    Args:
        model: any causal model from transformers, patched or not.
        tokenizer: may be None, if the prompts are ids.
        micro_batch_size: the most rows in a step. Whatever can see them sees exactly this many.
        token_budget: the most tokens of the running rows, with any padding.
        max_length: replaces the model's context length as the limit of a prompt.
        max_cache_bytes: the most memory for keys and values.
    """
    with refusing_on_all_ranks(model):
        limits = Limits.checked(micro_batch_size, token_budget, max_cache_bytes)
        wrapped = Model(model, max_length)
        listed = as_list("prompts", prompts)

    def run() -> list[Score]:
        return list(map(score_of, _run(wrapped, tokenizer, listed, limits, 0, {})))

    return run_on_rank_zero(wrapped, listed, {"the call": "score", **limits._asdict()}, Score, run)


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Iterable[Prompt],
    *,
    micro_batch_size: int | None = None,
    token_budget: int | None = None,
    max_new_tokens: int = 64,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    json_schema: dict[str, Any] | str | None = None,
    generation_config: bool = False,
    stop: str | Sequence[str] = (),
    seed: int | None = None,
    max_length: int | None = None,
    max_cache_bytes: int | None = None,
    draft_tokens: int | None = None,
    draft_model: Any = None,
) -> list[Completion]:
    """Each prompt's continuation: its `.text`, `.tokens` and `.finish_reason`.

    The arguments of `score` mean the same, with a row's new tokens counted in.

    Args:
        temperature: 0 is greedy, and so is None. The other sampling settings are off at None.
        min_p, repetition_penalty: as in transformers.
        presence_penalty, frequency_penalty: as at OpenAI, from -2 to 2.
        json_schema: a dict or its JSON. Each text is then a value that it accepts, unless it is cut
            short. It needs the `schema` extra.
        generation_config: the sampling settings that are left out come from the model's own.
        stop: strings that end a completion.
        seed: with a prompt's index, it fixes that prompt's noise. None takes one from
            torch's generator.
        draft_tokens: the most tokens that a row guesses ahead in a step, to save time. 0 is off.
            None adapts, but on a GPU it is off unless there is a draft model.
        draft_model: a small model from `load`, with the same tokenizer. It guesses ahead, which
            changes no token on a CPU, and none but near ties on a GPU.
    """
    options = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
    }
    with refusing_on_all_ranks(model):
        count = positive_int("max_new_tokens", max_new_tokens)
        stops = checked_stops(stop)
        if stops and tokenizer is None:
            raise TypeError("stop strings need a tokenizer")
        wrapped = Model(model, max_length)
        fields = _sampling(wrapped, tokenizer, options, generation_config, json_schema)
        settings = {"the call": "generate", "max_new_tokens": count, "stop": sorted(stops)}
        settings |= options | {"json_schema": json_schema, "seed": seed}
        settings["generation_config"] = generation_config
        is_greedy = Params(**fields).is_greedy
        if seed is None:
            seed = 0 if is_greedy else int(torch.randint(2**62, (), device="cpu"))
        fields |= {"seed": checked_count("seed", seed), "stops": stops}
        limits = Limits.checked(micro_batch_size, token_budget, max_cache_bytes, draft_tokens)
        draft = None
        if draft_model is not None:
            draft = checked_draft_model(draft_model, tokenizer, wrapped)
        listed = as_list("prompts", prompts)

    def run() -> list[Completion]:
        with draft.evaluating() if draft else nullcontext():
            rows = _run(wrapped, tokenizer, listed, limits, count, fields, draft)
        return list(map(completion_of, rows))

    return run_on_rank_zero(wrapped, listed, settings | limits._asdict(), Completion, run)


def score_of(row: Row) -> Score:
    return Score(row.prompt, row.prompt_logprobs.values, row.prompt_logprobs.is_greedy)


def completion_of(row: Row) -> Completion:
    row.text.catch_up()
    return Completion(row.text.whole, row.tokens, row.finish_reason)


def _sampling(
    model: Model, tokenizer: Any, options: dict[str, Any], generation_config: Any, json_schema: Any
) -> dict[str, Any]:
    """The fields of Params that say how tokens are picked."""
    if not isinstance(generation_config, bool):
        raise TypeError(f"generation_config must be a bool, got {type(generation_config).__name__}")
    given = {name: value for name, value in options.items() if value is not None}
    if generation_config:
        given = with_generation_config(model, given)
    if json_schema is None:
        return given
    check_tokenizer(tokenizer)
    schema = checked_schema("json_schema", json_schema)
    return given | {"grammar": Grammar("json_schema", schema, tokenizer, model.vocabulary)}


def _name(index: int) -> str:
    return f"prompt {index}"


def _run(
    model: Model,
    tokenizer: Any,
    prompts: list[Prompt],
    limits: Limits,
    new_tokens: int,
    fields: dict[str, Any],
    draft: Model | None = None,
) -> list[Row]:
    """The finished rows, in the order of the prompts. `fields` are those of their Params."""
    with model.evaluating(), open_runner(model, limits, draft) as runner:
        reader = PromptReader(runner, tokenizer, new_tokens)
        params = reader.params(**fields)
        ids = [reader.read(_name(index), prompt) for index, prompt in enumerate(prompts)]
        rows = [reader.row(_name(index), prompt, params, index) for index, prompt in enumerate(ids)]
        for row in rows:
            row.text.let_lag()
        scheduler = Scheduler(runner)
        batches = reader.plan(ids)
        if new_tokens or not runner.pads:  # else nothing refills, and the packer pads the least
            batches = [[index for batch in batches for index in batch]]
        for batch in batches:
            for _ in scheduler.run(rows[index] for index in batch):
                pass
    return rows
