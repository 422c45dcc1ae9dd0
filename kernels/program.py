"""Prepared ops on Triton: the first run records its launches, and later ones replay them."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise, repeat
from typing import NamedTuple

from torch import Tensor

from .. import _C
from ..backends import reference, trust
from ..backends.delta_net import DeltaNet
from ..backends.program import Attention, FlatBatch, Mixture, Op, Projection
from ..backends.projection import Norm, Prologue, Rotary, Segment
from ..backends.walk import Walk, last_tokens
from ..checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor
from ..errors import LaunchError
from . import delta_net, launch_attention, launch_experts, launch_projection, prologue, target
from .queue import Queue, Recorder, Work, Workspace, replay
from .rebinding import AmbiguousError, Rebindable
from .tiles import FUSED_TOKENS

_MOST_RECORDINGS = 8  # a growing cache has new strides now and then, and never the old ones again


class GatedProjection(NamedTuple):
    """An op of this back end: out = activation(first segment) * second segment."""

    projection: Projection
    activation: str

    @property
    def outs(self) -> tuple[str, ...]:
        return self.projection.outs


class Program:
    def __init__(self, ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.ops = _with_gates_folded(ops, outputs)
        self._inputs = inputs
        self._outputs = outputs
        self._recordings: dict[Hashable, Rebindable] = {}
        self.twin = reference.prepare(ops, inputs, outputs)

    def run(self, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        try:
            self._launch(inputs, outputs)
        except LaunchError as error:
            trust.withdraw_or_raise(error, outputs[0])
            self.twin.run(inputs, outputs)

    def _launch(self, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        B, *_, T, _ = outputs[0].shape  # the first is no cache
        device = outputs[0].device
        if B * T > FUSED_TOKENS:  # the host's time is lost in it
            return self.walk(Queue(device), inputs, outputs)
        if outputs[1:]:
            outputs = outputs[0], *map(last_tokens, outputs[1:], repeat(T))
        key = _C.layouts(bound := inputs + outputs, ())
        if recording := self._recordings.get(key):
            return replay(recording.bind(bound, device), device)
        workspace = Workspace(device)
        works = self.record(Recorder(workspace), inputs, outputs)
        if len(self._recordings) >= _MOST_RECORDINGS:
            self._recordings = {}
        if key:
            with contextlib.suppress(AmbiguousError):
                self._recordings[key] = Rebindable(works, bound, workspace.buffers)
        return None

    def record(
        self, recorder: Recorder, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]
    ) -> list[Work]:
        """Runs the ops, and gives work that runs them again on what these tensors then hold."""
        self.walk(recorder, inputs, outputs)
        return recorder.works

    def walk(self, queue: Queue, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        given = dict(zip(self._inputs, inputs, strict=True))
        wanted = dict(zip(self._outputs, outputs, strict=True))
        for name, tensor in (*given.items(), *wanted.items()):
            check_tensor(name, tensor, (*FLOAT_DTYPES, *INDEX_DTYPES), queue.device)
        with target.guard(queue.device):
            walk = Walk(_Kernels(queue), given, wanted)
            for op in self.ops:
                if isinstance(op, GatedProjection):
                    arguments = walk.projection_arguments(op.projection)
                    launch_projection.launch(queue, *arguments, gate=op.activation)
                else:
                    walk.run_op(op)


def prepare(ops: Sequence[Op], inputs: Sequence[str], outputs: Sequence[str]) -> Program:
    return Program(ops, inputs, outputs)


def run(ops: Sequence[Op], inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
    program = Program(ops, list(inputs), list(outputs))
    tensors = tuple(inputs.values()), tuple(outputs.values())
    like = tensors[1][0]
    try:
        program.walk(Queue(like.device), *tensors)
    except LaunchError as error:
        trust.withdraw_or_raise(error, like)
        program.twin.run(*tensors)


def _with_gates_folded(ops: Sequence[Op], outputs: Sequence[str]) -> list[Op | GatedProjection]:
    """A gate moves from the prologue of an op to the epilogue of the op that computes it."""
    folded: list[Op | GatedProjection] = list(ops)
    for i, (up, down) in enumerate(pairwise(ops)):
        if not (isinstance(up, Projection) and isinstance(down, Projection) and down.activation):
            continue
        is_private = up.outs == (down.gate, down.x) and set(up.outs).isdisjoint(outputs)
        if is_private and launch_projection.share_a_kernel(up.segments):
            folded[i] = GatedProjection(up._replace(outs=(down.x,)), down.activation)
            folded[i + 1] = down._replace(activation=None, gate=None)
    return folded


class _Kernels:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.scratch = queue.scratch
        self.call = queue.call

    def project(
        self, x: Tensor, segments: Sequence[Segment], rotary: Rotary | None,
        outs: Sequence[Tensor], steps: Prologue,
    ) -> None:  # fmt: skip
        launch_projection.launch(self._queue, x, segments, rotary, outs, steps)

    def attend(self, q: Tensor, op: Attention, batch: FlatBatch, out: Tensor) -> None:
        launch_attention.launch_paged(self._queue, q, op, batch, out)

    def mix(
        self, x: Tensor, logits: Tensor, op: Mixture, residual: Tensor | None, out: Tensor
    ) -> None:
        launch_experts.mix(self._queue, x, logits, op, residual, out)

    def recur(
        self,
        inputs: Sequence[Tensor],
        op: DeltaNet,
        starts: Tensor,
        states: Tensor | None,
        out: Tensor,
    ) -> None:
        delta_net.launch(self._queue, inputs, op, starts, states, out)

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None, out: Tensor) -> None:
        prologue.launch(self._queue, x, Prologue(norm), residual, out)
