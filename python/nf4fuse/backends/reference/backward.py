"""The backward passes, as autograd finds them from the forward ones. All is in float32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...nf4 import NF4Weight
from ...torch_compat import without_autocast
from ..attention import AttentionOptions, of_sequence
from ..backward import Gradients, Linear, Sequences
from ..experts import Dequantize
from ..projection import Norm, Prologue, Rotary
from . import attention
from .projection import apply_prologue, lora_term, normalise, rotate


def project_backward(
    x: Tensor,
    prologue: Prologue,
    linears: Sequence[Linear],
    out: Gradients,
    dequantize: Dequantize = NF4Weight.dequantize,
) -> None:
    x = _leaf(x)
    gate = None if prologue.gate is None else _leaf(prologue.gate)
    targets = [(x, out.x), (gate, out.gate)]
    lora_outs = iter(out.loras)
    outputs = []
    grads = []
    with torch.enable_grad(), without_autocast(x.device):
        inputs = apply_prologue(x, prologue._replace(gate=gate))
        for weight, loras, grad in linears:
            if out.x is not None:
                dense = weight if isinstance(weight, Tensor) else dequantize(weight, torch.float32)
                outputs.append(inputs)
                grads.append((grad.to(dense.dtype) @ dense.detach()).float())
            for lora in loras:
                lora = lora._replace(down=_leaf(lora.down), up=_leaf(lora.up))
                targets += zip((lora.down, lora.up), next(lora_outs), strict=True)
                outputs.append(lora_term(inputs, lora))
                grads.append(grad.float())
        wanted = [(leaf, to) for leaf, to in targets if leaf is not None and to is not None]
        found = torch.autograd.grad(outputs, [leaf for leaf, _ in wanted], grads)
    for (_, to), gradient in zip(wanted, found, strict=True):
        to.copy_(gradient)


def norm_backward(x: Tensor, norm: Norm, grad: Tensor, out: Tensor) -> None:
    x = _leaf(x)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(normalise(x, norm), x, grad.float())
    out.copy_(gradient)


def rotary_backward(grad: Tensor, rotary: Rotary, out: Tensor) -> None:
    out.copy_(rotate(grad, rotary._replace(sin=-rotary.sin)))


def attend_backward(
    q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, grad: Tensor,
    sequences: Sequences | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    q_grad, k_grad, v_grad = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    whole = [(slice(0, q.shape[2]), slice(0, k.shape[2]))]
    for queries, keys in sequences.spans() if sequences else whole:
        own_q, own_k, own_v = map(_leaf, (q[:, :, queries], k[:, :, keys], v[:, :, keys]))
        own_grad = grad[:, :, queries].float()
        for some in attention.query_slices(own_q, own_k):
            with torch.enable_grad():
                weights = attention.weights(own_q, own_k, of_sequence(options, keys), some)
                result = attention.weigh(weights, own_v)
            found = torch.autograd.grad(result, (own_q, own_k, own_v), own_grad[:, :, some])
            q_grad[:, :, queries] += found[0]
            k_grad[:, :, keys] += found[1]
            v_grad[:, :, keys] += found[2]
    return q_grad, k_grad, v_grad


def _leaf(x: Tensor) -> Tensor:
    return x.detach().float().requires_grad_()
