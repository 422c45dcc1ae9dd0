"""The step on Triton: launches that were recorded once, and for decode a CUDA graph of them.

Launches freeze their sizes and addresses. So a step is padded to a bucket of sizes, each with its
own input buffer. A padding token stores no key. A padding sequence has no tokens, and so no state.
In decode, the sampler is the last launch, so the graph ends in tokens.

Between calls, the cache and the scratch memory are freed. A recorded launch holds tensors, and so
follows them to their new memory. A graph holds addresses, and is captured again if one has changed.
"""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..allocation import restore_storage
from ..backends import reference, trust
from ..backends.delta_net import Transition
from ..backends.program import LOGITS, AllReduce, Attention, Op
from ..backends.sampler import DRAW_WORDS, Draw, encode
from ..backends.step import DirectStep, Inputs, Step, StepSpec
from ..errors import FallbackWarning, LaunchError
from . import sampler, target
from .graphs import Launch, graph_capturer
from .program import Program
from .queue import Recorder, Work, Workspace, replay
from .tiles import FUSED_TOKENS

_TOKEN_STEP = 128  # buckets double up to this, and then grow by it
# Beside a prompt, padding sequences and spare logits cost next to nothing.
_PROMPT_ROWS = 1, 16, 256
_EDIT_WORDS = 2**14  # for each row of a bucket. With more edits and masks, the sampler runs apart.
_PADDING = {"tables": -1, "slots": -1}  # the others get zeros, and starts their last value


class Sizes(NamedTuple):
    tokens: int
    rows: int
    wanted: int

    @classmethod
    def padded(cls, tokens: int, rows: int, wanted: int) -> "Sizes":
        """The sizes of a step's bucket. There are few buckets, as recording one is slow."""
        tokens = _rounded(tokens)
        rows = _rounded(rows)
        if rows == tokens:
            return cls(tokens, tokens, tokens)
        coarse = next((size for size in _PROMPT_ROWS if size >= rows), rows)
        rows = max(rows, min(coarse, tokens // 2))
        if wanted <= rows:
            return cls(tokens, rows, rows)
        return cls(tokens, rows, max(_rounded(wanted), min(tokens, FUSED_TOKENS)))


class Bucket:
    """Fixed buffers, and the launches that read them."""

    def __init__(self, sizes: Sizes, spec: StepSpec, out: Tensor) -> None:
        tokens, rows, wanted = sizes
        shapes = {
            "ids": (tokens,),
            "angles": (tokens,),
            "wanted": (wanted,),
            "starts": (rows + 1,),
            "lengths": (rows,),
            "tables": (spec.tables, rows, spec.table_width),
            "slots": (spec.tables, tokens),
            "states": (spec.state_tables, len(Transition._fields), rows),
            "wanted_starts": (rows + 1,),
            "wanted_lengths": (rows,),
        }
        all_shapes = [shapes[name] for name in Inputs._fields]
        self.is_decode = rows == tokens
        self.samples = self.is_decode and spec.output == LOGITS
        all_shapes.append((1 + self.samples * rows * (DRAW_WORDS + _EDIT_WORDS),))
        # All inputs are one copy. Each starts on 16 bytes, or Triton would compile variants.
        edges = np.cumsum([0, *(-(-math.prod(shape) // 4) * 4 for shape in all_shapes)]).tolist()
        with torch.inference_mode(False):  # a later call may be outside that mode
            self._host = torch.empty(edges[-1], dtype=torch.int32, device="cpu")
            self._device = torch.empty_like(self._host, device=out.device)
        spans = list(zip(edges, all_shapes, strict=False))
        self._arrays = [self._host[at : at + math.prod(s)].view(s).numpy() for at, s in spans]
        *inputs, self.words = (self._device[at : at + math.prod(s)].view(s) for at, s in spans)
        self.inputs = tuple(inputs)
        self._first_word = edges[-2]
        self.out = out
        self.tokens: Tensor | None = None  # if it samples
        self._drawn: int | None = None  # the count of the last draws, if it has taken them
        self.works: list[Work] = []
        self.buffers: list[Tensor] = []  # of scratch memory, which the works use
        self.is_suspended = False
        self.graph: Launch | None = None
        self.graph_addresses: list[int] = []
        self.is_graph_checked = False

    def fill(self, inputs: Inputs | None, draws: Sequence[Draw]) -> None:
        """Copies a step's inputs to the device, padded. With none, all is padding."""
        *arrays, own_words = self._arrays
        for number, (name, array) in enumerate(zip(Inputs._fields, arrays, strict=True)):
            is_starts = name.endswith("starts")
            array.fill(inputs[number][-1] if inputs and is_starts else _PADDING.get(name, 0))
            if inputs and array.size:
                array[tuple(map(slice, inputs[number].shape))] = inputs[number]
        words = encode(draws if self.samples else ())
        fits = self.samples and len(words) <= len(own_words)
        self._drawn = len(draws) if fits else None
        words = words if fits else encode(())
        own_words[: len(words)] = words
        end = self._first_word + len(words)
        # Pageable memory is read at once.
        self._device[:end].copy_(self._host[:end], non_blocking=True)

    def drawn_tokens(self) -> Tensor | None:
        """The tokens of the last draws that it was given, or None if they must run apart."""
        if self.tokens is None or self._drawn is None:
            return None
        return self.tokens[: self._drawn]

    def launch(self) -> None:
        replay(self.works, self._device.device)


class ReplayedStep:
    def __init__(self, ops: Sequence[Op], spec: StepSpec, workspace: Workspace) -> None:
        self.workspace = workspace
        self._program = Program(ops, Inputs._fields, [spec.output])
        self._spec = spec
        self._pages = [op.pages.keys for op in ops if isinstance(op, Attention)]
        self._buckets: dict[Sizes, Bucket] = {}
        self._capture = graph_capturer(spec.like.device) if spec.may_capture else None
        self._has_graphs = self._capture is not None
        self._stand_in: DirectStep | None = None  # the reference, once a kernel has failed

    def run(self, inputs: Inputs) -> Tensor:
        if self._stand_in is None:
            with self._standing_in():
                return self._replay(inputs, ()).out[0, : len(inputs.wanted)]
        assert self._stand_in
        return self._stand_in.run(inputs)

    def run_and_sample(self, inputs: Inputs, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
        if self._stand_in is None:
            with self._standing_in():
                bucket = self._replay(inputs, draws)
                logits = bucket.out[0, : len(inputs.wanted)]
                if (tokens := bucket.drawn_tokens()) is not None:
                    return logits, tokens
                return logits, sampler.sample(logits, draws)
        assert self._stand_in
        return self._stand_in.run_and_sample(inputs, draws)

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

    def suspend(self) -> None:
        for bucket in self._buckets.values():
            bucket.is_suspended = True
        self.workspace.free()
        self._has_graphs = self._capture is not None  # the next call may have room for them

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """The reference goes on with the rows under way, whose keys are in the pool."""
        try:
            yield
        except LaunchError as error:
            if any(isinstance(op, AllReduce) for op in self._program.ops):
                raise  # the other ranks are halfway through the step
            trust.withdraw_or_raise(error, self._spec.like)
            self._stand_in = DirectStep(self._program.twin, self._spec, reference.sample)

    def _warm_up(self, sizes: Sizes) -> None:
        if self._stand_in is None:
            with self._standing_in():
                self._record(sizes, None, ())

    def _replay(self, inputs: Inputs, draws: Sequence[Draw]) -> Bucket:
        count = len(inputs.wanted)
        sizes = Sizes.padded(len(inputs.ids), len(inputs.lengths), count)
        bucket = self._buckets.get(sizes)
        if bucket is None:
            bucket = self._record(sizes, inputs, draws)
        else:
            if bucket.is_suspended:
                self._resume(bucket)
            bucket.fill(inputs, draws)
            if bucket.graph and bucket.is_graph_checked:
                bucket.graph()
            else:
                bucket.launch()
        if count and not bucket.is_graph_checked:
            outs = [bucket.out[0, :count]]
            if (tokens := bucket.drawn_tokens()) is not None:
                outs.append(tokens)
            self._check_graph(bucket, outs)
        return bucket

    def _record(self, sizes: Sizes, inputs: Inputs | None, draws: Sequence[Draw]) -> Bucket:
        """Runs a step in a new bucket. That compiles its kernels, which a capture may not do."""
        spec = self._spec
        recorder = Recorder(self.workspace)
        out = recorder.scratch(spec.output, (1, sizes.wanted, spec.width), spec.like.dtype)
        bucket = Bucket(sizes, spec, out)
        bucket.fill(inputs, draws)
        self._program.record(recorder, bucket.inputs, (out,))
        if bucket.samples:
            with target.guard(out.device):
                bucket.tokens = sampler.launch(recorder, out, bucket.words, sizes.wanted)
        bucket.works = recorder.works
        bucket.buffers = list(recorder.buffers)
        self._buckets[sizes] = bucket
        self._capture_graph(bucket)
        return bucket

    def _resume(self, bucket: Bucket) -> None:
        for buffer in bucket.buffers:
            restore_storage(buffer)
        self._capture_graph(bucket)
        bucket.is_suspended = False

    def _capture_graph(self, bucket: Bucket) -> None:
        """Gives a bucket of decode a graph, unless it has one for the memory that it now uses."""
        if not (self._capture and self._has_graphs and bucket.is_decode):
            return
        addresses = list(map(Tensor.data_ptr, (*self._pages, *bucket.buffers)))
        if bucket.graph and addresses == bucket.graph_addresses:
            return
        bucket.graph = None
        bucket.graph_addresses = addresses
        bucket.is_graph_checked = False
        try:
            bucket.graph = self._capture(bucket.launch)
        except Exception as error:  # drivers have kinds of their own
            self._give_up_graphs(_summary(error))

    def _check_graph(self, bucket: Bucket, outs: list[Tensor]) -> None:
        """Repeats as a graph the step that plain launches have just run, and compares."""
        if bucket.graph is None:
            return
        found = [out.view(torch.uint8) for out in outs]
        expected = [each.clone() for each in found]
        failure = "one gave other logits"
        for each in found:
            each.fill_(0xFF)  # NaN, and no token
        try:
            bucket.graph()
            bucket.is_graph_checked = all(map(torch.equal, found, expected))
        except Exception as error:  # its first launch needs memory too
            failure = _summary(error)
        if not bucket.is_graph_checked:
            bucket.launch()
            self._give_up_graphs(failure)

    def _give_up_graphs(self, reason: str) -> None:
        for bucket in self._buckets.values():
            bucket.graph = None
        self._has_graphs = False
        message = f"nf4fuse decodes without CUDA graphs: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=1)


def prepare_step(ops: Sequence[Op], spec: StepSpec, sibling: Step | None = None) -> Step:
    if isinstance(sibling, ReplayedStep):
        return ReplayedStep(ops, spec, sibling.workspace)
    return ReplayedStep(ops, spec, Workspace(spec.like.device))


def _summary(error: Exception) -> str:
    """An error in words that never vary. With torch's figures, each call would warn anew."""
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU has no room for one"
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _rounded(count: int) -> int:
    if count > _TOKEN_STEP:
        return -(-count // _TOKEN_STEP) * _TOKEN_STEP
    return 1 << max(count - 1, 0).bit_length()
