"""Chooses between the flat pass on our ops, and calling the model."""

import logging
import warnings
import weakref
from typing import TYPE_CHECKING, Any

from ..engine.model import Model
from ..errors import FallbackWarning
from ..hf.families.registry import language_model
from ..hf.reasons import UnsupportedError
from ..torch_compat import is_traced
from .batch import Batch

if TYPE_CHECKING:
    from .fused import FusedModel

_LAST_POSITION = 2**20  # the rotary tables are computed up to a batch's last one
_log = logging.getLogger("nf4fuse.training")
_warned: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()  # by model


def fuse(model: Model, length: int) -> "FusedModel | str":
    """The model's ops for rows of that length, or the reason why it must be called."""
    if not model.is_patched:
        return "the model is not patched"
    from .fused import FusedModel  # it needs bitsandbytes, which other models may be without

    if model.share:
        raise ValueError("a model that tensor_parallel has split cannot be trained")
    try:
        fused = FusedModel(model, length)
    except UnsupportedError as error:
        return error.explain(model.module)
    return fused.why_unlike_stock() or fused


def choose(model: Model, batch: Batch) -> "FusedModel | None":
    """The model's ops, if they can score this batch. Otherwise the user is told why."""
    if is_traced():
        return None
    if reason := batch.why_not_flat():
        warn_once(model, reason, kind="a batch that is not flat")
        return None
    found = _why_other_positions(model, batch) or fuse(model, batch.ids.shape[1])
    if isinstance(found, str):
        warn_once(model, found)
        return None
    _log.debug("the batch runs flat")
    return found


def _why_other_positions(model: Model, batch: Batch) -> str | None:
    last = batch.positions.max()
    if batch.positions.min() < 0 or last > max(_LAST_POSITION, batch.ids.shape[1]):
        return f"a position is negative, or past {_LAST_POSITION}"
    if model.rope.dynamic_from is not None and last + 1 >= model.rope.dynamic_from:
        return "its rotary table depends on the longest row so far"
    return None


def warn_once(model: Model, reason: str, kind: str | None = None) -> None:
    """Warns once for each kind of reason, unless `patch` has given it, or was never called."""
    _log.debug("the model is called, as %s", reason)
    if not model.is_patched or not _is_of_a_fused_family(model):
        return
    warned = _warned.setdefault(model.inner, set())
    if (kind or reason) not in warned:
        warned.add(kind or reason)
        message = f"nf4fuse calls the model for its logits, and computes its padding too: {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=1)


def _is_of_a_fused_family(model: Model) -> bool:
    try:
        language_model(model.inner)
    except UnsupportedError:
        return False
    return True
