"""NF4FUSE_DISABLE, which turns GPU features off, to find the one that a card gets wrong."""

import functools

from . import _C

_VARIABLE = "NF4FUSE_DISABLE"
_FEATURES = "graphs", "overlap"  # CUDA graphs, and programmatic dependent launch


def disabled() -> frozenset[str]:
    return _parse(_C.getenv(_VARIABLE) or "")


@functools.cache
def _parse(text: str) -> frozenset[str]:
    names = frozenset(text.lower().replace(",", " ").split())
    if not names.issubset(_FEATURES):
        raise ValueError(f"{_VARIABLE} takes {' and '.join(_FEATURES)}, with commas, got {text!r}")
    return names
