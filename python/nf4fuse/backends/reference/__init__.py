"""The ops in plain PyTorch: their definition, and the fallback on any device."""

from .attention import attend
from .experts import project_experts
from .program import prepare
from .projection import dequantize, project

__all__ = ["attend", "dequantize", "prepare", "project", "project_experts"]
