"""The log-probabilities of one batch of prompts."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...hf.multimodal import LANGUAGE_MODELS
from ...packing import pack
from .. import logprobs
from ..model import Model
from ..rows import Row
from ..transfer import wait

# Models whose logits are exactly their head on their decoder's output, with the setting that holds
# their softcap. Others may scale or mask the logits, so they get to compute their own.
HEADS = dict.fromkeys((
    "BloomForCausalLM", "FalconForCausalLM", "GPT2LMHeadModel", "GPTJForCausalLM",
    "GPTNeoXForCausalLM", "LlamaForCausalLM", "MistralForCausalLM", "MptForCausalLM",
    "Phi3ForCausalLM", "PhiForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM",
    "Ministral3ForCausalLM", "MixtralForCausalLM", "Olmo2ForCausalLM", "Olmo3ForCausalLM",
    "OlmoeForCausalLM", "Qwen3MoeForCausalLM", "SmolLM3ForCausalLM", *LANGUAGE_MODELS,
), "")  # fmt: skip
HEADS |= dict.fromkeys(("Gemma2ForCausalLM", "Gemma3ForCausalLM"), "final_logit_softcapping")
_DIVIDING = "GraniteForCausalLM"  # it divides them by `logits_scaling`
HEADS[_DIVIDING] = ""


def score_prompts(
    model: Model, rows: Sequence[Row], size: int | None
) -> Iterator[tuple[Row, Tensor]]:
    """Fills each row's `prompt_logprobs`, and yields it with the logits of any token to come."""
    (batch,) = pack([row.prompt for row in rows], size, side="right")
    states, head = _states_and_head(model, batch.input_ids)
    states = states[:, -batch.input_ids.shape[1] :]  # prompt tuning puts its own tokens in front
    chunk = max(1, logprobs.CHUNK_LOGITS // model.vocabulary)
    for slot, row in enumerate(rows[index] for index in batch.indices):
        row.prompt_logprobs, beyond = logprobs.Logprobs(), torch.empty(0, model.vocabulary)
        real = states[slot, None, : len(row.prompt) - (not row.max_new_tokens)]
        for start in range(0, real.shape[1], chunk):
            logits = head(real[:, start : start + chunk])[0]
            if following := row.prompt[start + 1 : start + 1 + chunk]:
                measured = logprobs.measure(logits[: len(following)], following, row.alternatives)
                wait(logits.device)
                row.prompt_logprobs.extend(measured)
            beyond = logits[len(following) :]
        yield row, beyond


def _states_and_head(model: Model, ids: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """[rows, width, any], and the function that turns a run of one row into its logits."""
    kind = type(model.inner)
    is_listed = kind.__name__ in HEADS and kind.__module__.startswith("transformers.models.")
    if is_listed and not model.computes_own_logits:
        layer, softcap = model.inner.lm_head, getattr(model.config, HEADS[kind.__name__], None)

        def head(hidden: Tensor) -> Tensor:
            logits: Tensor = layer(hidden)
            if kind.__name__ == _DIVIDING:
                logits = logits / model.config.logits_scaling
            return torch.tanh(logits / softcap) * softcap if softcap else logits

        states, last = _states_and_last_logits(model, ids)
        # A hook or a wrapper, such as autocast's, may stand between the head and the caller.
        if len(states) == 1 and torch.equal(head(states[0][:, -1:]).to(last.device), last):
            return states[0], head
        model.computes_own_logits = True
    return model.read(ids, last_only=False), lambda logits: logits


def _states_and_last_logits(model: Model, ids: Tensor) -> tuple[list[Tensor], Tensor]:
    """The decoder's outputs for those ids, and the logits of the last token.

    It calls the whole model, and not its decoder alone, so that adapters prepare the input.
    """
    states, thread = [], threading.get_ident()

    def keep(_module: Any, _inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            states.append(output[0])

    with model.inner.base_model.register_forward_hook(keep):
        return states, model.read(ids, last_only=True)
