"""Refuses a model that is too large before it loads, since a lack of memory kills a process."""

from typing import Any

import torch

from ... import resources
from ...errors import ModelTooLargeError
from ...nf4 import part_sizes
from ..experts import NF4Experts, stack_names


def check_model(model: Any, device: torch.device, nested: bool, from_floats: bool) -> None:
    """Refuses a model that would not fit. It must have its final modules, and no weights yet."""
    from bitsandbytes.nn import Linear4bit

    needed = saved_by_nf4_experts = largest_floats = 0
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if f"{path}.{name}" in model.all_tied_weights_keys:
                continue
            floats = parameter.numel() * model.dtype.itemsize
            packed = nf4_bytes(parameter.numel(), nested=nested)
            is_stack = name in stack_names(module)
            is_weight = isinstance(module, Linear4bit) and name == "weight"
            if is_weight or (is_stack and isinstance(module, NF4Experts)):
                needed += packed
                largest_floats = max(largest_floats, floats * from_floats)
            else:
                needed += floats
                saved_by_nf4_experts += (floats - packed) * is_stack
    check_room(needed + largest_floats, device, saved_by_nf4_experts)


def check_room(needed: int, device: torch.device, saved_by_nf4_experts: int = 0) -> None:
    if device.type not in ("cpu", "cuda") or not needed:
        return
    if needed <= (free := resources.free_memory(device, with_swap=True)):
        return
    remedy = "free some, or use a smaller model or another device"
    if saved_by_nf4_experts:
        size = format_size(needed - saved_by_nf4_experts)
        remedy = f"with quantize_experts=True (--quantize-experts) it needs {size}"
    raise ModelTooLargeError(
        f"the model needs {format_size(needed)} of memory, and this process has "
        f"{format_size(free)} free on {device}; {remedy}"
    )


def nf4_bytes(values: int, blocksize: int = 64, nested: bool = False) -> int:
    packed_bytes, blocks, groups = part_sizes((1, values), blocksize)
    return packed_bytes + (blocks + 4 * groups if nested else 4 * blocks)


def format_size(count: int) -> str:
    from tqdm import tqdm

    return str(tqdm.format_sizeof(count, "B"))
