"""Chooses how to run a model."""

import logging

from .model import Model
from .padded.runner import TransformersRunner
from .runner import Limits, Runner

_log = logging.getLogger("nf4fuse.engine")


def open_runner(model: Model, limits: Limits) -> Runner:
    """The engine, if it computes what calling the model would. The model must be in eval mode.

    It reads the model as it is now, so a runner serves one call, job or server.
    """
    found = _engine(model, limits)
    if model.share and isinstance(found, str):
        raise ValueError(f"a model that tensor_parallel has split needs the engine, but {found}")
    runner = TransformersRunner(model, limits, found) if isinstance(found, str) else found
    _log.info("runner: %s", runner.name)
    return runner


def _engine(model: Model, limits: Limits) -> Runner | str:
    """The engine, or the reason why the model cannot run on it."""
    # The rest of the engine needs bitsandbytes, which a model that is not patched may be without.
    if not model.is_patched:
        return "the model is not patched"
    from ..hf.layers import UnsupportedError
    from .paged.runner import Engine
    from .paged.trial import why_unlike_stock

    try:
        engine = Engine(model, limits)
    except UnsupportedError as error:
        return error.explain(model.module)
    return why_unlike_stock(model) or engine
