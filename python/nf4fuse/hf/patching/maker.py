"""Turns ops into a function of tensors, for the prepared or the stepwise route."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ...allocation import allocate_tokens
from ...backends import Backend
from ...backends.program import Op, Projection
from ...backends.projection import Segment
from ...ops.stepwise import Stepwise
from ..description.precision import Precision


class Maker(NamedTuple):
    """Turns ops into functions: for the stepwise route with a precision, else the prepared one."""

    backend: Backend
    precision: Precision | None

    def stepwise(
        self, ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]
    ) -> Callable[..., list[Tensor]]:
        """A function from those inputs to the outputs. The first input has the model's dtype."""
        assert self.precision is not None
        narrow = self.precision.narrow

        def run(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(inputs, tensors, strict=True))
            values = Stepwise(self.backend, tensors[0], narrow).run(ops, given)
            return [values[name] for name in outputs]

        return run

    def function(
        self, ops: Sequence[Op], inputs: Sequence[str], output: str, width: int | None = None
    ) -> Callable[..., Tensor]:
        """A function from those inputs to one output. By default that is as wide as the first."""
        if self.precision is not None:
            run = self.stepwise(ops, inputs, [output])
            return lambda *tensors: run(*tensors)[0]
        program = self.backend.prepare(ops, inputs, [output])

        def run_prepared(*tensors: Tensor) -> Tensor:
            out = allocate_tokens(tensors[0], width or tensors[0].shape[2])
            program.run(tensors, (out,))
            return out

        return run_prepared

    def linear(self, segment: Segment) -> Callable[..., Tensor]:
        return self.function([Projection("x", (segment,), ("y",))], ["x"], "y", segment.head_dim)
