"""A model's blocks as one list of ops, and the arrays that are all that changes between steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...backends.description import Description, Positions
from ...backends.program import PAGE_TOKENS, Attention, Gather, Op, Pages, Projection, inputs_of
from ...backends.step import Inputs
from .pages import PageMemory


class Run(NamedTuple):
    """A sequence's tokens in one step."""

    ids: list[int]
    start: int  # the position of the first
    rope_row_offset: int  # the row of the rotary tables that is its position 0
    tables: np.ndarray


def join_blocks(description: Description, positions: Positions, memory: PageMemory) -> list[Op]:
    """The ops from Inputs to HIDDEN of the wanted tokens, with every state bound to its pages."""
    states = enumerate(description.states)
    pages: dict[object, Pages] = {state: memory.pages_of(layer) for layer, state in states}

    def bound(op: Op) -> Op:
        if isinstance(op, Attention):
            return op._replace(cache=pages[op.cache], slopes=positions.slopes, bias=positions.bias)
        if isinstance(op, Projection) and op.cache:
            return op._replace(cache=pages[op.cache])
        return op

    ops = [bound(op) for block in description.blocks for op in block]
    # No later token reads what follows the last attention, so only the wanted ones go on.
    cut = 1 + max(place for place, op in enumerate(ops) if isinstance(op, Attention))
    return [
        *description.start,
        *(Gather(table, name, "angles") for name, table in positions.tables.items()),
        *ops[:cut],
        *(Gather(name, name, "wanted") for name in inputs_of(ops[cut:])),
        *ops[cut:],
    ]


def flatten(runs: Sequence[Run], wanted: Sequence[int]) -> Inputs:
    """The step's inputs. `wanted` has places among the tokens of all runs."""
    width = max([run.tables.shape[1] for run in runs])
    tables = np.full((len(runs[0].tables), len(runs), width), -1, np.int32)
    ids: list[int] = []
    positions: list[int] = []
    angles: list[int] = []
    owners: list[int] = []  # each token's run
    starts = [0]
    lengths = []
    for number, run in enumerate(runs):
        end = run.start + len(run.ids)
        ids += run.ids
        positions += range(run.start, end)
        angles += range(run.rope_row_offset + run.start, run.rope_row_offset + end)
        owners += [number] * len(run.ids)
        starts.append(len(ids))
        lengths.append(end)
        tables[:, number, : run.tables.shape[1]] = run.tables
    pages, places = np.divmod(np.array(positions, np.int32), PAGE_TOKENS)
    slots = np.ascontiguousarray(tables[:, owners, pages] * PAGE_TOKENS + places)
    vectors = [np.array(each, np.int32) for each in (ids, angles, wanted, starts, lengths)]
    return Inputs(*vectors, tables, slots, np.empty((0, 4, len(runs)), np.int32), *vectors[3:])  # type: ignore[call-arg]
