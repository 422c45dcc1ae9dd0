"""Chooses how to run a model."""

import logging
from typing import Any

from ..hf.families.registry import language_model
from ..hf.reasons import UnsupportedError
from .draft_model import warn_of_no_guesses
from .model import Model
from .padded.transformers_runner import TransformersRunner
from .runner import Limits, Runner
from .slot import slot_of

_log = logging.getLogger("nf4fuse.engine")


def open_runner(model: Model, limits: Limits, draft: Model | None = None) -> Runner[Any]:
    """The engine, if it computes what calling the model would. The model must be in eval mode.

    It reads the model as it is now, so a runner serves one call, job or server.
    """
    found = open_engine(model, limits, draft=draft)
    if model.share and isinstance(found, str):
        raise ValueError(f"a model that tensor_parallel has split needs the engine, but {found}")
    if draft and isinstance(found, str):
        warn_of_no_guesses(f"only the engine takes guesses, and {found}")
    runner = TransformersRunner(model, limits, found) if isinstance(found, str) else found
    _log.info("runner: %s", runner.name)
    return runner


def open_engine(
    model: Model, limits: Limits, widens: bool = False, draft: Model | None = None
) -> Runner[Any] | str:
    """The engine, or the reason why the model cannot run on it. `borrow` explains `widens`."""
    # The rest of the engine needs bitsandbytes, which a model that is not patched may be without.
    if not model.is_patched:
        return "the model is not patched"
    from .paged.compiling import DistrustError
    from .paged.engine import Engine

    try:
        language_model(model.inner)
    except UnsupportedError as error:  # `patch` has reported that
        return error.explain(model.module)
    try:
        return Engine(model, limits, widens, draft)
    except DistrustError as error:
        return str(error)
    except UnsupportedError as error:
        reason = error.explain(model.module)
    if not model.share:
        slot_of(model.inner).warn_once(reason)
    return reason
