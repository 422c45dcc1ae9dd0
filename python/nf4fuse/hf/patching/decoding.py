"""Greedy and sampled decoding on the engine's logits, with the results of transformers' loop."""

from typing import Any

import torch
from torch import Tensor

from ...engine.paged.lockstep import Lockstep
from .generate_calls import Call
from .multinomial import draw


def decode(call: Call, rows: Lockstep, streamer: Any) -> Tensor:
    """The prompts with their new tokens, as [rows, width]."""
    sequences = call.input_ids
    is_finished = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    finished = [False] * len(sequences)  # the same, on the host
    while not all(finished):
        if call.is_plain_greedy:
            tokens = torch.tensor(rows.next_argmax(), device=sequences.device)
        else:
            tokens = _pick(call, sequences, rows.next_logits())
            rows.append(tokens.tolist())
        if call.pad_id is not None and any(finished):
            tokens = tokens.masked_fill(is_finished, call.pad_id)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        is_finished = is_finished | call.stopping_criteria(sequences, None)
        if streamer is not None:
            streamer.put(tokens.cpu())
        finished = is_finished.tolist()
        if call.pad_id is not None:  # or else a finished row goes on with the others
            rows.finish(finished)
    if streamer is not None:
        streamer.end()
    return sequences


def _pick(call: Call, sequences: Tensor, logits: Tensor) -> Tensor:
    """Finished rows are in the draw too, so that it takes the random numbers that stock's does."""
    scores = call.logits_processor(sequences, logits.to(sequences.device))
    if call.samples:
        return draw(scores.softmax(-1))
    tokens: Tensor = scores.argmax(-1)
    return tokens
