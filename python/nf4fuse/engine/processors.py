"""Changes a step's logits before tokens are picked: biases, penalties, bans and schemas.

Each but the last touches few tokens, so it is one indexed op for all rows together.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .rows import Row
from .transfer import to_device


def processed(rows: Mapping[int, Row], logits: Tensor) -> Tensor:
    """Applies the rows' biases, penalties and schemas.

    `logits` is [slots, vocabulary], and stays as it is. `rows` are by their slots.
    """
    if not (rows := {slot: row for slot, row in rows.items() if row.has_processors}):
        return logits
    wide = torch.promote_types(logits.dtype, torch.float32)
    scores = logits.to(wide, copy=True, memory_format=torch.contiguous_format)
    _add_biases(rows, scores)
    _penalize(rows, scores)
    _ban(rows, scores)
    for slot, row in rows.items():
        if row.params.grammar:
            with row.failing_alone():
                is_refused = ~row.sampler.matcher.allowed(row.params.end_ids)
                scores[slot].masked_fill_(_joined([is_refused], scores), -torch.inf)
    return scores


def _add_biases(rows: Mapping[int, Row], scores: Tensor) -> None:
    biases = {slot: bias for slot, row in rows.items() if (bias := row.params.logit_bias)}
    if biases:
        places = _places({slot: bias.ids for slot, bias in biases.items()}, scores)
        scores.view(-1)[places] += _joined([bias.values for bias in biases.values()], scores)


def _penalize(rows: Mapping[int, Row], scores: Tensor) -> None:
    """Applies transformers' repetition penalty, and then OpenAI's two."""
    samplers = {slot: row.sampler for slot, row in rows.items() if row.params.penalizes}
    if not samplers:
        return
    seen = {slot: sampler.seen(rows[slot].prompt) for slot, sampler in samplers.items()}
    places = _places({slot: np.array(each.ids) for slot, each in seen.items()}, scores)
    penalties = np.array([each.params.repetition_penalty for each in samplers.values()], "f")
    factors = _joined([penalties.repeat([len(each.ids) for each in seen.values()])], scores)
    offsets = _joined([np.array(each.offsets) for each in seen.values()], scores)
    own = scores.view(-1).index_select(0, places)
    scores.view(-1).index_copy_(0, places, (own * factors).where(own < 0, own / factors) - offsets)


def _ban(rows: Mapping[int, Row], scores: Tensor) -> None:
    if banned := {slot: ids for slot, row in rows.items() if len(ids := row.banned)}:
        # A config may list end tokens that the head lacks.
        known = {slot: ids[(ids >= 0) & (ids < scores.shape[1])] for slot, ids in banned.items()}
        scores.view(-1).index_fill_(0, _places(known, scores), -torch.inf)


def _places(ids: Mapping[int, np.ndarray], scores: Tensor) -> Tensor:
    """The places of each slot's tokens in the flattened scores."""
    size = scores.shape[1]
    return _joined([own + slot * size for slot, own in ids.items()], scores)


def _joined(arrays: Sequence[np.ndarray], like: Tensor) -> Tensor:
    return to_device(torch.from_numpy(np.concatenate(arrays)), like.device)
