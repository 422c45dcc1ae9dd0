"""The log-probabilities of one batch of prompts."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..packing import pack
from .model import Model
from .odds import Odds, not_a_number

_CHUNK_LOGITS = 2**23  # 32 MB in float32

# Models whose logits are exactly their head on their decoder's output, with the setting that holds
# their softcap. Others may scale or mask the logits, so they get to compute their own.
HEADS = dict.fromkeys((
    "BloomForCausalLM", "FalconForCausalLM", "GPT2LMHeadModel", "GPTJForCausalLM",
    "GPTNeoXForCausalLM", "LlamaForCausalLM", "MistralForCausalLM", "MptForCausalLM",
    "Phi3ForCausalLM", "PhiForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM",
), "")  # fmt: skip
HEADS |= dict.fromkeys(("Gemma2ForCausalLM", "Gemma3ForCausalLM"), "final_logit_softcapping")


@dataclass(frozen=True)
class Score:
    """`logprobs` and `is_greedy` have an entry for each of the prompt's tokens after the first."""

    tokens: list[int]
    logprobs: list[float]
    is_greedy: list[bool]


@torch.no_grad()
def score_batch(
    model: Model, prompts: Sequence[list[int]], names: Sequence[str], size: int | None
) -> list[Score]:
    odds = [Odds() for _ in prompts]
    for index, _ in read_odds(model, prompts, odds, size, with_next=False):
        if odds[index].has_nan:
            raise not_a_number(names[index])
    return [Score(p, each.logprobs, each.is_greedy) for p, each in zip(prompts, odds, strict=True)]


def read_odds(
    model: Model,
    prompts: Sequence[list[int]],
    odds: Sequence[Odds],
    size: int | None,
    with_next: bool,
) -> Iterator[tuple[int, Tensor]]:
    """Fills each prompt's odds, and yields its index and [`with_next`, vocabulary] more logits."""
    (batch,) = pack(prompts, size, side="right")
    states, head = _states_and_head(model, batch.input_ids)
    states = states[:, -batch.input_ids.shape[1] :]  # prompt tuning puts its own tokens in front
    chunk = max(1, _CHUNK_LOGITS // model.vocabulary)
    for row, index in enumerate(batch.indices):
        tokens, beyond = prompts[index], torch.empty(0, model.vocabulary)
        real = states[row, None, : len(tokens) - 1 + with_next]
        for start in range(0, real.shape[1], chunk):
            logits = head(real[:, start : start + chunk])[0]
            if following := tokens[start + 1 : start + 1 + chunk]:
                odds[index].extend(logits[: len(following)], following)
            beyond = logits[len(following) :]
        yield index, beyond


def _states_and_head(model: Model, ids: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """[rows, width, any], and the function that turns a run of one row into its logits."""
    kind = type(model.inner)
    is_listed = kind.__name__ in HEADS and kind.__module__.startswith("transformers.models.")
    if is_listed and not model.computes_own_logits:
        layer, softcap = model.inner.lm_head, getattr(model.config, HEADS[kind.__name__], None)

        def head(hidden: Tensor) -> Tensor:
            logits: Tensor = layer(hidden)
            return torch.tanh(logits / softcap) * softcap if softcap else logits

        states, last = _states_and_last_logits(model, ids)
        # A hook or a wrapper, such as autocast's, may stand between the head and the caller.
        if len(states) == 1 and torch.equal(head(states[0][:, -1:]).to(last.device), last):
            return states[0], head
        model.computes_own_logits = True
    return model.read(ids, last_only=False), lambda logits: logits


def _states_and_last_logits(model: Model, ids: Tensor) -> tuple[list[Tensor], Tensor]:
    """It calls the whole model, and not its decoder alone, so that adapters prepare the input."""
    states, thread = [], threading.get_ident()

    def keep(_module: Any, _inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            states.append(output[0])

    with model.inner.base_model.register_forward_hook(keep):
        return states, model.read(ids, last_only=True)
