"""A model's whole step as one program, and the arrays that are all that changes between steps."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ...backends import Backend, cpu, reference
from ...backends.program import PAGE_TOKENS, Attention, Gather, Op, Program, Scale
from ...errors import allocate
from ...hf.decoders import Alibi
from ...hf.describe import Layer
from .pool import Pool


class Inputs(NamedTuple):
    """Contiguous int32. backends/program.py defines the last four."""

    ids: np.ndarray  # [T]
    angles: np.ndarray  # [T]: each token's row of the rotary tables
    wanted: np.ndarray  # the tokens whose logits are
    starts: np.ndarray
    lengths: np.ndarray
    tables: np.ndarray
    slots: np.ndarray


class Run(NamedTuple):
    """A sequence's tokens in one step."""

    ids: list[int]
    start: int  # the position of the first
    first_angle: int  # the row of the rotary tables that is its position 0
    tables: np.ndarray


class Parts(Protocol):
    """What a step is made from. A Description has them, but needs transformers."""

    like: Tensor
    vocabulary: int
    start: list[Op]
    end: list[Op]

    @property
    def layers(self) -> Sequence[Layer]: ...

    def alibi(self, length: int) -> Alibi: ...


class Step(Protocol):
    def run(self, inputs: Inputs) -> Tensor:
        """The logits, [wanted, vocabulary]. They hold until the next run."""

    def warm_ups(self, tokens: int, rows: int, wanted: int) -> list[Callable[[], object]]:
        """Work after which no step within those sizes compiles or captures. It writes no page."""


def flatten(runs: Sequence[Run], wanted: Sequence[int]) -> Inputs:
    width = max([run.tables.shape[1] for run in runs])
    tables = np.full((len(runs[0].tables), len(runs), width), -1, np.int32)
    ids, positions, angles, owners = list[int](), list[int](), list[int](), list[int]()
    starts, lengths = [0], []
    for number, (own, start, first_angle, own_tables) in enumerate(runs):
        end = start + len(own)
        ids += own
        positions += range(start, end)
        angles += range(first_angle + start, first_angle + end)
        owners += [number] * len(own)
        starts.append(len(ids))
        lengths.append(end)
        tables[:, number, : own_tables.shape[1]] = own_tables
    pages, places = np.divmod(np.array(positions, np.int32), PAGE_TOKENS)
    slots = np.ascontiguousarray(tables[:, owners, pages] * PAGE_TOKENS + places)
    vectors = [np.array(each, np.int32) for each in (ids, angles, wanted, starts, lengths)]
    return Inputs(*vectors, tables, slots)  # type: ignore[call-arg]


def run_steps(
    step: Step, pool: Pool, ids: Sequence[list[int]], counts: Iterable[Sequence[int]]
) -> list[Tensor]:
    """Runs rows of ids, in steps that each have a count for every row. Gives each step's logits."""
    tables = [pool.empty_tables()] * len(ids)
    lengths = [0] * len(ids)
    logits = []
    for step_counts in counts:
        runs = []
        for row, count in enumerate(step_counts):
            start = lengths[row]
            lengths[row] += count
            tables[row] = pool.extended(tables[row], lengths[row])
            runs.append(Run(ids[row][start : lengths[row]], start, 0, tables[row]))
        logits.append(step.run(flatten(runs, range(sum(step_counts)))).clone())
    return logits


def build(
    model: Parts, backend: Backend, pool: Pool, rotary: dict[str, Tensor], length: int,
    table_width: int, graphs: bool = True, beside: Step | None = None,
) -> Step:  # fmt: skip
    """Makes the step for rows of up to `length` tokens and tables of `table_width` pages.

    It shares its scratch memory with the step `beside`, so the two must never run at once.
    """
    program = _prepare(model, backend, pool, rotary, length)
    if backend in (cpu, reference):
        return DirectStep(program, model.like, model.vocabulary)
    from ...kernels.program import Program as TritonProgram
    from .replay import ReplayedStep

    assert isinstance(program, TritonProgram)
    tables = len(pool.layout.windows)
    step = ReplayedStep(program, model.like, model.vocabulary, tables, table_width, graphs)
    if isinstance(beside, ReplayedStep):
        step.workspace = beside.workspace
    return step


def _prepare(
    model: Parts, backend: Backend, pool: Pool, rotary: dict[str, Tensor], length: int
) -> Program:
    """Joins all blocks into one program, from Inputs to [1, wanted, vocabulary]."""
    ops: list[Op] = [
        *model.start,
        *(Gather(table, name, "angles") for name, table in rotary.items()),
    ]
    slopes, bias = model.alibi(length)
    for index, (block, scale, softcap, window, factors) in enumerate(model.layers):
        cache, heads = pool.pages_of(index), block.qkv.segments[0].heads
        ops.append(block.qkv._replace(outs=("q",), cache=cache))
        if factors:
            ops.append(Scale("q", "q", factors=factors))
        ops.append(Attention("q", "heads", heads, cache, scale, window, softcap, slopes, bias))
        if index == len(model.layers) - 1:  # no later token reads what follows
            ops += [Gather("x", "x", "wanted"), Gather("heads", "heads", "wanted")]
        ops += block.rest
    return backend.prepare([*ops, *model.end], Inputs._fields, ["logits"])


class DirectStep:
    """Runs the program on inputs of any size: on a CPU, in one native call."""

    def __init__(self, program: Program, like: Tensor, width: int) -> None:
        self.program, self._like, self._width = program, like, width

    def run(self, inputs: Inputs) -> Tensor:
        count, V = len(inputs.wanted), self._width
        logits = allocate(self._like, (1, count, V), (count * V, V, 1))
        tensors = map(torch.from_numpy, inputs)
        if not logits.is_cpu:
            tensors = map(operator.methodcaller("to", logits.device), tensors)
        self.program.run(tuple(tensors), (logits,))
        return logits[0]

    def warm_ups(self, tokens: int, rows: int, wanted: int) -> list[Callable[[], object]]:
        return []
