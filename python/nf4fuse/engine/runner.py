"""What the scheduler asks of the two ways to run a model: the engine, and transformers."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from ..errors import DeviceMemoryError, integer, positive_int
from ..packing.packer import checked_limits
from .model import Model
from .rows import Group, Row

MOST_BATCHES = 4  # that run at a time, and take turns
LEAST_ROW_COST = 32  # in a default budget; each row also has logits over the whole vocabulary
# For (scoring, generation). A CPU is at full speed from a few hundred tokens, so more would only
# add padding; but decoding needs many rows.
_CPU_BUDGETS, _GPU_BUDGETS = (512, 4096), (8192, 16384)
# A chat may by default go on to the end of the context, and few do. If a default budget counted
# all of that, no two chats would share a batch.
_MOST_COUNTED_NEW_TOKENS = 256


class Limits(NamedTuple):
    """A caller's micro_batch_size, token_budget, max_cache_bytes and draft_tokens."""

    size: int | None = None
    budget: int | None = None
    cache_bytes: int | None = None
    draft_tokens: int | None = None
    shares_prefixes: bool = True

    @classmethod
    def checked(cls, size: Any, budget: Any, cache_bytes: Any, drafts: Any = None) -> "Limits":
        most = None if cache_bytes is None else positive_int("max_cache_bytes", cache_bytes)
        return cls(*checked_limits(size, budget), most, checked_drafts("draft_tokens", drafts))

    def as_arguments(self) -> dict[str, Any]:
        names = "micro_batch_size", "token_budget", "max_cache_bytes", "draft_tokens"
        return dict(zip(names, self, strict=False))


def checked_drafts(name: str, value: Any) -> int | None:
    if value is not None and integer(name, value) < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return None if value is None else integer(name, value)


class Load(NamedTuple):
    """What one step has computed, for the metrics."""

    rows: int = 0
    fillers: int = 0  # of those, with the finished ones
    places: int = 0  # in the live rows' input
    padding: int = 0  # of those
    cached_tokens: int = 0  # of prompts, which were shared and not read; in whole pages


class Room(Protocol):
    """Something that is being filled with groups."""

    def take(self, group: Group) -> bool:
        """Takes the group if it fits. The first always does."""


class Runner(abc.ABC):
    name: str  # for people: which runner this is, and why
    pads = False
    sets_aside = False  # whether it can release a live row, and later read it again
    is_batch_invariant = False  # whether a row's bits depend on nothing but the row

    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits = model, limits

    def budget(self, generates: bool) -> int:
        on_cpu = self.model.device.type == "cpu"
        return self.limits.budget or (_CPU_BUDGETS if on_cpu else _GPU_BUDGETS)[generates]

    def cost(self, row: Row, new_tokens: int) -> int:
        """What a row with that many tokens to come counts in a budget."""
        if self.limits.budget or not new_tokens:
            return row.length + new_tokens
        return max(row.length + min(new_tokens, _MOST_COUNTED_NEW_TOKENS), LEAST_ROW_COST)

    def explained(self, error: BaseException, generates: bool) -> DeviceMemoryError:
        """The error for a step that ran out of memory, with the arguments to lower."""
        return DeviceMemoryError.of(error, "in a step", self._arguments_to_lower(generates))

    def _arguments_to_lower(self, generates: bool) -> str:
        if self.limits.size:
            return f"micro_batch_size from {self.limits.size}"
        return f"token_budget from {self.budget(generates)}"

    @abc.abstractmethod
    def warm_ups(self) -> list[Callable[[], object]]:
        """Work that compiles kernels before any row needs them. It follows `reserve(None)`."""

    @abc.abstractmethod
    def check_cache(self, name: str, length: int, new_tokens: int, beams: int = 1) -> None:
        """Raises ValueError for a prompt that the cache could never hold."""

    @abc.abstractmethod
    def longest_row(self) -> int:
        """The most tokens that a row may reach, as far as the cache goes."""

    def reserve(self, groups: Sequence[Group] | None) -> None:  # noqa: B027
        """While nothing runs, makes ready for these groups. None means any, as in a server."""

    @abc.abstractmethod
    def batch(self, running: Sequence[Group]) -> Room | None:
        """What a request may run beside its running groups, or None if it should wait."""

    @abc.abstractmethod
    def memory(self) -> Room:
        """What all requests together may run."""

    @abc.abstractmethod
    def choose(self, running: Sequence[Group]) -> list[Group]:
        """The groups of the next `run`."""

    @abc.abstractmethod
    def run(self) -> Load:
        """One step. If it raises, its groups must be released."""

    def forget_prefixes(self) -> None:  # noqa: B027
        """Keeps later rows from sharing anything with earlier ones. Nothing may be running."""

    def release(self, group: Group) -> None:  # noqa: B027
        """Frees what the group holds."""
