"""The Triton back end."""

from .launch_attention import attend
from .launch_experts import project_experts
from .launch_projection import dequantize, project
from .program import prepare

__all__ = ["attend", "dequantize", "prepare", "project", "project_experts"]
