"""The log-probabilities of one batch of prompts."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..packing import pack
from .model import Model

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
    # No real token can see padding on its right, so this holds even for a model that has no mask.
    packed = pack(prompts, size, side="right")
    (batch,) = packed
    states, head = _states_and_head(model, batch.input_ids, batch.attention_mask)
    states = states[:, -batch.input_ids.shape[1] :]  # prompt tuning puts its own tokens in front
    scores = {}
    for row, index in enumerate(batch.indices):
        scores[index] = _score_row(prompts[index], states[row], head, model.vocabulary)
        if any(logprob != logprob for logprob in scores[index].logprobs):
            raise not_a_number(names[index])
    return [scores[index] for index in range(len(prompts))]


def not_a_number(name: str) -> FloatingPointError:
    return FloatingPointError(f"the model's logits for {name} are not finite; try a wider dtype")


def _score_row(
    tokens: list[int], states: Tensor, head: Callable[[Tensor], Tensor], vocabulary: int
) -> Score:
    score, chunk = Score(tokens, [], []), max(1, _CHUNK_LOGITS // vocabulary)
    for start in range(0, len(tokens) - 1, chunk):
        following = tokens[start + 1 : start + 1 + chunk]
        logits = head(states[None, start : start + len(following)])[0].float()
        targets = torch.tensor(following, device=logits.device)
        score.logprobs.extend(logits.log_softmax(1).gather(1, targets[:, None])[:, 0].tolist())
        score.is_greedy.extend((logits.argmax(1) == targets).tolist())
    return score


def _states_and_head(
    model: Model, ids: Tensor, mask: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """[rows, width, any], and the function that turns a run of one row into its logits."""
    kind = type(model.inner)
    is_listed = kind.__name__ in HEADS and kind.__module__.startswith("transformers.models.")
    if is_listed and not model.computes_own_logits:
        layer, softcap = model.inner.lm_head, getattr(model.config, HEADS[kind.__name__], None)

        def head(hidden: Tensor) -> Tensor:
            logits: Tensor = layer(hidden)
            return torch.tanh(logits / softcap) * softcap if softcap else logits

        states, last = _states_and_last_logits(model, ids, mask)
        # A hook or a wrapper, such as autocast's, may stand between the head and the caller.
        if len(states) == 1 and torch.equal(head(states[0][:, -1:]).to(last.device), last):
            return states[0], head
        model.computes_own_logits = True
    return model.read(ids, mask, last_only=False), lambda logits: logits


def _states_and_last_logits(model: Model, ids: Tensor, mask: Tensor) -> tuple[list[Tensor], Tensor]:
    """It calls the whole model, and not its decoder alone, so that adapters prepare the input."""
    states, thread = [], threading.get_ident()

    def keep(_module: Any, _inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            states.append(output[0])

    with model.inner.base_model.register_forward_hook(keep):
        return states, model.read(ids, mask, last_only=True)
