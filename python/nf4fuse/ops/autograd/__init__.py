"""Runs a validated op on a back end, with gradients where they are needed."""

from .attention import attend
from .projection import can_write_in_place, project

__all__ = ["attend", "can_write_in_place", "project"]
