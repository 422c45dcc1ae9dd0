"""What the engine leaves in a model between calls. Copies and pickles of the model lack it."""

import warnings
from typing import Any

from torch import nn

from ..errors import FallbackWarning
from ..hf.snapshot import SLOT


class Slot:
    def __init__(self) -> None:
        self._kept: list[Any] = []  # at most one; a list's operations need no lock
        self._warned: set[str] = set()

    def take(self) -> Any:
        """What was put there, or None. No other caller gets it."""
        try:
            return self._kept.pop()
        except IndexError:
            return None

    def put(self, kept: Any) -> None:
        self._kept[:] = [kept]

    def warn_once(self, reason: str) -> None:
        """Warns that the model cannot run on the engine."""
        if reason not in self._warned:
            self._warned.add(reason)
            message = f"nf4fuse runs this model through transformers, not on its engine: {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def slot_of(model: nn.Module) -> Slot:
    state = vars(model)
    slot: Slot | None = state.get(SLOT)
    if slot is None:
        # Snapshots know this key by its address, and a pickle leaves an equal string in its place.
        state.pop(SLOT, None)
        slot = state.setdefault(SLOT, Slot())
    return slot
