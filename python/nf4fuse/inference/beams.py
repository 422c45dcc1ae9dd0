"""Beam search over one prompt. It finds what transformers' does with `early_stopping=False`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Beam(NamedTuple):
    score: float  # the summed log-probability / length ** penalty
    tokens: list[int]


class Search:
    def __init__(self, width: int, length_penalty: float) -> None:
        self._width, self._penalty = width, length_penalty
        self.best: list[Beam] = []  # that have ended, the best first
        self._sums: dict[tuple[int, ...], float] = {(): 0.0}  # of the running beams

    def advance(
        self, beams: Sequence[list[int]], logprobs: Tensor, end_ids: frozenset[int], limit: int
    ) -> list[tuple[int, int]]:
        """The beams that go on, each as its parent's place in `beams` and its token; or none.

        `logprobs` is [beams, vocabulary], and `limit` the most tokens of a beam.
        """
        # Equal beams count once. At the start they all are.
        places = list({tuple(beam): place for place, beam in enumerate(beams)}.values())
        sums = logprobs.new_tensor([[self._sums[tuple(beams[place])]] for place in places])
        totals, length = (logprobs[places] + sums).flatten(), len(beams[0]) + 1
        values, spots = totals.topk(min(self._width * (1 + len(end_ids)), len(totals)))
        running, self._sums = list[tuple[int, int]](), {}
        for rank, (total, spot) in enumerate(zip(values.tolist(), spots.tolist(), strict=True)):
            if total == -math.inf or len(running) == self._width:
                break
            parent, token = places[spot // logprobs.shape[1]], spot % logprobs.shape[1]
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
