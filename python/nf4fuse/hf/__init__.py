"""Puts the kernels into transformers models. Only `modules` imports the extra at its top."""

from .loading import load
from .patching import patch, unpatch

__all__ = ["load", "patch", "unpatch"]
