"""What the scheduler asks of the two ways to run a model: the engine, and transformers."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from ..checks import positive_int
from ..errors import DeviceMemoryError
from ..packing.packer import checked_limits
from .model import Model
from .params import checked_count
from .rows import Group, Row

MOST_BATCHES = 4  # that run at a time, and take turns
LEAST_ROW_COST = 32  # in a default budget; each row also has logits over the whole vocabulary
# For (scoring, generation). A CPU is at full speed from a few hundred tokens, so more would only
# add padding; but decoding needs many rows.
_CPU_BUDGETS = (512, 4096)
_GPU_BUDGETS = (8192, 16384)
# A chat may by default go on to the end of the context, and few do. If a default budget counted
# all of that, no two chats would share a batch.
_MOST_COUNTED_NEW_TOKENS = 256


class Limits(NamedTuple):
    """What a caller allows a runner, under the names of `generate`'s arguments."""

    micro_batch_size: int | None = None
    token_budget: int | None = None
    max_cache_bytes: int | None = None
    draft_tokens: int | None = None
    shares_prefixes: bool = True

    @classmethod
    def checked(cls, size: Any, budget: Any, cache_bytes: Any, drafts: Any = None) -> "Limits":
        return cls(
            *checked_limits(size, budget),
            None if cache_bytes is None else positive_int("max_cache_bytes", cache_bytes),
            None if drafts is None else checked_count("draft_tokens", drafts),
        )


class Load(NamedTuple):
    """What one step has computed, for the metrics."""

    rows: int = 0
    fillers: int = 0  # of those, with the finished ones
    places: int = 0  # in the live rows' input
    padding: int = 0  # of those
    cached_tokens: int = 0  # of prompts, which were shared and not computed; in whole pages


class Capacity(Protocol):
    """Admits groups until a limit is reached."""

    def try_add(self, group: Group) -> bool:
        """Adds the group if it fits. The first always does."""


class StepPlan(Protocol):
    @property
    def groups(self) -> list[Group]:
        """The groups that are in the step."""


PlanT = TypeVar("PlanT", bound=StepPlan)


class Runner(abc.ABC, Generic[PlanT]):
    """Runs the steps that the scheduler asks for. As a context manager, it closes itself."""

    name: str  # for people: which runner this is, and why
    pads = False
    can_preempt = False  # whether it can release a live row, and later prefill it again
    is_batch_invariant = False  # whether a row's bits depend on nothing but the row

    def __init__(self, model: Model, limits: Limits) -> None:
        self.model = model
        self.limits = limits

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(is_sound=kind is None)

    def close(self, is_sound: bool = True) -> None:
        """Frees its memory. Unless it is sound, nothing that it made is kept for a later call."""

    def order_key(self, prompt: list[int]) -> list[int]:
        """Sorts prompts into the order in which they run best: here, the longest first."""
        return [-len(prompt)]

    def budget(self, generates: bool) -> int:
        on_cpu = self.model.device.type == "cpu"
        return self.limits.token_budget or (_CPU_BUDGETS if on_cpu else _GPU_BUDGETS)[generates]

    def cost(self, row: Row, new_tokens: int) -> int:
        """What a row with that many tokens to come counts in a budget."""
        if self.limits.token_budget or not new_tokens:
            return row.length + new_tokens
        return max(row.length + min(new_tokens, _MOST_COUNTED_NEW_TOKENS), LEAST_ROW_COST)

    def explained(self, error: BaseException, generates: bool) -> DeviceMemoryError:
        """The error for a step that ran out of memory, with the arguments to lower."""
        return DeviceMemoryError.of(error, "in a step", self._arguments_to_lower(generates))

    def _arguments_to_lower(self, generates: bool) -> str:
        if self.limits.micro_batch_size:
            return f"micro_batch_size from {self.limits.micro_batch_size}"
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

    def reserve(self, groups: Sequence[Group] | None) -> None:
        """While nothing runs, makes ready for these groups. None means any, as in a server."""

    @abc.abstractmethod
    def batch(self, running: Sequence[Group]) -> Capacity | None:
        """What a request may run beside its running groups, or None if it should wait."""

    @abc.abstractmethod
    def memory(self) -> Capacity:
        """What all requests together may run."""

    @abc.abstractmethod
    def plan(self, running: Sequence[Group]) -> PlanT:
        """Chooses the next step, which must be run before another is planned."""

    @abc.abstractmethod
    def run(self, plan: PlanT) -> Load:
        """One step. If it raises, its groups must be released."""

    def forget_prefixes(self) -> None:
        """Keeps later rows from sharing anything with earlier ones. Nothing may be running."""

    def release(self, group: Group) -> None:
        """Frees what the group holds."""
