"""A model's blocks as one list of ops, and the arrays that are all that changes between steps."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...backends.delta_net import DeltaNet, RecurrentState, Transition
from ...backends.description import Description, Positions
from ...backends.program import (
    PAGE_TOKENS,
    Attention,
    Gather,
    Op,
    PagedState,
    Projection,
    inputs_of,
)
from ...backends.step import Inputs
from .pages import PageMemory


class Run(NamedTuple):
    """A sequence's tokens in one step."""

    ids: list[int]
    start: int  # the position of the first
    rope_row_offset: int  # the row of the rotary tables that is its position 0
    tables: np.ndarray
    transitions: np.ndarray | None = None  # see recurrent.py


def join_blocks(description: Description, positions: Positions, memory: PageMemory) -> list[Op]:
    """The ops from Inputs to HIDDEN of the wanted tokens, with every state bound to its pages."""

    def bound(op: Op) -> Op:
        if isinstance(op, Attention | Projection) and isinstance(op.cache, PagedState):
            op = op._replace(cache=memory.pages_of(op.cache))
        if isinstance(op, Attention):
            return op._replace(slopes=positions.slopes, bias=positions.bias)
        if isinstance(op, DeltaNet) and isinstance(op.state, RecurrentState):
            return op._replace(state=memory.state_pages_of(op.state))
        return op

    ops = [bound(op) for block in description.blocks for op in block]
    cut = _end_of_states(ops)
    return [
        *description.start,
        *(Gather(table, name, "angles") for name, table in positions.tables.items()),
        *ops[:cut],
        *(Gather(name, name, "wanted") for name in inputs_of(ops[cut:])),
        *map(_for_wanted_tokens, ops[cut:]),
    ]


def _end_of_states(ops: Sequence[Op]) -> int:
    """The place after the last op that needs all tokens. Only the wanted ones go on from there."""
    end = 0
    has_new_keys = False
    for place, op in enumerate(ops):
        if isinstance(op, Projection) and op.cache:
            has_new_keys = True
        elif isinstance(op, DeltaNet) or (isinstance(op, Attention) and has_new_keys):
            end = place + 1
            has_new_keys = False
    return end


def _for_wanted_tokens(op: Op) -> Op:
    if isinstance(op, Attention):  # it reads the keys of an earlier block
        return op._replace(starts="wanted_starts", lengths="wanted_lengths")
    return op


def flatten(runs: Sequence[Run], wanted: Sequence[int]) -> Inputs:
    """The step's inputs. `wanted` has rising places among all tokens, and no gap within a run."""
    width = max([run.tables.shape[1] for run in runs])
    tables = np.full((len(runs[0].tables), len(runs), width), -1, np.int32)
    ids: list[int] = []
    positions: list[int] = []
    angles: list[int] = []
    owners: list[int] = []  # each token's run
    starts = [0]
    lengths = []
    wanted_starts = [0]
    wanted_lengths = []
    for number, run in enumerate(runs):
        end = run.start + len(run.ids)
        ids += run.ids
        positions += range(run.start, end)
        angles += range(run.rope_row_offset + run.start, run.rope_row_offset + end)
        owners += [number] * len(run.ids)
        starts.append(len(ids))
        lengths.append(end)
        count = bisect.bisect_left(wanted, len(ids))
        wanted_lengths.append(
            positions[wanted[count - 1]] + 1 if count > wanted_starts[-1] else end
        )
        wanted_starts.append(count)
        tables[:, number, : run.tables.shape[1]] = run.tables
    pages, places = np.divmod(np.array(positions, np.int32), PAGE_TOKENS)
    slots = np.ascontiguousarray(tables[:, owners, pages] * PAGE_TOKENS + places)
    states = np.empty((0, len(Transition._fields), len(runs)), np.int32)
    if runs[0].transitions is not None:
        states = np.stack([run.transitions for run in runs], 2, dtype=np.int32)  # type: ignore[misc]
    lists = ids, angles, wanted, starts, lengths, wanted_starts, wanted_lengths
    vectors = [np.array(each, np.int32) for each in lists]
    return Inputs(*vectors[:5], tables, slots, states, *vectors[5:])  # type: ignore[call-arg]
