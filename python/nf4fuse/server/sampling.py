"""From a request's fields to the sampler's settings, for both protocols."""

import dataclasses
import reprlib
from typing import Any

from ..engine.prompts import PromptReader
from ..engine.sampling import OPTIONS, LogitBias, Sampling
from .bodies import SamplingBody

MAX_BIAS = 100


def sampling_of(body: SamplingBody, usual: Sampling, reader: PromptReader) -> Sampling:
    """A request's sampling settings. `usual` has those of the fields that it leaves out."""
    given = {name: getattr(body, name) for name in OPTIONS if name in body.model_fields_set}
    # Each protocol has checked the others, by its own ranges.
    Sampling.checked(**{k: v for k, v in given.items() if k in SamplingBody.model_fields})
    if "top_k" in given:
        given["top_k"] = max(given["top_k"], 0)
    if body.min_tokens > (most := reader.new_tokens):
        raise ValueError(f"min_tokens of {body.min_tokens} is above the limit of {most} new tokens")
    bias = _logit_bias(body.logit_bias, reader.model.vocabulary)
    return dataclasses.replace(usual, logit_bias=bias, min_tokens=body.min_tokens, **given)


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
