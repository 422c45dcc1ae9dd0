"""A training batch, checked, and its documents."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor
from ..engine.model import Model

NO_LABEL = -100


class Document(NamedTuple):
    """A run of one row's places, whose tokens attend to each other alone."""

    row: int
    start: int
    end: int


class Batch:
    """The arguments of `token_logprobs`. Its arrays are [B, T], on the host."""

    def __init__(
        self,
        model: Model,
        input_ids: Tensor,
        labels: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
    ) -> None:
        check_tensor("input_ids", input_ids, INDEX_DTYPES)
        if input_ids.ndim != 2 or not input_ids.shape[1]:
            found = tuple(input_ids.shape)
            raise ValueError(f"input_ids must have shape [rows, tokens], with a token, got {found}")
        shape = input_ids.shape
        self.input_ids = input_ids
        self.attention_mask = attention_mask
        self.position_ids = position_ids
        self.ids = input_ids.numpy(force=True)
        # What each place predicts.
        self.targets = np.full(shape, NO_LABEL)
        self.targets[:, :-1] = _read("labels", labels, shape)[:, 1:]
        self.is_labelled = self.targets != NO_LABEL
        self.is_real = np.ones(shape, bool)
        if attention_mask is not None:
            self.is_real = _read_mask(attention_mask, shape)
        self.positions = np.broadcast_to(np.arange(shape[1]), shape)
        if position_ids is not None:
            given = _read("position_ids", position_ids, shape, (1, shape[1]))
            self.positions = np.broadcast_to(given, shape)

        _check_range("input_ids", self.ids, len(model.inner.get_input_embeddings().weight))
        as_given = np.roll(np.where(self.is_labelled, self.targets, 0), 1, 1)
        _check_range("labels", as_given, _head_width(model), f", or {NO_LABEL}")

    @functools.cached_property
    def documents(self) -> list[Document]:
        """The documents of all rows.

        As in transformers, a jump in the positions starts a new one, unless there is a mask.
        """
        documents = []
        for row, is_real in enumerate(self.is_real):
            (places,) = is_real.nonzero()
            if not len(places):
                continue
            edges = [places[0], places[-1] + 1]
            if self.attention_mask is None:
                edges[1:1] = 1 + (np.diff(self.positions[row]) != 1).nonzero()[0]
            documents += [Document(row, int(a), int(b)) for a, b in itertools.pairwise(edges)]
        return documents

    @property
    def is_packed(self) -> bool:
        return self.attention_mask is None and len(self.documents) > len(self.ids)

    def why_not_flat(self) -> str | None:
        """None if its labels' values depend on nothing but its documents' tokens."""
        if (self.is_labelled & ~self.is_real).any():
            row, place = np.argwhere(self.is_labelled & ~self.is_real)[0]
            return f"a label follows padding, as labels[{row}, {place + 1}] does"
        if sum([each.end - each.start for each in self.documents]) != self.is_real.sum():
            return "attention_mask has a hole within a row"
        return None

    def spread(self, values: Tensor) -> Tensor:
        """From a value for each label to [B, T - 1], with zeros elsewhere."""
        (places,) = self.is_labelled[:, :-1].ravel().nonzero()
        B, T = self.ids.shape
        index = torch.from_numpy(places).to(values.device)
        return values.new_zeros(B * (T - 1)).index_copy(0, index, values).view(B, T - 1)


def _read(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> np.ndarray:
    check_tensor(name, tensor, INDEX_DTYPES)
    _check_shape(name, tensor, shapes)
    return tensor.numpy(force=True)


def _read_mask(mask: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    check_tensor("attention_mask", mask, (*INDEX_DTYPES, *FLOAT_DTYPES, torch.bool, torch.uint8))
    _check_shape("attention_mask", mask, [shape])
    is_real = mask != 0
    if (others := mask[is_real & (mask != 1)]).numel():
        raise ValueError(f"attention_mask must hold 0 and 1, got {others[0].item()}")
    return is_real.numpy(force=True)


def _check_shape(name: str, tensor: Tensor, shapes: Sequence[tuple[int, ...]]) -> None:
    if tensor.shape not in shapes:
        found = tuple(tensor.shape)
        raise ValueError(
            f"{name} must have the shape of input_ids, {tuple(shapes[0])}, got {found}"
        )


def _check_range(name: str, ids: np.ndarray, end: int, other: str = "") -> None:
    if len(wrong := np.argwhere((ids < 0) | (ids >= end))):
        row, place = wrong[0]
        found = f"{ids[row, place]} at [{row}, {place}]"
        raise ValueError(f"{name} must be from 0 to {end - 1}{other}, got {found}")


def _head_width(model: Model) -> int:
    width: int = getattr(model.inner.get_output_embeddings(), "out_features", model.vocabulary)
    return width
