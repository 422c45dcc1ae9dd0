"""Takes a job's batches through the scheduler."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..engine.params import Params
from ..engine.prompts import PromptReader
from ..engine.rows import Request, Row
from ..engine.scheduler import Scheduler
from ..errors import DeviceMemoryError, is_out_of_memory

# As JSON holds it: "prompts", their "indices" and "names", the "seed", and "ends_window".
Batch = dict[str, Any]
_ROWS_AHEAD = 64  # that wait in the scheduler, for it to refill from


class Computation(NamedTuple):
    params: Params  # of every row, but for the seed, which a batch has
    result: Callable[[Row], dict[str, Any]]
    watch: Callable[[Mapping[int, Row]], None] | None = None  # the open rows, after each step


def compute(
    computation: Computation, reader: PromptReader, batches: Iterator[Batch]
) -> Iterator[tuple[Batch, list[dict[str, Any]]]]:
    """Gives each batch with its results, as it finishes.

    Where bits depend on the batch, each runs alone and shares no prefix with another, so that a
    resumed job gives the same ones. Otherwise the next batches refill it, up to the end of a
    window: more input may be long in coming.
    """
    scheduler = Scheduler(reader.runner)
    request = Request()
    open_batches: list[tuple[Batch, list[Row]]] = []
    by_index: dict[int, Row] = {}
    may_refill = False
    while True:
        is_hungry = may_refill and scheduler.waiting_rows < (reader.size or _ROWS_AHEAD)
        if (is_hungry or not open_batches) and (batch := next(batches, None)):
            prompts = zip(batch["names"], batch["prompts"], batch["indices"], strict=True)
            params = dataclasses.replace(computation.params, seed=batch["seed"])
            rows = [reader.row(name, ids, params, index) for name, ids, index in prompts]
            if not reader.runner.is_batch_invariant:
                reader.runner.forget_prefixes()
            scheduler.extend(request, rows)
            open_batches.append((batch, rows))
            by_index.update(zip(batch["indices"], rows, strict=True))
            may_refill = reader.runner.is_batch_invariant and not batch["ends_window"]
            continue
        if not open_batches:
            return
        _step(scheduler, open_batches[0][0]["names"][0])
        if computation.watch:
            computation.watch(by_index)
        for batch, rows in [each for each in open_batches if not any(r.is_live for r in each[1])]:
            open_batches.remove((batch, rows))
            for index in batch["indices"]:
                del by_index[index]
            yield batch, list(map(computation.result, rows))


def _step(scheduler: Scheduler, name: str) -> None:
    try:
        with torch.inference_mode():
            scheduler.step_or_raise()
    except DeviceMemoryError as error:
        raise OSError(f"the batch of {name} ran {error.with_flags()}") from error
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise OSError(
            f"out of memory in the batch of {name}; run the job again with a smaller "
            "--token-budget or --micro-batch-size, or another --max-cache-bytes"
        ) from error
