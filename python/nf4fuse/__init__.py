"""Fused kernels for language models in bitsandbytes' NF4 format."""

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning", "FusedAttention", "KVCache", "NF4Weight", "alibi_slopes", "attention",
    "fused_qkv", "linear", "load", "patch", "unpatch",
]  # fmt: skip

from .cache import KVCache
from .errors import FallbackWarning
from .hf import load, patch, unpatch
from .layer import FusedAttention
from .nf4 import NF4Weight
from .ops import attention, fused_qkv, linear
from .positions import alibi_slopes
