"""The step on Triton: launches that were recorded once, and for decode a CUDA graph of them.

Launches freeze their sizes and addresses. So a step is padded to a bucket of sizes, each with its
own input buffer. A padding token stores no key, and a padding sequence has no tokens.
"""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...backends import trust
from ...backends.program import AllReduce
from ...errors import FallbackWarning, LaunchError
from ...kernels import target
from ...kernels.program import Program
from ...kernels.queue import Work, Workspace, replay
from ...kernels.tiles import FUSED_TOKENS
from .graphs import Launch, graph_capturer
from .step import DirectStep, Inputs

_TOKEN_STEP = 128  # buckets double up to this, and then grow by it
# Beside a prompt, padding sequences and spare logits cost next to nothing.
_PROMPT_ROWS = 1, 16, 256
_PADDING = {"tables": -1, "slots": -1}  # the others get zeros, and `starts` its last value


class Sizes(NamedTuple):
    tokens: int
    rows: int
    wanted: int

    @classmethod
    def padded(cls, tokens: int, rows: int, wanted: int) -> "Sizes":
        """The sizes of a step's bucket. There are few buckets, as recording one is slow."""
        tokens, rows = _rounded(tokens), _rounded(rows)
        if rows == tokens:
            return cls(tokens, tokens, tokens)
        coarse = next((size for size in _PROMPT_ROWS if size >= rows), rows)
        rows = max(rows, min(coarse, tokens // 2))
        if wanted <= rows:
            return cls(tokens, rows, rows)
        return cls(tokens, rows, max(_rounded(wanted), min(tokens, FUSED_TOKENS)))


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
        self.graph: Launch | None = None
        self.is_graph_checked = False

    def fill(self, inputs: Inputs | None) -> None:
        """Copies a step's inputs to the device, padded. With none, all is padding."""
        for number, (name, array) in enumerate(zip(Inputs._fields, self._arrays, strict=True)):
            array.fill(inputs.starts[-1] if inputs and name == "starts" else _PADDING.get(name, 0))
            if inputs:
                array[tuple(map(slice, inputs[number].shape))] = inputs[number]
        self._device.copy_(self._host, non_blocking=True)  # pageable memory is read at once


class ReplayedStep:
    def __init__(
        self, program: Program, like: Tensor, vocabulary: int, tables: int, table_width: int,
        graphs: bool,
    ) -> None:  # fmt: skip
        self._program, self._like, self._vocabulary = program, like, vocabulary
        self._tables, self._table_width = tables, table_width
        self.workspace, self._buckets = Workspace(like.device), dict[Sizes, Bucket]()
        self._capture = graph_capturer(like.device) if graphs else None
        self._stand_in: DirectStep | None = None  # the reference, once a kernel has failed

    def run(self, inputs: Inputs) -> Tensor:
        if self._stand_in is None:
            with self._standing_in():
                return self._replay(inputs)
        assert self._stand_in
        return self._stand_in.run(inputs)

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """The reference goes on with the rows under way, whose keys are in the pool."""
        try:
            yield
        except LaunchError as error:
            if any(isinstance(op, AllReduce) for op in self._program.ops):
                raise  # the other ranks are halfway through the step
            trust.withdraw_or_raise(error, self._like)
            self._stand_in = DirectStep(self._program.twin, self._like, self._vocabulary)

    def _warm_up(self, sizes: Sizes) -> None:
        if self._stand_in is None:
            with self._standing_in():
                self._record(sizes, None)

    def _replay(self, inputs: Inputs) -> Tensor:
        sizes = Sizes.padded(len(inputs.ids), len(inputs.lengths), count := len(inputs.wanted))
        if (bucket := self._buckets.get(sizes)) is None:
            bucket = self._record(sizes, inputs)
        else:
            bucket.fill(inputs)
            bucket.graph() if bucket.graph and bucket.is_graph_checked else self._launch(bucket)
        logits = bucket.logits[0, :count]
        if count and not bucket.is_graph_checked:
            self._check_graph(bucket, logits)
        return logits

    def warm_ups(self, tokens: int, rows: int, wanted: int) -> list[Callable[[], object]]:
        """Steps of padding alone: the small buckets, those of decode, and the largest."""
        if target.INTERPRETED:  # nothing is compiled
            return []
        edges = {_rounded(count + 1) for count in range(max(FUSED_TOKENS, rows))}
        counts = [{min(edge, most) for edge in edges} | {most} for most in (tokens, rows, wanted)]
        steps = itertools.product(*counts)
        found = {Sizes.padded(t, min(r, t), min(w, t)) for t, r, w in steps}
        # The largest first, so that the others share its scratch memory.
        ordered = sorted(found - self._buckets.keys(), reverse=True)
        return [functools.partial(self._warm_up, sizes) for sizes in ordered]

    def _record(self, sizes: Sizes, inputs: Inputs | None) -> Bucket:
        """Runs a step in a new bucket. That compiles its kernels, which a capture may not do."""
        (tokens, rows, wanted), tables = sizes, self._tables
        shapes = [(tokens,), (tokens,), (wanted,), (rows + 1,), (rows,)]
        logits = self.workspace.get("logits", (1, wanted, self._vocabulary), self._like.dtype)
        bucket = Bucket([*shapes, (tables, rows, self._table_width), (tables, tokens)], logits)
        bucket.fill(inputs)
        bucket.works = self._program.record(self.workspace, bucket.inputs, (logits,))
        self._buckets[sizes] = bucket
        if self._capture and rows == tokens:
            try:
                bucket.graph = self._capture(functools.partial(self._launch, bucket))
            except Exception as error:  # drivers have kinds of their own
                self._give_up_graphs(_summary(error))
        return bucket

    def _launch(self, bucket: Bucket) -> None:
        replay(bucket.works, self._like.device)

    def _check_graph(self, bucket: Bucket, logits: Tensor) -> None:
        """Repeats as a graph the step that plain launches have just run, and compares."""
        if bucket.graph is None:
            return
        expected, failure = logits.clone(), "one gave other logits"
        logits.fill_(torch.nan)
        try:
            bucket.graph()
            bucket.is_graph_checked = torch.equal(
                *(x.view(torch.uint8) for x in (logits, expected))
            )
        except Exception as error:  # its first launch needs memory too
            failure = _summary(error)
        if not bucket.is_graph_checked:
            self._launch(bucket)
            self._give_up_graphs(failure)

    def _give_up_graphs(self, reason: str) -> None:
        for bucket in self._buckets.values():
            bucket.graph = None
        self._capture = None
        warnings.warn(
            f"nf4fuse decodes without CUDA graphs: {reason}", FallbackWarning, stacklevel=1
        )


def _summary(error: Exception) -> str:
    """An error in words that never vary. With torch's figures, each call would warn anew."""
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU has no room for one"
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _rounded(count: int) -> int:
    if count > _TOKEN_STEP:
        return -(-count // _TOKEN_STEP) * _TOKEN_STEP
    return 1 << max(count - 1, 0).bit_length()
