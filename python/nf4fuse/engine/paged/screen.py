"""Runs a step up to its tokens. Where it can, it reads an int8 copy of the head: csrc/screen.h."""

import functools
import math
import warnings
from collections.abc import Sequence

from torch import Tensor

from ...backends.description import Description
from ...backends.program import HIDDEN, LOGITS, Program, Projection, Scale, Softcap
from ...backends.sampler import UNDECIDED, Draw
from ...backends.step import Inputs
from ...backends.traits import Screen
from ...errors import FallbackWarning
from ..next_tokens import StepOutput
from .compiled import CompiledModel

# Making the copy takes about as long as it saves in this many steps.
_STEPS_TO_REPAY = 16
_FIRST_STEPS = 2  # never wait for it, since many rows end there
# After so many steps in a row that needed the head, so many use it alone.
_MISSES = 3
_PAUSE = 32


class SamplingStep:
    """A step that ends in sampled tokens, through an int8 copy of the head where it can.

    The copy is made when it is first wanted, and ends with the call, so it is never stale.
    `screens` has the copies by their heads' addresses, for several adapters to share.
    """

    def __init__(
        self, compiled: CompiledModel, adapter: str | None, screens: dict[int, Screen | None]
    ) -> None:
        self._compiled = compiled
        self._adapter = adapter
        self._description = compiled.descriptions[adapter]
        self._screens = screens
        self._screen: Screen | None = None
        self._head: Program | None = None  # without its norm
        self._steps = 0
        self._misses = 0
        can_serve = compiled.backend.TRAITS.new_screen and _has_plain_head(self._description)
        self._paused_until = 0 if can_serve else math.inf

    def run(
        self, inputs: Inputs, draws: Sequence[Draw], needs_logits: bool, steps_left: int
    ) -> StepOutput:
        """Runs the step and its draws. `steps_left` is the most steps that may follow."""
        inputs = inputs._replace(ids=self._description.embedded_ids(inputs.ids))
        may_screen = draws and not (needs_logits or any([d.needs_every_logit for d in draws]))
        if may_screen and (screen := self._ready_screen(steps_left)):
            hidden = self._compiled.step_before_head(self._adapter).run(inputs)
            bounds = screen.bound(hidden)
            sample = functools.partial(self._sample, screen, hidden, bounds)
            return StepOutput(bounds, sample(draws), sample)
        logits, tokens = self._compiled.step(self._adapter).run_and_sample(inputs, draws)
        return StepOutput(logits, tokens, functools.partial(self._compiled.backend.sample, logits))

    def _ready_screen(self, steps_left: int) -> Screen | None:
        self._steps += 1
        if self._steps < self._paused_until:
            return None
        repays = self._steps > _FIRST_STEPS and self._steps + steps_left >= _STEPS_TO_REPAY
        if repays and not self._screen:
            self._prepare()
            if not self._screen:
                self._paused_until = math.inf
        return self._screen

    def _sample(
        self, screen: Screen, hidden: Tensor, bounds: Tensor, draws: Sequence[Draw]
    ) -> Tensor:
        tokens = screen.sample(hidden, bounds, draws)
        undecided = [place for place, token in enumerate(tokens.tolist()) if token == UNDECIDED]
        self._misses = self._misses + 1 if undecided else 0
        if self._misses >= _MISSES:
            self._paused_until = self._steps + _PAUSE
        if undecided:
            assert self._head
            slots = [draws[place].slot for place in undecided]
            logits = hidden.new_empty(1, len(slots), self._description.vocabulary)
            self._head.run((hidden[None, slots],), (logits,))
            again = [draws[place]._replace(slot=slot) for slot, place in enumerate(undecided)]
            tokens[undecided] = self._compiled.backend.sample(logits[0], again)
        return tokens

    def _prepare(self) -> None:
        backend = self._compiled.backend
        product, *rest = self._description.end
        assert isinstance(product, Projection) and backend.TRAITS.new_screen
        (head,) = product.segments
        assert isinstance(head.weight, Tensor)
        cap = next((op.cap for op in rest if isinstance(op, Softcap)), 0.0)
        address = head.weight.data_ptr()
        try:
            if address not in self._screens:
                self._screens[address] = backend.TRAITS.new_screen(head.weight, head.bias, cap)
        except MemoryError:
            message = "nf4fuse reads the whole head, as there is no memory for its int8 copy"
            warnings.warn(message, FallbackWarning, stacklevel=1)
            return
        self._head = backend.prepare([product._replace(norm=None), *rest], [HIDDEN], [LOGITS])
        self._screen = self._screens[address]


def _has_plain_head(description: Description) -> bool:
    """Whether the head is a bare matrix of floats, as the screen needs.

    An NF4 head has nothing to gain, and a LoRA or a scale is not in the screen's bound.
    """
    if any(isinstance(op, Scale) for op in description.end):
        return False
    product = description.end[0]
    assert isinstance(product, Projection)
    (head,) = product.segments
    return isinstance(head.weight, Tensor) and not head.loras
