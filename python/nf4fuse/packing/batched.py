"""Split, fill, run and recombine, for prompts of any kind."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .packer import checked_size, results_of_batch
from .prompts import as_list

Item = TypeVar("Item")


def run_batched(
    fn: Callable[[list[Item]], Iterable[Any]], prompts: Iterable[Item], micro_batch_size: int
) -> list[Any]:
    """Calls `fn` on lists of exactly `micro_batch_size` prompts. Gives each prompt's result.

    Prompts keep their order, and may be anything. The last list is filled with copies of the last
    prompt, whose results are dropped. `fn` gets its own lists and dicts, so it may pad in place.
    """
    size = checked_size("micro_batch_size", micro_batch_size)
    items = as_list("prompts", prompts)
    results: list[Any] = []
    for number, start in enumerate(range(0, len(items), size)):
        real = items[start : start + size]
        fillers = [_filler(real[-1]) for _ in range(size - len(real))]
        found = fn([_with_own_containers(prompt) for prompt in real] + fillers)
        results += results_of_batch(number, found, size)[: len(real)]
    return results


def _with_own_containers(prompt: Any) -> Any:
    if type(prompt) in (list, tuple):
        return type(prompt)(map(_with_own_containers, prompt))
    if isinstance(prompt, (dict, UserDict)):  # a tokenizer's output is the latter
        own = copy.copy(prompt)
        own.update({key: _with_own_containers(item) for key, item in prompt.items()})
        return own
    return prompt


def _filler(prompt: Any) -> Any:
    try:
        return copy.deepcopy(prompt)
    except Exception:  # it holds a lock or a socket, say; each has its own kind of error
        return _with_own_containers(prompt)
