"""The Triton back end. If a kernel cannot compile or launch, the reference finishes its call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import reference, trust
from ..backends.attention import WIDEST_GPU_HEAD
from ..backends.traits import Traits
from ..errors import LaunchError
from ..nf4 import NF4Weight
from . import launch_attention, launch_experts, launch_projection
from .program import prepare
from .replay import prepare_step

__all__ = [
    "TRAITS",
    "attend",
    "dequantize",
    "prepare",
    "prepare_step",
    "project",
    "project_experts",
]

TRAITS = Traits("triton", is_on_trial=True, compiles=True, widest_head=WIDEST_GPU_HEAD)


def _or_else(launch: Callable[..., None], twin: Callable[..., None]) -> Callable[..., None]:
    def run(x: Tensor, *arguments: Any) -> None:
        try:
            launch(x, *arguments)
        except LaunchError as error:
            trust.withdraw_or_raise(error, x)
            twin(x, *arguments)

    return run


attend = _or_else(launch_attention.attend, reference.attend)
project = _or_else(launch_projection.project, reference.project)
project_experts = _or_else(launch_experts.project_experts, reference.project_experts)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    try:
        return launch_projection.dequantize(weight, dtype)
    except LaunchError as error:
        trust.withdraw_or_raise(error, weight.packed.new_empty(0, dtype=dtype))
        return reference.dequantize(weight, dtype)
