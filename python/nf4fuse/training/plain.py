"""Scores labels by calling the model, which may be any causal one."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.model import Model
from .batch import Batch
from .scores import Request, Scores, read_scores


def score_plainly(model: Model, batch: Batch, request: Request) -> Scores:
    """Scores the batch's labels from the model's own logits. There must be at least one."""
    inputs: dict[str, Any] = {
        "input_ids": batch.input_ids,
        "attention_mask": batch.attention_mask,
        "position_ids": batch.position_ids,
    }
    rows, places = batch.is_labelled.nonzero()
    if batch.is_packed:  # many models would let its documents see each other
        inputs, rows, places = _unpacked(batch)
    names = inspect.signature(type(model.inner).forward).parameters
    given = {
        name: x.to(model.device) for name, x in inputs.items() if x is not None and name in names
    }
    width = given["input_ids"].shape[1]
    if "logits_to_keep" in names:
        given["logits_to_keep"] = width - int(places.min())
    if "use_cache" in names:
        given["use_cache"] = False
    logits = model.module(**given).logits
    # They count from the end, since prompt tuning puts tokens of its own first.
    indices = (torch.from_numpy(each).to(logits.device) for each in (rows, places - width))
    labels = torch.from_numpy(batch.targets[batch.is_labelled]).to(logits.device)
    return read_scores(logits[tuple(indices)], labels, request)[0]


def _unpacked(batch: Batch) -> tuple[dict[str, Tensor], np.ndarray, np.ndarray]:
    """A row for each document, padded on the right; and the row and the place of each label."""
    lengths = np.array([each.end - each.start for each in batch.documents])
    is_real = np.arange(lengths.max()) < lengths[:, None]

    def by_document(array: np.ndarray) -> np.ndarray:
        padded = np.zeros(is_real.shape, array.dtype)
        padded[is_real] = array.ravel()
        return padded

    arrays = {
        "input_ids": by_document(batch.ids),
        "attention_mask": is_real.astype(np.int64),
        "position_ids": by_document(batch.positions),
    }
    rows, places = by_document(batch.is_labelled).nonzero()
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, rows, places
