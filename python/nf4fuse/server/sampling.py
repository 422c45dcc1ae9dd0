"""From a request's fields to those of Params, for both protocols."""

import reprlib
from collections.abc import Mapping
from typing import Any

from ..engine.params import OPTIONS, LogitBias
from ..engine.prompts import PromptReader
from .bodies import SamplingBody

MAX_BIAS = 100


def sampling_of(
    body: SamplingBody, usual: Mapping[str, Any], reader: PromptReader
) -> dict[str, Any]:
    """A request's sampling settings, as fields of Params. `usual` has those that it leaves out."""
    given = {name: getattr(body, name) for name in OPTIONS if name in body.model_fields_set}
    if body.min_tokens > (most := reader.new_tokens):
        raise ValueError(f"min_tokens of {body.min_tokens} is above the limit of {most} new tokens")
    bias = _logit_bias(body.logit_bias, reader.model.vocabulary)
    return {**usual, **given, "logit_bias": bias, "min_tokens": body.min_tokens}


def _logit_bias(given: dict[str, Any], size: int) -> LogitBias | None:
    values = {}
    for key, value in given.items():
        if not (key.isdecimal() and len(key) < 20 and int(key) < size):
            found = reprlib.repr(key)
            raise ValueError(f"logit_bias has {found}, which is no id among {size} tokens")
        if type(value) not in (int, float) or not abs(value) <= MAX_BIAS:
            found = f"{reprlib.repr(value)} for {key}"
            raise ValueError(f"logit_bias must be from -{MAX_BIAS} to {MAX_BIAS}, got {found}")
        values[int(key)] = float(value)
    return LogitBias.of(values) if values else None
