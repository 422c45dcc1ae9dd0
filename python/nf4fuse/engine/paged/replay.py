"""The step on Triton: launches that were recorded once, and for decode a CUDA graph of them.

Launches freeze their sizes and addresses. So a step is padded to a bucket of sizes, each with its
own input buffer. A padding token stores no key, and a padding sequence has no tokens.
"""

import functools
import math
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...errors import FallbackWarning
from ...kernels import target
from ...kernels.program import Program
from ...kernels.queue import Work, Workspace, replay
from .step import Inputs

_TOKEN_STEP = 128  # buckets double up to this, and then grow by it
_PADDING = {"tables": -1, "slots": -1}  # the others get zeros, and `starts` its last value


class Bucket:
    """Fixed buffers, and the launches that read them."""

    def __init__(self, shapes: list[tuple[int, ...]], logits: Tensor) -> None:
        # All inputs are one copy. Each starts on 16 bytes, or Triton would compile variants.
        edges = np.cumsum([0, *(-(-math.prod(shape) // 4) * 4 for shape in shapes)]).tolist()
        self._host = torch.empty(edges[-1], dtype=torch.int32, device="cpu")
        self._device = torch.empty_like(self._host, device=logits.device)
        spans = list(zip(edges, shapes, strict=False))
        self._arrays = [self._host[at : at + math.prod(s)].view(s).numpy() for at, s in spans]
        self.inputs = tuple(self._device[at : at + math.prod(s)].view(s) for at, s in spans)
        self.logits, self.works = logits, list[Work]()
        self.graph: Callable[[], None] | None = None

    def fill(self, inputs: Inputs | None) -> None:
        """With no inputs, all is padding."""
        for number, (name, array) in enumerate(zip(Inputs._fields, self._arrays, strict=True)):
            array.fill(inputs.starts[-1] if inputs and name == "starts" else _PADDING.get(name, 0))
            if inputs:
                array[tuple(map(slice, inputs[number].shape))] = inputs[number]
        self._device.copy_(self._host, non_blocking=True)  # pageable memory is read at once


class ReplayedStep:
    def __init__(self, program: Program, like: Tensor, vocabulary: int, table_width: int) -> None:
        self._program, self._like, self._vocabulary = program, like, vocabulary
        self._table_width, self._workspace = table_width, Workspace(like.device)
        self._buckets: dict[tuple[int, int, int], Bucket] = {}
        self._capture = graph_capturer(like.device)

    def run(self, inputs: Inputs) -> Tensor:
        """The logits, [wanted, vocabulary]. They hold until the next run."""
        counts = len(inputs.ids), len(inputs.lengths), len(inputs.wanted)
        key = _bucket(counts[0]), _bucket(counts[1]), _bucket(counts[2])
        if (bucket := self._buckets.get(key)) is None:
            bucket = self._new_bucket(*key, len(inputs.tables))
            if self._capture and key[0] == key[1] == key[2]:
                self._start_graph(bucket, inputs)
            else:
                bucket.fill(inputs)
                self._record(bucket)
            self._buckets[key] = bucket
        else:
            bucket.fill(inputs)
            bucket.graph() if bucket.graph else replay(bucket.works, self._like.device)
        return bucket.logits[0, : counts[2]]

    def _new_bucket(self, tokens: int, rows: int, wanted: int, tables: int) -> Bucket:
        shapes = [(tokens,), (tokens,), (wanted,), (rows + 1,), (rows,)]
        logits = self._workspace.get("logits", (1, wanted, self._vocabulary), self._like.dtype)
        return Bucket([*shapes, (tables, rows, self._table_width), (tables, tokens)], logits)

    def _record(self, bucket: Bucket) -> None:
        bucket.works = self._program.record(self._workspace, bucket.inputs, (bucket.logits,))

    def _start_graph(self, bucket: Bucket, inputs: Inputs) -> None:
        """Runs a step, and keeps a graph if that gives the same logits.

        The graph is captured on padding alone, so the step has other lengths and other pages. It
        runs first, so that it must store its own keys.
        """
        assert self._capture
        launch = functools.partial(replay, device=self._like.device)
        real = bucket.logits[0, : len(inputs.wanted)]
        bucket.fill(None)
        self._record(bucket)  # which also compiles, as a capture may not
        try:
            graph = self._capture(functools.partial(launch, bucket.works))
            bucket.fill(inputs)
            graph()
            found, failure = real.clone(), None
        except Exception as error:  # drivers have kinds of their own
            found, failure = None, f"{type(error).__name__}: {error}"
        bucket.fill(inputs)
        launch(bucket.works)
        if found is not None and torch.equal(found.view(torch.uint8), real.view(torch.uint8)):
            bucket.graph = graph
            return
        self._capture = None
        message = f"nf4fuse decodes without CUDA graphs: {failure or 'one gave other logits'}"
        warnings.warn(message, FallbackWarning, stacklevel=1)


def graph_capturer(
    device: torch.device,
) -> Callable[[Callable[[], None]], Callable[[], None]] | None:
    """A function that turns launches into a graph's replay; None if there are no graphs."""
    if device.type != "cuda" or target.INTERPRETED:
        return None
    pool = torch.cuda.graph_pool_handle()

    def capture(launch: Callable[[], None]) -> Callable[[], None]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        # In the default mode, other threads' work on the GPU would fail meanwhile.
        with torch.cuda.device(device), torch.cuda.graph(graph, pool, stream, "thread_local"):
            launch()
        return graph.replay

    return capture


def _bucket(count: int) -> int:
    if count > _TOKEN_STEP:
        return -(-count // _TOKEN_STEP) * _TOKEN_STEP
    return 1 << max(count - 1, 0).bit_length()
