"""Puts the kernels into transformers models. The extra is imported with `modules`, on first use."""

from .loading import load
from .patching import patch, unpatch

__all__ = ["load", "patch", "unpatch"]
