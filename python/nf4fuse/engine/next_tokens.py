"""Gives a step's rows their next tokens: all work on the device, one wait, and then the rest."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .beams import Candidates
from .logprobs import Measured, measure
from .processors import processed
from .rows import Row
from .sampler import draw
from .transfer import to_device, to_host, wait

LOGITS_A_DRAW = 2**18, 2**24  # on a CPU they should stay in its cache; a GPU wants few launches


class Drafted(NamedTuple):
    row: Row
    draft: list[int]
    slots: range  # in the step's logits: of its last token, and of each guess


def pick(rows: Sequence[Row], logits: Tensor) -> list[int]:
    """Gives each live row a token from its slot of `logits`, which is [rows or more, vocabulary].

    Returns, for each row, the slot whose past it now continues. That is its own, except for beams.
    """
    live = {slot: row for slot, row in enumerate(rows) if row.is_live}
    if (scores := processed(live, logits)) is logits:
        largest, tokens = logits.max(1)
    else:  # a ban could hide a logit that is not finite
        largest = logits.amax(1)
        tokens = scores.max(1).indices
    _sample(live, scores, tokens)
    measured: dict[int, tuple[Measured, slice]] = {}
    for slots in _grouped(live, lambda row: row.logprobs and (row.alternatives,)):
        found = measure(_take(logits, slots), _take(tokens, slots), live[slots[0]].alternatives)
        measured |= {slot: (found, slice(i, i + 1)) for i, slot in enumerate(slots)}
    searches = [
        (slots, _candidates([live[slot] for slot in slots], _take(logits, slots)))
        for slots in _grouped(live, lambda row: row.search)
    ]
    largest = to_host(largest)
    tokens = to_host(tokens)
    for row in live.values():  # while a GPU works
        row.text.catch_up()
    wait(logits.device)

    peaks = largest.tolist()
    picked = tokens.tolist()
    sources = list(range(len(rows)))
    for slot, row in live.items():
        if not math.isfinite(peaks[slot]):
            row.fail_as_not_finite()
        elif not (row.search or row.error):
            with row.failing_alone():
                if row.logprobs:
                    row.logprobs.extend(*measured[slot])
                row.add(picked[slot])
    for slots, candidates in searches:
        if not any(live[slot].error for slot in slots):
            with live[slots[0]].failing_alone():
                parents = _advance_beams([live[slot] for slot in slots], candidates)
                for slot, parent in zip(slots, parents, strict=False):
                    sources[slot] = slots[parent]
    return sources


def pick_drafted(drafted: Sequence[Drafted], found: Tensor | list[int]) -> list[int]:
    """As `pick`, and then more tokens for as long as a row's draft had guessed the last one.

    `found` has the step's logits, or just the likeliest token of each row of them.
    """
    sources = _pick_turn(drafted, 0, found)
    for turn in itertools.count(1):
        drafted = [
            each
            for each in drafted
            if turn <= len(each.draft)
            and each.row.is_live
            and each.row.last_token == each.draft[turn - 1]
        ]
        if not drafted:
            break
        _pick_turn(drafted, turn, found)
    return sources


def _pick_turn(drafted: Sequence[Drafted], turn: int, found: Tensor | list[int]) -> list[int]:
    rows = [each.row for each in drafted]
    slots = [each.slots[turn] for each in drafted]
    in_order = list(range(len(rows)))
    if isinstance(found, Tensor):
        return pick(rows, found[: len(rows)] if slots == in_order else _take(found, slots))
    for row, slot in zip(rows, slots, strict=True):
        if row.is_live:
            with row.failing_alone():
                row.add(found[slot])
    return in_order


def _sample(live: dict[int, Row], logits: Tensor, tokens: Tensor) -> None:
    """Replaces the greedy tokens of rows that sample."""
    step = max(1, LOGITS_A_DRAW[not logits.is_cpu] // logits.shape[1])
    for alike in _grouped(live, lambda row: None if row.search else row.sampler.settings):
        for slots in (alike[first : first + step] for first in range(0, len(alike), step)):
            try:
                drawn = draw([live[slot].sampler for slot in slots], _take(logits, slots))
                tokens[_index(slots, tokens)] = drawn.to(tokens.device)
            except Exception as error:  # a second try would draw their random numbers twice
                for slot in slots:
                    live[slot].error = error


def _grouped(live: dict[int, Row], key: Callable[[Row], Hashable]) -> Iterable[list[int]]:
    """The slots of the rows that share a key, for each key but None."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for slot, row in live.items():
        if (found := key(row)) is not None:
            groups[found].append(slot)
    return groups.values()


def _index(slots: list[int], like: Tensor) -> Tensor:
    return to_device(torch.tensor(slots), like.device)


def _take(tensor: Tensor, slots: list[int]) -> Tensor:
    return tensor.index_select(0, _index(slots, tensor))


def _candidates(rows: Sequence[Row], logits: Tensor) -> Candidates:
    assert rows[0].search
    logprobs = processed(dict(enumerate(rows)), logits.float().log_softmax(1))
    return rows[0].search.candidates([row.tokens for row in rows], logprobs, rows[0].params.end_ids)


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
