"""The Triton back end."""

from .launch_attention import attend
from .launch_projection import dequantize, project

__all__ = ["attend", "dequantize", "project"]
