"""Compiles a transformers model for the engine, and keeps the result from call to call.

A model has one kept copy, which is lent to one caller at a time. Callers who find it out compile
their own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import backends, features
from ...backends import Backend, reference, trust
from ...backends.program import PagedState
from ...hf import trial
from ...hf.description.layers import HALVES, LayerReader
from ...hf.description.model import describe_model, text_modules
from ...hf.description.watchers import check_wrappers
from ...hf.families.registry import attention_of, language_model
from ...hf.reasons import UnsupportedError
from ...hf.snapshot import Snapshot
from ...torch_compat import SeesMoves, buffers_of, without_autocast
from ..model import Model
from ..slot import slot_of
from .compiled import CompiledModel
from .trial import why_unlike_stock


class DistrustError(Exception):
    """The engine's kernels may not run here, or it failed its trial. The user has been told."""


class Loan(NamedTuple):
    """A compiled model, with all that it came from."""

    compiled: CompiledModel
    key: object
    is_widened: bool
    snapshot: Snapshot
    # Rotary tables and scales are computed from buffers, so their values count too.
    buffers: list[tuple[Tensor, Tensor]]  # each, and a copy

    def holds(self, model: Model) -> bool:
        if not self.snapshot.holds(model.inner):
            return False
        return all([_are_equal(buffer, copy) for buffer, copy in self.buffers])


def borrow(model: Model, widens: bool = False) -> Loan:
    """The compiled model. Raises UnsupportedError or DistrustError if the engine cannot run it.

    With `widens`, or under autocast, NF4 layers of 16 bits in a float32 model take float32.
    """
    check_wrappers(model.module, model.inner)
    like = model.inner.get_input_embeddings().weight
    if like.dtype in HALVES and model.autocast not in (None, like.dtype):
        raise UnsupportedError(
            model.module, f"is in {like.dtype}, under autocast to {model.autocast}"
        )
    backend = _backend(model, like)
    widens = widens or model.autocast is not None
    needs_trial = not model.share and trial.is_needed(like)  # `load` has tried a split model
    disabled = features.disabled() if backend.TRAITS.compiles else None
    key = backend, disabled, model.context, model.adapters, needs_trial

    loan: Loan | None = slot_of(model.inner).take()
    if loan and loan.key == key and (widens or not loan.is_widened) and loan.holds(model):
        return loan
    loan = _compile(model, backend, widens, key)
    if needs_trial:
        if reason := why_unlike_stock(model, loan.compiled):
            raise DistrustError(reason)
        if not loan.holds(model):  # stock's first call sets some attributes
            loan = _compile(model, backend, widens, key)
    return loan


def give_back(model: Model, loan: Loan) -> None:
    """Keeps a compiled model for the next call, where that is safe.

    Only a patched class tells of a move to another device, before which it must be dropped. And
    the ranks of a split model must all compile at the same time.
    """
    if issubclass(type(model.inner), SeesMoves) and not model.share:
        slot_of(model.inner).put(loan)


def _compile(model: Model, backend: Backend, widens: bool, key: object) -> Loan:
    rope = model.rope
    if len(set(rope.switches)) > 1 or model.context > (rope.dynamic_from or model.context):
        raise UnsupportedError(model.module, "has rotary tables that depend on a row's length")
    like = model.inner.get_input_embeddings().weight
    layers = LayerReader(like.dtype, like.device, backend.TRAITS.widest_head, widens)
    descriptions = {}
    with torch.inference_mode(False), torch.no_grad(), without_autocast(like.device):
        for adapter in reversed(model.adapters):  # which leaves None active
            model.activate(adapter)
            with rope.lock:
                description = describe_model(model.inner, layers, model.context)
            descriptions[adapter] = description._replace(
                positions=rope.locking(description.positions)
            )
        modules = text_modules(model.inner)
        buffers = [
            each for part in modules for each in buffers_of(part).values() if each is not None
        ]
        copies = [(buffer, buffer.clone()) for buffer in buffers]
    if not any(isinstance(state, PagedState) for state in descriptions[None].states):
        raise UnsupportedError(model.module, "has no block with attention")

    switch = rope.switches[0] if rope.switches else model.context
    # A capture that failed on one rank alone would put the ranks out of step.
    compiled = CompiledModel(descriptions, backend, model.context, switch, not model.share)
    snapshot = Snapshot(modules, like.device, _functions(model, modules))
    return Loan(compiled, key, layers.has_widened, snapshot, copies)


def _functions(model: Model, modules: list[nn.Module]) -> set[tuple[Any, str]]:
    """The functions that the ops stand in for, each as an owner and a name."""
    language = language_model(model.inner)
    attention = next(
        filter(None, (attention_of(each, language.family) for each in language.blocks))
    )
    replaced = {pair for kind in set(map(type, modules)) for pair in getattr(kind, "replaces", ())}
    return {*replaced, (attention, "attention_function")}


def _backend(model: Model, like: Tensor) -> Backend:
    backend = backends.find(None, like)
    if not isinstance(backend, str):
        return backend
    trust.warn_once(backend)
    if model.share:  # stock code cannot run it
        return reference
    raise DistrustError(f"the model has no kernels here: {backend}")


def _are_equal(buffer: Tensor, copy: Tensor) -> bool:
    return buffer.dtype is copy.dtype and buffer.device == copy.device and torch.equal(buffer, copy)
