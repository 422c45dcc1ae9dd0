"""The public operations. Each validates its arguments and describes them for a back end."""

from .attention import attention
from .projection import fused_qkv, linear

__all__ = ["attention", "fused_qkv", "linear"]
