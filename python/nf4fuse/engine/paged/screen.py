"""A step for greedy rows, which reads an int8 copy in place of the head: see csrc/screen.h."""

import math
import warnings

from torch import Tensor

from ...backends.description import Description
from ...backends.program import HIDDEN, LOGITS, Program, Projection, Scale, Softcap
from ...backends.step import Inputs
from ...backends.traits import Screen
from ...errors import FallbackWarning
from .compiled import CompiledModel

# Making the copy takes about as long as it saves in this many steps.
_STEPS_TO_REPAY = 16
_FIRST_STEPS = 2  # never wait for it, since many rows end there
# After so many steps in a row that needed the head, so many use it alone.
_MISSES = 3
_PAUSE = 32


class ScreenedStep:
    """The copy is made when it is first wanted, and ends with the call, so it is never stale.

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

    def argmax(self, inputs: Inputs, steps_left: int) -> list[int]:
        """The likeliest successor of each wanted token. If it gives none, run the whole step."""
        self._steps += 1
        if self._steps < self._paused_until:
            return []
        if not self._screen:
            if self._steps <= _FIRST_STEPS or self._steps + steps_left < _STEPS_TO_REPAY:
                return []
            self._prepare()
        if not self._screen:
            self._paused_until = math.inf
            return []
        hidden = self._compiled.step_before_head(self._adapter).run(inputs)
        tokens = self._screen.argmax(hidden)
        undecided = [slot for slot, token in enumerate(tokens) if token < 0]
        self._misses = self._misses + 1 if undecided else 0
        if self._misses >= _MISSES:
            self._paused_until = self._steps + _PAUSE
        if undecided:
            assert self._head
            logits = hidden.new_empty(1, len(undecided), self._description.vocabulary)
            self._head.run((hidden[None, undecided],), (logits,))
            largest, best = logits[0].max(1)
            if not largest.isfinite().all():
                return []
            for slot, token in zip(undecided, best.tolist(), strict=True):
                tokens[slot] = token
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
    """An NF4 head has nothing to gain, and a LoRA or a scale is not in the screen's bound."""
    if any(isinstance(op, Scale) for op in description.end):
        return False
    product = description.end[0]
    assert isinstance(product, Projection)
    (head,) = product.segments
    return isinstance(head.weight, Tensor) and not head.loras
