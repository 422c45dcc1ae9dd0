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
        logits = head(states[start : start + len(following)]).float()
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
    # A compiled model may skip a new hook, and a hook on the model may change its logits.
    is_compiled = hasattr(model.module, "_orig_mod") or model.inner._compiled_call_impl
    if not is_listed or is_compiled or model.inner._forward_hooks:
        return model.read(ids, mask, last_only=False), lambda logits: logits

    # The whole model is called, and not its decoder alone, so that every wrapper has its effect.
    states, thread = [], threading.get_ident()

    def keep(_module: Any, _inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            states.append(output[0])

    with model.inner.base_model.register_forward_hook(keep):
        model.read(ids, mask, last_only=True)
    layer, softcap = model.inner.lm_head, getattr(model.config, HEADS[kind.__name__], None)

    def head(hidden: Tensor) -> Tensor:
        logits: Tensor = layer(hidden[None])[0]
        return torch.tanh(logits / softcap) * softcap if softcap else logits

    return states[0], head
