"""Greedy and sampled decoding on the engine's logits, with the results of transformers' loop."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ...engine.paged.lockstep import Lockstep
from .generate_calls import Call
from .multinomial import draw

_log = logging.getLogger("nf4fuse.engine")


def decode(call: Call, rows: Lockstep, streamer: Any) -> Tensor:
    """The prompts with their new tokens, as [rows, width]."""
    sequences = call.input_ids
    is_finished = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    source: _Engine | _Forward = _Engine(call, rows)
    while True:
        tokens = source.next_tokens(sequences)
        if call.pad_id is not None:
            tokens = tokens.masked_fill(is_finished, call.pad_id)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        is_finished = is_finished | call.stopping_criteria(sequences, None)
        if streamer is not None:
            streamer.put(tokens.cpu())
        finished = is_finished.tolist()
        if all(finished):
            break
        if isinstance(source, _Engine) and (reason := source.advance(sequences, finished)):
            _log.info("model.generate: goes on with the model's forward, as %s", reason)
            source = _Forward(call, rows, sequences.shape[1] - 1)
    if streamer is not None:
        streamer.end()
    return sequences


class _Engine:
    def __init__(self, call: Call, rows: Lockstep) -> None:
        self._call = call
        self._rows = rows

    def next_tokens(self, sequences: Tensor) -> Tensor:
        if self._call.is_plain_greedy:
            return torch.tensor(self._rows.next_argmax(), device=sequences.device)
        return _pick(self._call, sequences, self._rows.next_logits())

    def advance(self, sequences: Tensor, finished: list[bool]) -> str | None:
        """Gives the rows their last tokens; or the reason why the engine cannot go on."""
        call = self._call
        if sequences.shape[1] - call.input_ids.shape[1] >= call.max_new_tokens:
            return "the rows are past the length that the engine planned for"
        if call.runs_foreign_code and self._rows.has_model_changed():
            return "the model has changed"
        self._rows.append(sequences[:, -1].tolist())
        if not call.steps_finished_rows:
            self._rows.finish(finished)
        return None


class _Forward:
    """Calls the model, on a transformers cache with the engine's keys and values so far."""

    def __init__(self, call: Call, rows: Lockstep, cached_tokens: int) -> None:
        self._call = call
        self._cache = DynamicCache(config=call.model.inner.config)
        rows.fill(self._cache, cached_tokens)

    def next_tokens(self, sequences: Tensor) -> Tensor:
        call = self._call
        places = torch.arange(sequences.shape[1], device=call.model.device)
        positions = places - call.paddings.to(call.model.device)
        mask = (positions >= 0).long()
        logits, self._cache = call.model.step(
            sequences[:, -1:], mask, positions[:, -1:], self._cache
        )
        return _pick(call, sequences, logits.to(torch.float32, copy=True))


def _pick(call: Call, sequences: Tensor, logits: Tensor) -> Tensor:
    """Each row's next token, after the call's logits processors.

    Finished rows are in the draw too, so that it takes the random numbers that stock's does.
    """
    scores = call.logits_processor(sequences, logits.to(sequences.device))
    if call.samples:
        return draw(scores.softmax(-1))
    tokens: Tensor = scores.argmax(-1)
    return tokens
