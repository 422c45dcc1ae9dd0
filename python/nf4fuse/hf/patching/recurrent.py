"""The program of a block that has a Gated DeltaNet, with its state in a transformers cache."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...allocation import allocate_tokens
from ...backends.delta_net import DeltaNet, StatePages, Transition
from ...backends.program import HIDDEN, Op, Projection, inputs_of
from ...ops.stepwise import FlatKeys, Stepwise
from ..families.record import Arguments
from .maker import Maker

_OF_DOCUMENTS = "cu_seq_lens_q", "seq_idx"


class RecurrentProgram:
    """Its ops are cut at the DeltaNet, whose state depends on the caller's cache."""

    def __init__(self, ops: Sequence[Op], maker: Maker, layer: int, config: Any) -> None:
        self.config = config
        projection, op, *rest = ops
        assert isinstance(projection, Projection) and isinstance(op, DeltaNet)
        self._op = op._replace(state=None)
        self._maker = maker
        self._layer = layer
        self._names = projection.outs
        self._widths = [segment.heads * segment.head_dim for segment in projection.segments]
        if maker.precision is None:
            self._program = maker.backend.prepare([projection], [HIDDEN], self._names)
        else:
            self._run_stepwise = maker.stepwise([projection], [HIDDEN], self._names)
        self._finish_inputs = [HIDDEN, *(name for name in inputs_of(rest) if name != HIDDEN)]
        self._finish = maker.function(rest, self._finish_inputs, HIDDEN)

    def why_not(self, arguments: Arguments) -> str | None:
        """Why this call may not take it. Its arguments include "cache"."""
        if given := [name for name in _OF_DOCUMENTS if arguments.get(name) is not None]:
            return f"the call gives {given[0]}"
        mask = arguments.get("attention_mask")
        if mask is not None and mask.shape != arguments["hidden_states"].shape[:2]:
            return "its mask is not one of padding"
        if (cache := arguments["cache"]) is None:
            return None
        if cache.is_recording_past(self._layer):
            return "its cache keeps every token's state"
        if torch.is_grad_enabled() and cache.get_recurrent_state(self._layer) is not None:
            return "autograd follows its cache's state"
        return None

    def run(self, x: Tensor, mask: Tensor | None, cache: Any) -> Tensor:
        B, T, _ = x.shape
        # Stock clears the padding after the norm, which makes zeros of zeros.
        values = self._project(x if mask is None else (x * mask[..., None]).to(x.dtype))
        flat = {name: values[name].view(1, B * T, -1) for name in self._op.inputs}
        if torch.is_grad_enabled():
            rows = list(np.arange(B * T).reshape(B, T))
            keys = FlatKeys(rows, list(range(0, B * T + 1, T)), x.device)
            out = Stepwise(self._maker.backend, x, None, keys).run([self._op], flat)[self._op.out]
            if cache is not None:
                with torch.no_grad():
                    self._recur(flat, B, cache)
        else:
            out = self._recur(flat, B, cache)
        values |= {HIDDEN: x, self._op.out: out.view(B, T, -1)}
        return self._finish(*[values[name] for name in self._finish_inputs])

    def _project(self, x: Tensor) -> dict[str, Tensor]:
        if self._maker.precision is not None:
            return dict(zip(self._names, self._run_stepwise(x), strict=True))
        outs = tuple([allocate_tokens(x, width) for width in self._widths])
        self._program.run((x,), outs)
        return dict(zip(self._names, outs, strict=True))

    def _recur(self, flat: dict[str, Tensor], rows: int, cache: Any) -> Tensor:
        """The op's output. The cache gets the state after it."""
        v = flat[self._op.inputs[2]]
        out = allocate_tokens(v, v.shape[2])
        indices = functools.partial(torch.tensor, dtype=torch.int32, device=v.device)
        values = flat | {"starts": indices(range(0, v.shape[1] + 1, v.shape[1] // rows))}
        if cache is None:
            self._maker.backend.run([self._op], values, {self._op.out: out})
            return out
        pages, has_state = self._take_state(flat, rows, cache)
        steps = [Transition(rows + row if has_state else -1, row) for row in range(rows)]
        values["states"] = indices([list(zip(*steps, strict=True))])
        self._maker.backend.run([self._op._replace(state=pages)], values, {self._op.out: out})
        cache.update_recurrent_state(pages.matrices[:rows], self._layer)
        return out

    def _take_state(
        self, flat: dict[str, Tensor], rows: int, cache: Any
    ) -> tuple[StatePages, bool]:
        """Pages whose second half has the cache's state, if any. It gets the new tokens' inputs."""
        rule = self._op.rule
        shapes = rule.state("")
        matrices = cache.get_recurrent_state(self._layer)
        convolved = [flat[name] for name in self._op.inputs[:3]]
        inputs = torch.cat(convolved, 2).view(rows, -1, len(rule.filters))
        seen = cache.update_conv_state(inputs.mT, self._layer, conv_kernel_size=rule.history + 1)
        pages = StatePages(
            inputs.new_empty(2 * rows, *shapes.matrices, dtype=torch.float32),
            inputs.new_empty(2 * rows, *shapes.log),
            0,
        )
        if matrices is not None:
            pages.matrices[rows:] = matrices
            earlier = seen[..., -inputs.shape[1] - rule.history : -inputs.shape[1]]
            pages.log[rows:, : rule.history, : len(rule.filters)] = earlier.mT
        return pages, matrices is not None
