"""The ops in plain PyTorch: their definition, and the fallback on any device."""

from ..traits import Traits
from .attention import attend
from .backward import attend_backward, norm_backward, project_backward, rotary_backward
from .delta_net import recur_backward
from .experts import mix_backward, project_experts
from .program import prepare, prepare_step, run
from .projection import dequantize, project
from .sampler import sample

TRAITS = Traits("reference", is_plain_torch=True)

__all__ = [
    "TRAITS",
    "attend",
    "attend_backward",
    "dequantize",
    "mix_backward",
    "norm_backward",
    "prepare",
    "prepare_step",
    "project",
    "project_backward",
    "project_experts",
    "recur_backward",
    "rotary_backward",
    "run",
    "sample",
]
