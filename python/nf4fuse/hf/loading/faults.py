"""Turns transformers' loading report into one error, which names the tensors."""

import contextlib
import logging
import threading
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from ..multimodal import text_uses

_NAMED = 4  # tensors of each kind


def some_of(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(sorted(names)[:_NAMED]) + more


def wrong_shape(name: str, stored: Any, needed: Any) -> str:
    return f"{name} has shape {tuple(stored)} where {tuple(needed)} is needed"


def check_report(model: Any, report: Mapping[str, Any]) -> None:
    """Tensors that the model has no place for are no fault, but may explain one."""
    faults = [some_of([wrong_shape(*each) for each in report["mismatched_keys"]])]
    for name, text in list(report.get("conversion_errors", {}).items())[:1]:
        # The text is a traceback, the error's message, and a line of transformers' own.
        cause = text.rpartition("\nError")[0].splitlines()[-1:]
        if "OutOfMemoryError: " in text:
            raise torch.OutOfMemoryError(*cause)
        faults.append(f"{name} cannot be made from its tensors: {' '.join(cause)}")
    missing = set(report["missing_keys"]) - set(report.get("conversion_errors", ()))
    if missing := {name for name in missing if text_uses(model, name)}:
        faults.append(f"the checkpoint lacks {some_of(missing)}")
        if unexpected := report["unexpected_keys"]:
            faults.append(f"it has {some_of(unexpected)}, which the model has no place for")
    if any(faults):
        raise ValueError("; ".join(filter(None, faults)))


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Turns a failed load into an error that names the tensors.

    transformers logs a table with tracebacks in it, and raises an error that names nothing.

    Here the error says it all, and the table is shown only after a load that went well.
    """
    logger = logging.getLogger("transformers.modeling_utils")
    thread = threading.get_ident()
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if is_report := record.thread == thread and "LOAD REPORT" in record.getMessage():
            held.append(record)
        return not is_report

    logger.addFilter(passes)
    try:
        yield
    except RuntimeError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)  # the report is only there
        if report := frame.f_locals.get("loading_info"):
            check_report(frame.f_locals.get("model"), vars(report))
        raise
    finally:
        logger.removeFilter(passes)
    for record in held:
        logger.handle(record)
