"""Lays a batch out flat: only the tokens that are needed, and a shared start only once."""

from typing import NamedTuple

import numpy as np

from .batch import Batch, Document


class Flat(NamedTuple):
    ids: np.ndarray  # [tokens]
    positions: np.ndarray  # [tokens]
    places: np.ndarray  # [B, T]: each place's token, or -1 where it has none
    keys: list[np.ndarray]  # the tokens of each sequence, with any that it shares
    starts: list[int]  # of each sequence's own tokens, and the end of the last one's


def flatten(batch: Batch, shares: bool, keeps_all: bool, counts_from_zero: bool) -> Flat:
    """Lays out a batch that has no `why_not_flat`.

    Args:
        shares: whether documents that begin alike get the same tokens for that.
        keeps_all: otherwise a document ends where its last label is predicted.
        counts_from_zero: whether positions start at a row's first token, and not at its padding.
    """
    documents = batch.documents if keeps_all else _needed_parts(batch)
    contents = {}  # [tokens, 2]: the ids and their positions
    for document in documents:
        row, start, end = document
        positions = batch.positions[row, start:end] - (start if counts_from_zero else 0)
        contents[document] = np.stack([batch.ids[row, start:end], positions], 1)
    if shares:  # so that each has the most in common with the one before it
        documents = sorted(documents, key=lambda document: contents[document].tobytes())

    places = np.full(batch.ids.shape, -1)
    parts = []
    keys = []
    starts = [0]
    last_content = np.zeros((0, 2), int)
    last_tokens = np.zeros(0, int)
    for document in documents:
        content = contents[document]
        common = _common_length(content, last_content) if shares else 0
        own = starts[-1] + np.arange(len(content) - common)
        tokens = np.concatenate([last_tokens[:common], own])
        places[document.row, document.start : document.end] = tokens
        if len(own):
            parts.append(content[common:])
            keys.append(tokens)
            starts.append(starts[-1] + len(own))
        last_content = content
        last_tokens = tokens
    ids, positions = np.concatenate(parts).T.copy()
    return Flat(ids, positions, places, keys, starts)


def _needed_parts(batch: Batch) -> list[Document]:
    parts = []
    for row, start, end in batch.documents:
        (labelled,) = batch.is_labelled[row, start:end].nonzero()
        if len(labelled):
            parts.append(Document(row, start, start + int(labelled[-1]) + 1))
    return parts


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    (differences,) = (a[:length] != b[:length]).any(1).nonzero()
    return int(differences[0]) if len(differences) else length
