"""Runs a described model on a flat batch, with gradients."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.description import Positions
from ..backends.program import HIDDEN, LAYER_INPUTS, Attention, Mixture, Op, Projection, inputs_of
from ..engine.model import Model
from ..hf import trial
from ..hf.description.model import describe_model
from ..hf.description.precision import precision_of
from ..hf.description.watchers import check_wrappers
from ..hf.families.registry import language_model
from ..hf.gate import backend_for
from ..hf.reasons import UnsupportedError
from ..ops.stepwise import FlatKeys, Stepwise, key_names
from ..torch_compat import without_autocast
from .batch import Batch
from .flat import Flat, flatten
from .head import Head
from .scores import Request, Scores


class Result(NamedTuple):
    scores: Scores
    router_logits: tuple[Tensor, ...] = ()  # of each mixture: [real tokens, experts]


class FusedModel:
    """A model's ops as they are now, for rows of up to `length` tokens. Raises UnsupportedError."""

    def __init__(self, model: Model, length: int) -> None:
        check_wrappers(model.module, model.inner)
        self._model = model
        self._language = language_model(model.inner)
        self._like = model.inner.get_input_embeddings().weight
        if (backend := backend_for(self._like)) is None:
            raise UnsupportedError(model.module, "has no kernels here")
        precision = precision_of(self._like, backend, model.autocast)
        if isinstance(precision, str):
            raise UnsupportedError(model.module, precision)
        self._stepwise = functools.partial(Stepwise, backend, self._like, precision.narrow)
        layers = precision.reader(self._like, backend)
        with model.rope.lock, without_autocast(model.device):
            self._description = describe_model(model.inner, layers, length)

    def score(self, batch: Batch, request: Request) -> Result:
        """Scores the batch's labels on the flat pass.

        The batch must have a label, or ask for routers' logits; and no `why_not_flat`.
        """
        rotary = self._language.family.rotary
        is_relative = not (rotary and rotary.query_factors)
        flat = flatten(
            batch,
            shares=not self._has_dropout(),
            keeps_all=request.router_logits,
            counts_from_zero=is_relative and batch.position_ids is None,
        )
        # Some rotary tables depend on the batch's last position, be it one of padding.
        length = max(batch.positions.max() + 1, *map(len, flat.keys))
        hidden, router_logits = self._run_blocks(flat, int(length))
        real_tokens = self._on_device(flat.places[batch.is_real]) if request.router_logits else None
        by_place = (
            [] if real_tokens is None else [_take(each[0], real_tokens) for each in router_logits]
        )
        if not batch.is_labelled.any():
            return Result({}, tuple(by_place))

        # Rows that share a token may also share its label.
        pairs = np.stack([flat.places[batch.is_labelled], batch.targets[batch.is_labelled]])
        distinct, inverse = map(self._on_device, np.unique(pairs, axis=1, return_inverse=True))
        head = Head(self._description.end, self._stepwise(), request)
        with without_autocast(hidden.device):
            scores = head.score(_take(hidden[0], distinct[0]), distinct[1])
        scores = {name: _take(values, inverse.flatten()) for name, values in scores.items()}
        return Result(scores, tuple(by_place))

    def why_unlike_stock(self) -> str:
        """Compares it with stock on a few tokens, where our tests have not run. "" is a pass."""
        if not trial.is_needed(self._like):
            return ""

        def logits(ids: Tensor) -> Tensor:
            batch = Batch(self._model, ids, ids, None, None)
            flat = flatten(batch, shares=True, keeps_all=True, counts_from_zero=True)
            in_eval_mode = FusedModel(self._model, ids.shape[1])
            hidden, _ = in_eval_mode._run_blocks(flat, ids.shape[1])
            head = Head(in_eval_mode._description.end, self._stepwise(), Request())
            return head.logits(hidden[0])[self._on_device(flat.places)]

        try:
            return trial.why_unlike_stock(
                self._model.inner, "the training pass", logits, self._model.context
            )
        except trial.NoYardstickError as error:
            return f"the training pass cannot be compared with stock ({error})"

    def _run_blocks(self, flat: Flat, length: int) -> tuple[Tensor, list[Tensor]]:
        """The last block's output, and the logits of each router."""
        device = self._like.device
        with self._model.rope.lock, torch.no_grad(), without_autocast(device):
            positions = self._description.positions(length)
        rows = self._on_device(flat.positions)
        tables = {name: table[rows][None] for name, table in positions.tables.items()}
        stepwise = self._stepwise(FlatKeys(flat.keys, flat.starts, device))
        ids = self._on_device(self._description.embedded_ids(flat.ids))
        values = stepwise.run(self._description.start, {"ids": ids})
        carried = {name: values[name] for name in (HIDDEN, LAYER_INPUTS) if name in values}
        borrowed_keys = {name for ops in self._description.blocks for name in _borrowed_keys(ops)}
        router_logits: list[Tensor] = []
        for block, ops in zip(self._language.blocks, self._description.blocks, strict=True):
            # A checkpoint must see all that goes in and out with a gradient.
            inputs = [name for name in (*inputs_of(ops), *_borrowed_keys(ops)) if name in carried]
            outputs = [HIDDEN, *(name for name in _stored_keys(ops) if name in borrowed_keys)]
            routers = [op.logits for op in ops if isinstance(op, Mixture)]
            ops = _with_alibi(ops, positions)
            run = functools.partial(_run_block, stepwise, ops, tables, inputs, outputs + routers)
            if checkpoint := _checkpoint_of(block):
                # Or the reentrant kind would give the block's own parameters no gradients.
                carried[HIDDEN].requires_grad_()
                run = functools.partial(checkpoint, run)
            results = run(*[carried[name] for name in inputs])
            carried.update(zip(outputs, results, strict=False))
            router_logits += results[len(outputs) :]
        return carried[HIDDEN], router_logits

    def _has_dropout(self) -> bool:
        ops = itertools.chain(*self._description.blocks, self._description.end)
        projections = [op for op in ops if isinstance(op, Projection)]
        segments = [segment for op in projections for segment in op.segments]
        return any([lora.dropout for segment in segments for lora in segment.loras])

    def _on_device(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.int64, device=self._like.device)


def _with_alibi(ops: list[Op], positions: Positions) -> list[Op]:
    terms: dict[str, Any] = {"slopes": positions.slopes, "bias": positions.bias}
    return [op._replace(**terms) if isinstance(op, Attention) else op for op in ops]


def _stored_keys(ops: list[Op]) -> list[str]:
    storing = [op for op in ops if isinstance(op, Projection) and op.cache]
    return [name for op in storing for name in key_names(op)]


def _borrowed_keys(ops: list[Op]) -> list[str]:
    """The keys and values that a block reads of an earlier one."""
    read = [name for op in ops if isinstance(op, Attention) for name in key_names(op)]
    return [name for name in read if name not in _stored_keys(ops)]


def _run_block(
    stepwise: Stepwise,
    ops: list[Op],
    tables: dict[str, Tensor],
    inputs: list[str],
    outputs: list[str],
    *tensors: Tensor,
) -> tuple[Tensor, ...]:
    values = stepwise.run(ops, tables | dict(zip(inputs, tensors, strict=True)))
    return tuple([values[name] for name in outputs])


def _take(x: Tensor, rows: Tensor) -> Tensor:
    """x[rows], by the op whose gradient has a fixed order of sums on that device."""
    return x.index_select(0, rows) if x.is_cpu else x[rows]


def _checkpoint_of(block: Any) -> Any:
    """The function that transformers would checkpoint the block with, if any."""
    is_on = getattr(block, "gradient_checkpointing", False) and block.training
    return block._gradient_checkpointing_func if is_on and torch.is_grad_enabled() else None
