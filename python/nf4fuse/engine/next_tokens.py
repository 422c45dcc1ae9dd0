"""Gives a step's rows their next tokens: all work on the device, one wait, and then the rest."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends import reference
from ..backends.reference.sampler import edited
from ..backends.sampler import NONE_ALLOWED, Draw
from ..checks import FLOAT_DTYPES
from .beams import Candidates
from .logprobs import Measured, measure
from .rows import Row
from .transfer import to_device, to_host, wait

Sample = Callable[[Sequence[Draw]], Tensor]


class Drafted(NamedTuple):
    row: Row
    draft: list[int]
    slots: range  # in the step's logits: of its last token, and of each guess


class StepOutput(NamedTuple):
    """What a step gives for the tokens that it wants."""

    logits: Tensor  # [slots, vocabulary]. Where no row `needs_logits`, they may be close bounds.
    tokens: Tensor  # of the draws that the step was given
    sample: Sample  # for further draws


class Turn:
    """One token for each of some rows. Its draws are known before their logits are."""

    def __init__(self, rows: Sequence[Row], slots: Iterable[int]) -> None:
        self._rows = rows
        self._slots = list(slots)
        self._drawing: dict[int, Row] = {}  # by their places among the rows
        self.draws: list[Draw] = []
        for place, (row, slot) in enumerate(zip(rows, self._slots, strict=True)):
            if row.is_live:
                with row.failing_alone():
                    self.draws.append(row.next_draw(slot))
                    self._drawing[place] = row

    @classmethod
    def of(cls, drafted: Sequence[Drafted], number: int = 0) -> "Turn":
        """The turn that follows that many guesses."""
        return cls([each.row for each in drafted], [each.slots[number] for each in drafted])

    def finish(self, logits: Tensor, tokens: Tensor) -> list[int]:
        """Gives the rows the tokens of their draws.

        Returns, for each row, the place of the one whose tokens it now continues. That is its
        own, except for beams.
        """
        rows = self._drawing
        measured = self._measure(logits, tokens)
        searches = [
            (places, self._candidates(places, logits))
            for places in _grouped(rows, lambda row: row.search)
        ]
        tokens = to_host(tokens)
        for row in rows.values():  # while a GPU works
            row.text.catch_up()
        wait(logits.device)

        for (place, row), token in zip(rows.items(), tokens.tolist(), strict=True):
            if token == NONE_ALLOWED:
                row.error = ValueError(f"the bans and the schema leave no token for {row.name}")
            elif token < 0:
                row.fail_as_not_finite()
            elif not row.search:
                with row.failing_alone():
                    if row.logprobs:
                        row.logprobs.extend(*measured[place])
                    row.add(token)
        sources = list(range(len(self._rows)))
        for places, candidates in searches:
            if not any(rows[place].error for place in places):
                with rows[places[0]].failing_alone():
                    parents = _advance_beams([rows[place] for place in places], candidates)
                    for place, parent in zip(places, parents, strict=False):
                        sources[place] = places[parent]
        return sources

    def _measure(self, logits: Tensor, tokens: Tensor) -> dict[int, tuple[Measured, slice]]:
        """The log-probabilities of the rows that want them, by their places."""
        measured: dict[int, tuple[Measured, slice]] = {}
        for places in _grouped(self._drawing, lambda row: row.logprobs and (row.alternatives,)):
            numbers = [number for number, place in enumerate(self._drawing) if place in places]
            drawn = _take(tokens, numbers).clamp(min=0)
            alternatives = self._rows[places[0]].alternatives
            found = measure(self._logits_of(places, logits), drawn, alternatives)
            measured |= {place: (found, slice(i, i + 1)) for i, place in enumerate(places)}
        return measured

    def _candidates(self, places: list[int], logits: Tensor) -> Candidates:
        rows = [self._rows[place] for place in places]
        assert rows[0].search
        logprobs = self._logits_of(places, logits).float().log_softmax(1)
        logprobs = edited(logprobs, [row.next_draw(slot) for slot, row in enumerate(rows)])
        beams = [row.tokens for row in rows]
        return rows[0].search.candidates(beams, logprobs, rows[0].params.end_ids)

    def _logits_of(self, places: list[int], logits: Tensor) -> Tensor:
        return _take(logits, [self._slots[place] for place in places])


def pick(rows: Sequence[Row], logits: Tensor) -> list[int]:
    """One `Turn`, on any model's logits of [rows or more, vocabulary]."""
    if logits.dtype not in FLOAT_DTYPES:
        logits = logits.float()
    backend = backends.find(None, logits)
    turn = Turn(rows, range(len(rows)))
    sample = reference.sample if isinstance(backend, str) else backend.sample
    return turn.finish(logits, sample(logits, turn.draws))


def pick_drafted(drafted: Sequence[Drafted], first: Turn, found: StepOutput) -> list[int]:
    """Finishes the first turn, and then more for as long as a row's draft had guessed its token."""
    sources = first.finish(found.logits, found.tokens)
    for number in itertools.count(1):
        drafted = [
            each
            for each in drafted
            if number <= len(each.draft)
            and each.row.is_live
            and each.row.last_token == each.draft[number - 1]
        ]
        if not drafted:
            break
        turn = Turn.of(drafted, number)
        turn.finish(found.logits, found.sample(turn.draws))
    return sources


def _grouped(rows: dict[int, Row], key: Callable[[Row], Hashable]) -> Iterable[list[int]]:
    """The places of the rows that share a key, for each key but None."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for place, row in rows.items():
        if (found := key(row)) is not None:
            groups[found].append(place)
    return groups.values()


def _take(tensor: Tensor, places: list[int]) -> Tensor:
    return tensor.index_select(0, to_device(torch.tensor(places, device="cpu"), tensor.device))


def _advance_beams(rows: Sequence[Row], candidates: Candidates) -> list[int]:
    first = rows[0]
    beams = [row.tokens for row in rows]
    assert first.search
    running = first.search.advance(
        beams, candidates, first.params.end_ids, first.params.max_new_tokens
    )
    running = list(itertools.islice(itertools.cycle(running), len(rows)))  # there may be fewer
    for row, (parent, token) in zip(rows, running, strict=False):
        row.tokens = [*beams[parent], token]
    for row in rows[len(running) :]:
        row.finish_reason = "stop"
    return [parent for parent, _ in running]
