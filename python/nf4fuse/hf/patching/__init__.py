"""Puts the kernels into a transformers model, by changing the classes of its modules."""

from .api import Report, patch, unpatch

__all__ = ["Report", "patch", "unpatch"]
