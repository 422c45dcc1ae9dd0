"""The log-probabilities of one batch of prompts."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...hf.families.record import LogitTransform
from ...hf.families.registry import family_of, is_whole_model
from ...hf.multimodal import LANGUAGE_MODELS
from ...packing import pack
from .. import logprobs
from ..model import Model
from ..rows import Row
from ..transfer import wait


def score_prompts(
    model: Model, rows: Sequence[Row], size: int | None
) -> Iterator[tuple[Row, Tensor]]:
    """Fills each row's `prompt_logprobs`, and yields it with the logits of any token to come."""
    (batch,) = pack([row.prompt for row in rows], size, side="right")
    states, head = _states_and_head(model, batch.input_ids)
    states = states[:, -batch.input_ids.shape[1] :]  # prompt tuning puts its own tokens in front
    chunk = max(1, logprobs.CHUNK_LOGITS // model.vocabulary)
    for slot, row in enumerate(rows[index] for index in batch.indices):
        row.prompt_logprobs = logprobs.Logprobs()
        beyond = torch.empty(0, model.vocabulary)
        real = states[slot, None, : len(row.prompt) - (not row.params.max_new_tokens)]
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
    transform = logit_transform(model.inner)
    if transform is not None and not model.computes_own_logits:
        layer = model.inner.get_output_embeddings()
        divisor, softcap = transform

        def head(hidden: Tensor) -> Tensor:
            logits: Tensor = layer(hidden)
            if divisor != 1:
                logits = logits / divisor
            return torch.tanh(logits / softcap) * softcap if softcap else logits

        states, last = _states_and_last_logits(model, ids)
        # A hook or a wrapper, such as autocast's, may stand between the head and the caller.
        # And Gemma 4's last blocks skip the tokens whose logits are not asked for.
        is_whole = len(states) == 1 and states[0].shape[1] >= ids.shape[1]
        if is_whole and torch.equal(head(states[0][:, -1:]).to(last.device), last):
            return states[0], head
        model.computes_own_logits = True
    return model.prefill(ids, last_only=False), lambda logits: logits


def logit_transform(model: Any) -> LogitTransform | None:
    """What follows the head, if the logits are known to be just that on the decoder's output."""
    kind = type(model)
    if not kind.__module__.startswith("transformers.models."):
        return None
    if kind.__name__ in (*LANGUAGE_MODELS, "GPT2LMHeadModel"):
        return LogitTransform()
    family = family_of(kind)
    return (
        family.logits(model.config.get_text_config()) if family and is_whole_model(kind) else None
    )


def _states_and_last_logits(model: Model, ids: Tensor) -> tuple[list[Tensor], Tensor]:
    """The decoder's outputs for those ids, and the logits of the last token.

    It calls the whole model, and not its decoder alone, so that adapters prepare the input.
    """
    states = []
    thread = threading.get_ident()

    def keep(_module: Any, _inputs: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            states.append(output[0])

    with model.inner.base_model.register_forward_hook(keep):
        return states, model.prefill(ids, last_only=True)
