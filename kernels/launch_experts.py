"""Launches the grouped product, and a mixture of experts. Neither reads anything back."""

import torch
import triton
from torch import Tensor

from ..backends.experts import Stack
from ..backends.program import Mixture
from ..backends.projection import whole_segment
from . import decode, product, routing, target
from .epilogue import Epilogue
from .launch_projection import KERNELS, aligned, chunk_of
from .queue import Queue
from .routing import Grouping, Groups
from .segments import Layout
from .tiles import for_experts, options

_SORT_STEP = 512
_COMBINE_STEP = 1024


def project_experts(x: Tensor, stack: Stack, choices: Tensor, out: Tensor) -> None:
    with target.guard(x.device):
        queue = Queue(x.device)
        _multiply(queue, x, stack, _sort(queue, choices, stack.experts), None, out)


def mix(
    queue: Queue, x: Tensor, logits: Tensor, op: Mixture, residual: Tensor | None, out: Tensor
) -> None:
    """Runs a mixture of experts in five launches. `out` is contiguous."""
    B, T, K = x.shape
    pairs = x.shape[0] * x.shape[1] * op.top_k
    choices = queue.scratch("choices", (pairs,), torch.int32)
    weights = queue.scratch("weights of experts", (pairs,), torch.float32)
    routed = choices, weights, _grouping(op.down, op.top_k), op.renormalizes
    arguments = queue.contiguous("router's logits", logits), *routed
    queue.launch(routing.route_kernel, B * T, arguments, num_warps=1, enable_fp_fusion=True)

    groups = _sort(queue, choices, op.down.experts)
    hidden = queue.scratch("gated", (pairs, op.gate_up.rows // 2), x.dtype)
    results = queue.scratch("results of experts", (pairs, K), x.dtype)
    _multiply(queue, x, op.gate_up, groups, op.activation, hidden)
    _multiply(queue, hidden, op.down, groups, None, results)

    step = min(_COMBINE_STEP, triton.next_power_of_2(K))
    if residual is not None:
        residual = queue.contiguous("residual", residual)
    summed = results, weights, residual, out, K, op.top_k, step
    programs = B * T * triton.cdiv(K, step)
    queue.launch(routing.combine_kernel, programs, summed, enable_fp_fusion=False)


def _grouping(stack: Stack, top_k: int) -> Grouping:
    return Grouping(stack.experts, max(2, triton.next_power_of_2(stack.experts)), stack.rows, top_k)


def _sort(queue: Queue, choices: Tensor, experts: int) -> Groups:
    order = queue.scratch("order", choices.shape, torch.int32)
    groups = Groups(order, queue.scratch("counts", (experts,), torch.int32))
    arguments = choices, groups, len(choices), _SORT_STEP
    queue.launch(routing.sort_kernel, experts, arguments, enable_fp_fusion=False)
    return groups


def _multiply(
    queue: Queue, x: Tensor, stack: Stack, groups: Groups, activation: str | None, out: Tensor
) -> None:
    """Launches the grouped product.

    `out` is [pairs, width]. With an activation, an expert's first half gates its second.
    """
    M, width = out.shape
    K = x.shape[-1]
    weight = stack.weight
    first = whole_segment(weight, None)._replace(head_dim=width)
    segments = [first, first._replace(first_row=width)] if activation else [first]
    tiles = for_experts(M, stack.experts, K, chunk_of([weight]), x.dtype, queue.target)
    layout = Layout.of(segments, None, activation)
    epilogue = Epilogue.of(queue, segments, None, [out[None, None]])
    grouped = groups, _grouping(stack, M * K // x.numel())
    x = aligned(queue, x)
    arguments: tuple[object, ...]
    if isinstance(weight, Tensor):
        kernel = product.dense_kernel
        arguments = x, weight, epilogue, M, K, layout, tiles, *grouped
    else:
        dtype = tiles.dtype_of_weights(x.dtype, queue.target)
        weights, format = decode.describe([weight] * len(segments), dtype, queue.target)
        no_norm = (None, None, None) if tiles.route == "few" else ()
        sizes = M, M, format, layout, tiles
        kernel = KERNELS[tiles.route]
        arguments = x, weights, epilogue, None, None, *sizes, *grouped, *no_norm
    programs = routing.most_tiles(M, stack.experts, tiles.tokens) * layout.row_tiles(tiles.rows)
    queue.launch(kernel, programs, arguments, **options(tiles, fuses=False))
