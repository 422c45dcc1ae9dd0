"""Two kinds of rotary scaling choose their frequencies by a batch's longest row."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_LOCKS: "weakref.WeakKeyDictionary[Any, threading.RLock]" = weakref.WeakKeyDictionary()
Result = TypeVar("Result")


class Rope:
    def __init__(self, model: Any, parts: list[Any], config: Any) -> None:
        settings = getattr(config, "rope_parameters", None) or {}
        by_layer_type = {key: value for key, value in settings.items() if isinstance(value, dict)}
        # Longrope has a second table for rows past such a length.
        self.switches: list[int] = []
        # Dynamic scaling has one for each length past the model's own.
        self.dynamic_from: int | None = None
        self._dynamic_layer_types: list[str | None] = []
        for layer_type, own in (by_layer_type or {None: settings}).items():
            if own.get("rope_type") == "longrope":
                self.switches.append(own["original_max_position_embeddings"])
            elif "dynamic" in own.get("rope_type", ""):
                self.dynamic_from = config.max_position_embeddings
                self._dynamic_layer_types.append(layer_type)
        scaled = parts if self._dynamic_layer_types else []
        self._embeddings = [part for part in scaled if "max_seq_len_cached" in vars(part)]
        # Such a model keeps the frequencies of the current call in a buffer, so threads take turns.
        self.lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if not self.is_fixed:
            self.lock = _LOCKS.setdefault(model, threading.RLock())

    @property
    def is_fixed(self) -> bool:
        return not self.switches and self.dynamic_from is None

    def kind(self, first: int, last: int) -> tuple[str, int]:
        """Rows of one kind may share a batch. The model sees this one at lengths first to last."""
        if self.dynamic_from is not None and last > self.dynamic_from:
            return "length", first
        if any(first <= switch < last for switch in self.switches):
            return "length", first  # so that all switch in the same step
        return "switches passed", sum(first > switch for switch in self.switches)

    def locking(self, read: Callable[[int], Result]) -> Callable[[int], Result]:
        """`read`, which takes its turn with the calls that change the frequencies."""
        lock = self.lock

        def locked(length: int) -> Result:
            with lock:
                return read(length)

        return locked

    def reset(self, device: torch.device) -> None:
        """Makes dynamic scaling forget its longest row, by showing it a short one."""
        for layer_type in self._dynamic_layer_types:
            zero = torch.zeros(1, 1, device=device)
            for embedding in self._embeddings:
                embedding(zero, zero.long(), *[layer_type] * (layer_type is not None))
