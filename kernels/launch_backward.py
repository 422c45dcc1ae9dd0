"""Launches the backward passes of a projection, a norm and rotary.

A training step has too many tokens for a fused NF4 product to pay. So each weight is dequantized
for the vendor's matrix product, which also takes the LoRAs' small ones.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ..backends.backward import Gradients, Linear
from ..backends.projection import LoRA, Norm, Prologue, Rotary
from ..nf4 import NF4Weight
from . import dropout, prologue, row_backward, target
from .launch_projection import dequantize, multiply
from .queue import Queue

_STEP = 1024


def project_backward(x: Tensor, steps: Prologue, linears: Sequence[Linear], out: Gradients) -> None:
    with target.guard(x.device):
        queue = Queue(x.device)
        has_steps = bool(steps.norm or steps.activation)
        total = None  # the gradient of the prologue's result
        if out.x is not None:
            total = (torch.empty_like(out.x) if has_steps else out.x).flatten(0, 1)
            for number, (weight, _, grad) in enumerate(linears):
                multiply(grad.flatten(0, 1), _floats(weight, x.dtype), total, adds=number > 0)
        loras = [(lora, linear.grad) for linear in linears for lora in linear.loras]
        if loras:
            inputs = _inputs(queue, x, steps)
            for (lora, grad), pair in zip(loras, out.loras, strict=True):
                _lora_backward(queue, inputs, lora, grad.flatten(0, 1), pair, total)
        if total is None or out.x is None or not has_steps:
            return
        if steps.norm:
            _norm_backward(queue, x, steps.norm, total, out.x)
            return
        B, T, K = x.shape
        step = min(_STEP, triton.next_power_of_2(K))
        gate = None if steps.gate is None else queue.contiguous("gate", steps.gate)
        tensors = queue.contiguous("x", x), gate, total, out.x, out.gate
        kernel = row_backward.activation_backward_kernel
        programs = B * T * triton.cdiv(K, step)
        queue.launch(kernel, programs, (*tensors, steps.activation, K, step), enable_fp_fusion=True)


def norm_backward(x: Tensor, norm: Norm, grad: Tensor, out: Tensor) -> None:
    with target.guard(x.device):
        _norm_backward(Queue(x.device), x, norm, grad, out)


def rotary_backward(grad: Tensor, rotary: Rotary, out: Tensor) -> None:
    """A token's heads lie side by side in `out`."""
    B, H, T, D = grad.shape
    assert out.transpose(1, 2).is_contiguous()
    with target.guard(grad.device):
        queue = Queue(grad.device)
        cos, sin = map(queue.contiguous, ("cos", "sin"), torch.broadcast_tensors(*rotary[:2]))
        step = min(_STEP, triton.next_power_of_2(H * D))
        tensors = queue.contiguous("gradient", grad.transpose(1, 2)), out, cos, sin
        sizes = len(cos) * T, H * D, D, cos.shape[2], rotary.interleaved, step
        kernel = row_backward.rotary_backward_kernel
        programs = B * T * triton.cdiv(H * D, step)
        queue.launch(kernel, programs, (*tensors, *sizes), enable_fp_fusion=True)


def _floats(weight: NF4Weight | Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.detach()
    weight._check_intact()
    return dequantize(weight, dtype)


def _inputs(queue: Queue, x: Tensor, steps: Prologue) -> Tensor:
    """What the product read, as [tokens, K]."""
    if not (steps.norm or steps.activation):
        return queue.contiguous("x", x).flatten(0, 1)
    inputs = queue.scratch("prologue", x.shape, x.dtype)
    prologue.launch(queue, x, steps, None, inputs)
    return inputs.flatten(0, 1)


def _lora_backward(
    queue: Queue, inputs: Tensor, lora: LoRA, grad: Tensor, outs: tuple[Tensor, Tensor],
    total: Tensor | None,
) -> None:  # fmt: skip
    """Fills the gradients of down and up, and adds the LoRA's share to `total`."""
    dtype = lora.down.dtype
    kept = dropout.dropped(queue, inputs.to(dtype), lora)
    grad = grad.to(dtype)
    low_grad = kept.new_empty(len(kept), len(lora.down))
    low = torch.empty_like(low_grad)
    multiply(grad, lora.up, low_grad, lora.gain)
    multiply(kept, lora.down.T, low)
    multiply(low_grad.T, kept, outs[0])
    multiply(grad.T, low, outs[1], lora.gain)
    if total is None:
        return
    low_grad = low_grad.to(total.dtype)
    down = lora.down.to(total.dtype)
    if not lora.threshold:
        multiply(low_grad, down, total, adds=True)
        return
    multiply(low_grad, down, share := torch.empty_like(total))
    dropout.launch(queue, share, lora, total, total)


def _norm_backward(queue: Queue, x: Tensor, norm: Norm, grad: Tensor, out: Tensor) -> None:
    weight, _, constants = prologue.describe_norm(queue, norm)
    tensors = queue.contiguous("x", x), queue.contiguous("gradient", grad), out, weight
    programs = x.shape[0] * x.shape[1]
    kernel = row_backward.norm_backward_kernel
    queue.launch(kernel, programs, (*tensors, constants), enable_fp_fusion=True)
