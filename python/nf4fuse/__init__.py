"""Fused kernels for language models in bitsandbytes' NF4 format."""

__version__ = "0.1.0"
__all__ = ["FallbackWarning", "NF4Weight", "fused_qkv", "linear", "load", "patch", "unpatch"]

from .errors import FallbackWarning
from .hf import load, patch, unpatch
from .nf4 import NF4Weight
from .ops import fused_qkv, linear
