"""A CPU step for greedy rows, which reads an int8 copy in place of the head: see csrc/screen.h."""

import math
import warnings
from collections.abc import Callable

import torch

from ...backends import cpu
from ...backends.program import Normalize, Program, Projection, Scale, Softcap
from ...errors import FallbackWarning
from .step import DirectStep, Inputs, Parts, Step

# Making the copy takes about as long as it saves in this many steps. The first steps never wait for
# it, since many rows end there.
_STEPS_TO_REPAY, _FIRST_STEPS = 16, 2
_MISSES, _PAUSE = 3, 32  # after so many steps in a row that needed the head, so many use it alone


class ScreenedStep:
    """The copy is made when it is first wanted, and ends with the step, so it is never stale.

    `heads` has the copies by their heads' addresses, for the steps of several adapters to share.
    `wrap` is put around the step that runs in place of `whole`.
    """

    def __init__(
        self, model: Parts, whole: DirectStep, heads: dict[int, cpu.Screen],
        wrap: Callable[[Step], Step],
    ) -> None:  # fmt: skip
        self._model, self._whole, self._heads, self._wrap = model, whole, heads, wrap
        self._steps, self._misses, self._paused_until = 0, 0, 0.0
        self._parts: tuple[Step, cpu.Screen, Program] | None = None

    @staticmethod
    def serves(model: Parts) -> bool:
        """An NF4 head has nothing to gain, and a LoRA or a scale is not in the bound."""
        product = model.end[0]
        if isinstance(model.end[-1], Scale):
            return False
        assert isinstance(product, Projection)
        weight, loras = product.segments[0].weight, product.segments[0].loras
        return (
            isinstance(weight, torch.Tensor) and weight.shape[1] <= cpu.Screen.WIDEST and not loras
        )

    def argmax(self, inputs: Inputs, steps_left: int) -> list[int]:
        """The likeliest successor of each wanted token. If it gives none, run the whole step."""
        self._steps += 1
        if self._steps < self._paused_until:
            return []
        if not self._parts:
            if self._steps <= _FIRST_STEPS or self._steps + steps_left < _STEPS_TO_REPAY:
                return []
            try:
                self._parts = self._prepare()
            except MemoryError:
                message = "nf4fuse reads the whole head, as there is no memory for its int8 copy"
                warnings.warn(message, FallbackWarning, stacklevel=1)
                self._paused_until = math.inf
                return []
        body, screen, head = self._parts
        tokens = screen.argmax(hidden := body.run(inputs))
        undecided = [slot for slot, token in enumerate(tokens) if token < 0]
        self._misses = self._misses + 1 if undecided else 0
        if self._misses >= _MISSES:
            self._paused_until = self._steps + _PAUSE
        if undecided:
            logits = hidden.new_empty(1, len(undecided), self._model.vocabulary)
            head.run((hidden[None, undecided],), (logits,))
            largest, best = logits[0].max(1)
            if not largest.isfinite().all():
                return []
            for slot, token in zip(undecided, best.tolist(), strict=True):
                tokens[slot] = token
        return tokens

    def _prepare(self) -> tuple[Step, cpu.Screen, Program]:
        """The step up to the head's input, the screen, and the head."""
        product, *rest = self._model.end
        assert isinstance(product, Projection) and product.norm
        weight, bias = product.segments[0][:2]
        assert isinstance(weight, torch.Tensor)
        cap = next((op.cap for op in rest if isinstance(op, Softcap)), 0.0)
        blocks = self._whole.program.ops[: -len(self._model.end)]
        ops = [*blocks, Normalize(product.x, "normed", product.norm)]
        body = DirectStep(cpu.prepare(ops, Inputs._fields, ["normed"]), weight, weight.shape[1])
        head = cpu.prepare([product._replace(norm=None), *rest], [product.x], ["logits"])
        if (address := weight.data_ptr()) not in self._heads:
            self._heads[address] = cpu.Screen(weight, bias, cap)
        return self._wrap(body), self._heads[address], head
