"""The ops in plain PyTorch: their definition, and the fallback on any device."""

from ..traits import Traits
from .attention import attend
from .experts import project_experts
from .program import prepare, prepare_step
from .projection import dequantize, project

TRAITS = Traits("reference", is_plain_torch=True)

__all__ = [
    "TRAITS",
    "attend",
    "dequantize",
    "prepare",
    "prepare_step",
    "project",
    "project_experts",
]
