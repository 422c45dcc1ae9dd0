"""From any list of prompts to the batches that a model wants, and back."""

from .batched import run_batched
from .packer import pack

__all__ = ["pack", "run_batched"]
