"""Beam search over one prompt. It finds what transformers' does with `early_stopping=False`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .transfer import to_device, to_host


class Beam(NamedTuple):
    score: float  # the summed log-probability / length ** penalty
    tokens: list[int]


class Candidates(NamedTuple):
    """The best continuations, on their way to the host: `transfer.wait` before reading them."""

    totals: Tensor
    parents: Tensor
    tokens: Tensor


class Search:
    def __init__(self, width: int, length_penalty: float) -> None:
        self._width = width
        self._penalty = length_penalty
        self.best: list[Beam] = []  # that have ended, the best first
        self._sums: dict[tuple[int, ...], float] = {(): 0.0}  # of the running beams

    def candidates(
        self, beams: Sequence[list[int]], logprobs: Tensor, end_ids: frozenset[int]
    ) -> Candidates:
        """The best continuations of the beams, from `logprobs` of [beams, vocabulary]."""
        # Equal beams count once. At the start they all are.
        places = list({tuple(beam): place for place, beam in enumerate(beams)}.values())
        sums = torch.tensor(
            [[self._sums[tuple(beams[place])]] for place in places], dtype=logprobs.dtype
        )
        sums, parents = (to_device(x, logprobs.device) for x in (sums, torch.tensor(places)))
        totals = (logprobs[parents] + sums).flatten()
        size = logprobs.shape[1]
        values, spots = totals.topk(min(self._width * (1 + len(end_ids)), len(totals)))
        return Candidates(*map(to_host, (values, parents[spots // size], spots % size)))

    def advance(
        self,
        beams: Sequence[list[int]],
        candidates: Candidates,
        end_ids: frozenset[int],
        limit: int,
    ) -> list[tuple[int, int]]:
        """The beams that go on, each as its parent's place in `beams` and its token; or none.

        `limit` is the most tokens of a beam.
        """
        running: list[tuple[int, int]] = []
        self._sums = {}
        length = len(beams[0]) + 1
        columns = (column.tolist() for column in candidates)
        for rank, (total, parent, token) in enumerate(zip(*columns, strict=True)):
            if total == -math.inf or len(running) == self._width:
                break
            tokens = [*beams[parent], token]
            if token not in end_ids and length < limit:
                running.append((parent, token))
                self._sums[tuple(tokens)] = total
            elif rank < self._width:
                self.best.append(Beam(self._score(total, length), tokens))
        self.best = sorted(self.best, key=lambda beam: -beam.score)[: self._width]
        if running and len(self.best) == self._width:
            has_hope = self._score(max(self._sums.values()), length) > self.best[-1].score
            return running if has_hope else []
        return running

    def _score(self, total: float, length: int) -> float:
        return float(total / length**self._penalty)
