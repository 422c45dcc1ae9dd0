"""Launches the grouped product, and a mixture of experts. Neither reads anything back."""

from typing import Any

import torch
import triton
from torch import Tensor

from ..backends.experts import ClampedGate, Mixture, Stack
from ..backends.projection import Segment, whole_segment
from . import decode, product, routing, target
from .epilogue import Epilogue
from .launch_projection import KERNELS, aligned, chunk_of
from .queue import Queue
from .routing import Grouping, Groups
from .segments import CLAMPED, Layout
from .tiles import RAGGED, Tiles, for_experts, options

_SORT_STEP = 512
_COMBINE_STEP = 1024


def project_experts(x: Tensor, stack: Stack, choices: Tensor, out: Tensor) -> None:
    with target.guard(x.device):
        queue = Queue(x.device)
        products = GroupedProducts(queue, choices, stack.experts)
        products.linear(x, Stack(stack.weight, stack.experts), out)


def mix(
    queue: Queue, x: Tensor, logits: Tensor, op: Mixture, residual: Tensor | None, out: Tensor
) -> None:
    """Runs a mixture of experts in five launches, and two more a LoRA. `out` is contiguous."""
    B, T, K = x.shape
    pairs = B * T * op.top_k
    experts = op.down.experts
    choices = queue.scratch("choices", (pairs,), torch.int32)
    weights = queue.scratch("weights of experts", (pairs,), torch.float32)
    logits = queue.contiguous("router's logits", logits)
    scales = None if op.scales is None else queue.contiguous("scales of experts", op.scales)
    arguments = logits, scales, choices, weights, Grouping.of(experts, K, op.top_k), op.renormalizes
    queue.launch(routing.route_kernel, B * T, arguments, num_warps=1, enable_fp_fusion=True)

    products = GroupedProducts(queue, choices, experts)
    hidden = queue.scratch("gated", (pairs, op.gate_up.rows // 2), x.dtype)
    results = queue.scratch("results of experts", (pairs, K), x.dtype)
    products.linear(x, op.gate_up, hidden, gate_of=op)
    products.linear(hidden, op.down, results)

    step = min(_COMBINE_STEP, triton.next_power_of_2(K))
    if residual is not None:
        residual = queue.contiguous("residual", residual)
    summed = results, weights, residual, out, K, op.top_k, step
    programs = B * T * triton.cdiv(K, step)
    queue.launch(routing.combine_kernel, programs, summed, enable_fp_fusion=False)


class GroupedProducts:
    """Sorts pairs by expert, and then multiplies each by its expert's matrices.

    An input has a row for each token or for each pair, and an output is [pairs, width].
    """

    def __init__(self, queue: Queue, choices: Tensor, experts: int) -> None:
        self.queue = queue
        self.pairs = len(choices)
        self.experts = experts
        order = queue.scratch("order", choices.shape, torch.int32)
        self.groups = Groups(order, queue.scratch("counts", (experts,), torch.int32))
        arguments = choices, self.groups, self.pairs, _SORT_STEP
        queue.launch(routing.sort_kernel, experts, arguments, enable_fp_fusion=False)

    def linear(self, x: Tensor, stack: Stack, out: Tensor, gate_of: Mixture | None = None) -> None:
        """The stack's product, with its bias and LoRAs, and through any gate."""
        x = aligned(self.queue, x)
        bias = None if stack.bias is None else stack.bias.flatten()
        whole = whole_segment(stack.weight, bias)
        whole = whole._replace(head_dim=stack.rows, addend=self._lora_terms(x, stack))
        segments, layout = _gated(whole, gate_of) if gate_of else _plain(whole)
        epilogue = Epilogue.of(self.queue, segments, None, [out[None, None]])
        weight = stack.weight
        if isinstance(weight, Tensor):
            matrices = weight.unflatten(0, (self.experts, stack.rows))
            self._launch_dense(x, matrices, 1.0, epilogue, layout)
            return
        card = self.queue.target
        M = self.pairs
        tiles = for_experts(M, self.experts, x.shape[-1], chunk_of([weight]), x.dtype, card)
        dtype = tiles.dtype_of_weights(x.dtype, card)
        weights, format = decode.describe([weight] * len(segments), dtype, card)
        no_norm = (None, None, None) if tiles.route == "few" else ()
        grouped = self.groups, self.grouping(x, stack.rows)
        arguments = x, weights, epilogue, None, None, M, M, format, layout, tiles, *grouped
        self.launch(KERNELS[tiles.route], (*arguments, *no_norm), layout, tiles)

    def dense(
        self, x: Tensor, matrices: Tensor, gain: float, addend: Tensor | None, out: Tensor
    ) -> None:
        """out = x @ matrices[expert].T * gain + addend, for [experts, N, K] of any strides."""
        self._launch_dense(x, matrices, gain, *self.plain_epilogue(addend, out))

    def plain_epilogue(self, addend: Tensor | None, out: Tensor) -> tuple[Epilogue, Layout]:
        """One that stores a product, plus any addend of its shape."""
        segment = whole_segment(out.T, None)  # only the count of its weight's rows is read
        segments, layout = _plain(segment._replace(addend=None if addend is None else addend[None]))
        return Epilogue.of(self.queue, segments, None, [out[None, None]]), layout

    def grouping(self, x: Tensor, rows: int) -> Grouping:
        return Grouping.of(self.experts, rows, self.pairs * x.shape[-1] // x.numel())

    def launch(self, kernel: Any, arguments: tuple[Any, ...], layout: Layout, tiles: Tiles) -> None:
        """Launches a kernel whose programs find their tiles with `routing.assign`."""
        most = routing.most_tiles(self.pairs, self.experts, tiles.tokens)
        programs = most * layout.row_tiles(tiles.rows)
        self.queue.launch(kernel, programs, arguments, **options(tiles, fuses=False))

    def _lora_terms(self, x: Tensor, stack: Stack) -> Tensor | None:
        """What the stack's LoRAs add, as [1, pairs, N] in their dtype."""
        total = None
        for number, lora in enumerate(stack.loras):
            downs, ups = stack.by_expert(lora.down.detach(), lora.up.detach())
            low = self.queue.scratch("low of experts", (self.pairs, downs.shape[1]), downs.dtype)
            name = f"terms of experts.{number % 2}"  # the next LoRA reads these
            terms = self.queue.scratch(name, (self.pairs, stack.rows), ups.dtype)
            self.dense(x, downs, 1.0, None, low)
            self.dense(low, ups, lora.scale, total, terms)
            total = terms
        return None if total is None else total[None]

    def _launch_dense(
        self, x: Tensor, matrices: Tensor, gain: float, epilogue: Epilogue, layout: Layout
    ) -> None:
        _, N, K = matrices.shape
        sizes = self.pairs, float(gain), K, *matrices.stride()
        arguments = x, matrices, epilogue, *sizes, layout, RAGGED, self.groups, self.grouping(x, N)
        self.launch(product.dense_kernel, arguments, layout, RAGGED)


def _plain(segment: Segment) -> tuple[list[Segment], Layout]:
    return [segment], Layout.of([segment], None)


def _gated(whole: Segment, op: Mixture) -> tuple[list[Segment], Layout]:
    """Cuts an expert's rows into those of its gate, and those of up."""
    width = whole.head_dim // 2
    gate = whole._replace(head_dim=width)
    segments = [gate, gate._replace(first_row=1 if op.interleaved else width)]
    if isinstance(op.activation, ClampedGate):
        layout = Layout.of(segments, None, CLAMPED)
        layout = layout._replace(alpha=op.activation.alpha, limit=op.activation.limit)
    else:
        layout = Layout.of(segments, None, op.activation)
    return segments, layout._replace(row_step=2 if op.interleaved else 1)
