"""A model as a back end runs it: its steps, and the memory of the pages that they are bound to."""

from collections.abc import Mapping

import torch

from ...backends import Backend
from ...backends.description import Description, Positions
from ...backends.program import HIDDEN, LOGITS, Normalize, Op, Projection
from ...backends.step import Step, StepSpec
from ...errors import DeviceMemoryError
from .pages import Layout, PageMemory, pages_for
from .step import join_blocks
from .step_memory import StepMemory

# Sizes are rounded up to powers of two from these, so that the next call finds its steps ready.
_FEWEST_PAGES = 16
_FEWEST_POSITIONS = 1024
_NORMED = "normed hidden"


class CompiledModel:
    """A model's steps on a back end, and the memory of their pages.

    It holds nothing of a row or of a weight's values, so it may serve call after call.

    Args:
        descriptions: by adapter. None is the model as it was given.
        context: the most tokens of a row.
        switch: the length past which a row has longrope's other rotary table.
        may_capture: CUDA graphs.
    """

    def __init__(
        self,
        descriptions: Mapping[str | None, Description],
        backend: Backend,
        context: int,
        switch: int,
        may_capture: bool = True,
    ) -> None:
        self.descriptions = descriptions
        self.description = descriptions[None]
        self.backend = backend
        self.context = context
        self.switch = switch
        self.layout = Layout(self.description.states, self.description.like)
        self.step_memory = StepMemory(self.description)
        self.memory: PageMemory | None = None
        self.length = 0  # the longest row that its steps take
        self._may_capture = may_capture
        self._positions = Positions({})
        self._steps: dict[tuple[str | None, str], Step] = {}  # by adapter and output

    def allocate(self, length: int, pages: int, most_pages: int) -> None:
        """Gives it memory for at least `pages`, and rows of that length. All keys are lost."""
        try:
            if self.memory and length <= self.length and pages <= self.memory.count <= most_pages:
                self.memory.restore()
                return
            self.memory = None  # never two at once
            self._steps = {}
            count = max(pages, min(_power_of_two(pages, _FEWEST_PAGES), most_pages))
            # A later call may be outside that mode, or outside autocast.
            with torch.inference_mode(False), torch.no_grad():
                if length > self.length:
                    length = min(_power_of_two(length, _FEWEST_POSITIONS), self.context)
                    self._positions = self._read_positions(length)
                    self.length = length
                self.memory = PageMemory(self.layout, count)
        except torch.OutOfMemoryError as error:
            advice = f"max_cache_bytes from {pages * self.layout.page_bytes}"
            raise DeviceMemoryError.of(error, "for the cache", advice) from error

    def step(self, adapter: str | None = None) -> Step:
        """The whole model, up to its logits."""
        description = self.descriptions[adapter]
        return self._step(adapter, description.end, LOGITS, description.vocabulary)

    def step_before_head(self, adapter: str | None) -> Step:
        """The model up to the input of its head."""
        head = self.descriptions[adapter].end[0]
        assert isinstance(head, Projection) and head.norm
        end: list[Op] = [Normalize(HIDDEN, _NORMED, head.norm)]
        return self._step(adapter, end, _NORMED, len(head.norm.weight))

    def copy_page(self, table: int, source: int, target: int, tokens: int) -> None:
        assert self.memory
        self.memory.copy(table, source, target, tokens)

    def suspend(self) -> None:
        """Frees the pages and the scratch memory. No step may run until `allocate`."""
        for step in self._steps.values():
            step.suspend()
        if self.memory:
            self.memory.free()

    def _step(self, adapter: str | None, end: list[Op], output: str, width: int) -> Step:
        if (step := self._steps.get((adapter, output))) is not None:
            return step
        assert self.memory
        description = self.descriptions[adapter]
        ops = [*join_blocks(description, self._positions, self.memory), *end]
        # The tables' width decides how keys are split, and so the bits. It must not depend on
        # earlier rows.
        table_width = pages_for(self.context)
        tables = len(self.layout.tables), table_width
        spec = StepSpec(
            output, width, description.like, *tables, self._may_capture, self.layout.state_tables
        )
        sibling = next(iter(self._steps.values()), None)
        step = self._steps[adapter, output] = self.backend.prepare_step(ops, spec, sibling)
        return step

    def _read_positions(self, length: int) -> Positions:
        """The rotary tables and ALiBi for rows of up to that length.

        Under longrope, the table of rows past the switch follows that of the others.
        """
        short = self.description.positions(min(length, self.switch))
        if length <= self.switch:
            return short
        long = self.description.positions(length)
        tables = {
            name: torch.cat([table, long.tables[name]]) for name, table in short.tables.items()
        }
        return long._replace(tables=tables)


def _power_of_two(count: int, least: int) -> int:
    return max(1 << (count - 1).bit_length(), least)
