"""Marks a model that tensor parallelism has split, and says what this rank holds of it."""

from typing import Any, NamedTuple

from .group import Group

SHARE = "_nf4fuse_share"  # the attribute of a split model, and of its split modules


class Share(NamedTuple):
    """What one rank holds of a model."""

    group: Group
    heads: range  # of the queries
    neighbours: int  # the ranks on its device, with itself


def share_of(module: Any) -> Share | None:
    found: Share | None = vars(module).get(SHARE)
    return found
