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
from . import (
    launch_attention,
    launch_attention_backward,
    launch_backward,
    launch_experts,
    launch_experts_backward,
    launch_projection,
    sampler,
)
from .program import prepare, run
from .replay import prepare_step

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

TRAITS = Traits(
    "triton",
    is_on_trial=True,
    compiles=True,
    is_faster_in_16_bits=True,
    widest_head=WIDEST_GPU_HEAD,
)


def _or_else(launch: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    def either(x: Tensor, *arguments: Any) -> Any:
        try:
            return launch(x, *arguments)
        except LaunchError as error:
            trust.withdraw_or_raise(error, x)
            return twin(x, *arguments)

    return either


attend = _or_else(launch_attention.attend, reference.attend)
project = _or_else(launch_projection.project, reference.project)
project_experts = _or_else(launch_experts.project_experts, reference.project_experts)
attend_backward = _or_else(launch_attention_backward.attend_backward, reference.attend_backward)
mix_backward = _or_else(launch_experts_backward.mix_backward, reference.mix_backward)
norm_backward = _or_else(launch_backward.norm_backward, reference.norm_backward)
project_backward = _or_else(launch_backward.project_backward, reference.project_backward)
recur_backward = reference.recur_backward  # by chunks, on the vendor's matrix product
rotary_backward = _or_else(launch_backward.rotary_backward, reference.rotary_backward)
sample = _or_else(sampler.sample, reference.sample)


def dequantize(weight: NF4Weight, dtype: torch.dtype) -> Tensor:
    try:
        return launch_projection.dequantize(weight, dtype)
    except LaunchError as error:
        trust.withdraw_or_raise(error, weight.packed.new_empty(0, dtype=dtype))
        return reference.dequantize(weight, dtype)
