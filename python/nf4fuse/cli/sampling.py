"""The flags that say how tokens are picked."""

import argparse
import os
import warnings
from collections.abc import Mapping
from typing import Any

from ..engine.generation_config import stated_options, with_generation_config
from ..engine.grammar import checked_schema
from ..engine.model import Model
from ..engine.params import OPTIONS, Params
from ..jobs.lines import read_whole


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in OPTIONS if (value := getattr(args, name)) is not None}
    Params(**given)
    return given


def all_options(
    args: argparse.Namespace, model: Model, given: Mapping[str, Any], usual: Params
) -> dict[str, Any]:
    """The sampling options, with the model's own if asked for. If not, it warns of those."""
    if args.generation_config:
        return with_generation_config(model, given)
    stated = {name: value for name, value in stated_options(model).items() if name not in given}
    if unused := [f"{k}={v}" for k, v in stated.items() if v != getattr(usual, k)]:
        message = (
            f"the model's own settings, {', '.join(unused)}, need --generation-config to apply"
        )
        warnings.warn(message, stacklevel=1)
    return dict(given)


def read_schema(value: str) -> str:
    """The grammar of --json-schema, which is a JSON object or a file that holds one."""
    if value.lstrip().startswith("{") and not os.path.exists(value):
        return checked_schema("--json-schema", value)
    name = f"the schema in {value}"
    try:
        data = read_whole(value, name)
    except OSError as error:
        found = f"{value[:100]!r}: {error.strerror}"
        raise ValueError(f"--json-schema must be a JSON object or a file, got {found}") from None
    return checked_schema(name, data)
