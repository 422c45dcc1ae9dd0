"""Fused kernels for language models in bitsandbytes' NF4 format."""

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning", "FusedAttention", "KVCache", "NF4Weight", "alibi_slopes", "attention",
    "fused_qkv", "generate", "linear", "load", "pack", "patch", "run_batched", "score", "unpatch",
]  # fmt: skip

from .cache import KVCache
from .errors import FallbackWarning
from .hf import load, patch, unpatch
from .inference import generate, score
from .layer import FusedAttention
from .nf4 import NF4Weight
from .ops import attention, fused_qkv, linear
from .packing import pack, run_batched
from .positions import alibi_slopes
