"""The sampling settings that a model's authors saved with it."""

import warnings
from collections.abc import Mapping
from typing import Any

from .model import Model
from .params import OPTIONS, Params

# Others that change transformers' tokens, each with the value at which it does nothing.
_NOT_BUILT: dict[str, Any] = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


def stated_options(model: Model) -> dict[str, Any]:
    """The `OPTIONS` that the model states. Its temperature counts only with `do_sample`."""
    config = getattr(model.inner, "generation_config", None)
    stated = {name: getattr(config, name, None) for name in OPTIONS}
    if not (samples := getattr(config, "do_sample", None)):
        stated["temperature"] = None if samples is None else 0.0
    elif stated["temperature"] is None:
        stated["temperature"] = 1.0
    if stated["top_k"] == -1:  # vLLM's way to turn it off
        stated["top_k"] = 0
    return {name: value for name, value in stated.items() if value is not None}


def with_generation_config(model: Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a caller gave, and the model's own for the rest."""
    config = getattr(model.inner, "generation_config", None)
    ignored = [
        name for name, off in _NOT_BUILT.items() if getattr(config, name, None) not in (None, off)
    ]
    if ignored:
        message = f"the model's generation_config sets {', '.join(ignored)}, which nf4fuse ignores"
        warnings.warn(message, stacklevel=4)
    own = {name: value for name, value in stated_options(model).items() if name not in given}
    try:
        Params(**own)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in the model's generation_config, {error}") from None
    return own | dict(given)
