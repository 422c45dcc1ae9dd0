"""Mixtures of experts with every optional part, and their float64 oracle."""

import functools
from dataclasses import dataclass

import torch

import contract
from nf4fuse import backends
from nf4fuse.backends.experts import ClampedGate
from nf4fuse.backends.projection import LoRA
from nf4fuse.ops.stepwise.experts import run_mixture
from problems import ACTIVATIONS, DTYPES, Mixed

FP32, BF16, FP16 = DTYPES


@dataclass(frozen=True)
class Extended(Mixed):
    """A mixture with biases, scales, and LoRAs of these ranks on both stacks."""

    limit: float | None = None  # of a clamped gate
    interleaved: bool = False
    ranks: tuple[int, ...] = (3,)
    lora_dtype: torch.dtype = FP32

    def parts(self, device="cpu"):
        op, inputs, weights = super().parts(device)
        E = self.experts

        def draw(*shape, dtype=self.dtype):
            return (torch.randn(shape) / shape[-1] ** 0.5).to(device, dtype)

        def with_terms(stack):
            N, K = stack.rows, stack.weight.shape[1]
            shapes = [((E * rank, K), (N, rank * E)) for rank in self.ranks]
            pairs = [[draw(*shape, dtype=self.lora_dtype) for shape in pair] for pair in shapes]
            loras = tuple(LoRA(*pair, 1.5) for pair in pairs)
            return stack._replace(bias=3 * draw(E, N), loras=loras)

        op = op._replace(gate_up=with_terms(op.gate_up), down=with_terms(op.down))
        gate = ClampedGate(1.702, self.limit) if self.limit else self.activation
        scales = 1 + draw(E, dtype=FP16)
        op = op._replace(activation=gate, scales=scales, interleaved=self.interleaved)
        return op, {name: value.to(device) for name, value in inputs.items()}, weights

    def exact(self, op, inputs, weights, dtype):
        """As transformers and PEFT define it, with each LoRA added to its weight."""
        x, logits, residual = (value[0].cpu().to(dtype) for value in inputs.values())
        shares, choices = logits.softmax(1).topk(self.top_k)
        shares = shares / shares.sum(1, keepdim=True) if self.renormalizes else shares

        def linear(rows, stack, weight):
            floats = contract.decode(weight).to(dtype).unflatten(0, (self.experts, -1))
            for lora in stack.loras:
                down = lora.down.cpu().to(dtype).unflatten(0, (self.experts, -1))
                up = lora.up.cpu().to(dtype).unflatten(1, (-1, self.experts))
                floats = floats + torch.einsum("nre,erk->enk", up, down) * lora.scale
            biases = stack.bias.cpu().to(dtype)[choices]
            return (floats[choices] @ rows[..., None])[..., 0] + biases

        y = linear(x[:, None], op.gate_up, weights[0])
        gate, up = (y[..., ::2], y[..., 1::2]) if self.interleaved else y.chunk(2, 2)
        if self.limit:
            gate = gate.clamp(max=self.limit)
            hidden = (up.clamp(-self.limit, self.limit) + 1) * gate * (1.702 * gate).sigmoid()
        else:
            hidden = ACTIVATIONS[self.activation](gate) * up
        shares = shares * op.scales.cpu().to(dtype)[choices]
        return residual + (linear(hidden, op.down, weights[1]) * shares[..., None]).sum(1)

    def check(self, backend, device="cpu"):
        parts = self.parts(device)
        y = self.run(backend, device, parts)[0]
        contract.assert_accurate(y, functools.partial(self.exact, *parts))

    def check_gradients(self, backend, device="cpu", of_terms=False):
        op, inputs, _ = parts = self.parts(device)
        loras = op.gate_up.loras + op.down.loras
        leaves = [*inputs.values(), *(factor for lora in loras for factor in lora[:2])]
        leaves += [op.gate_up.bias, op.down.bias] if of_terms else []
        for leaf in leaves:
            leaf.requires_grad_()
        y = run_mixture(op, inputs, backends.choose(backend, inputs["x"]), None)[0]
        found = contract.gradients([y], leaves)
        for i, gradient in enumerate(found):

            def exact(dtype, i=i):
                return contract.gradients([self.exact(*parts, dtype)], leaves)[i].cpu().to(dtype)

            # As one row, since those of experts without a token are zeros.
            flat = gradient.flatten().to(self.dtype)
            contract.assert_accurate(flat, lambda dtype, exact=exact: exact(dtype).flatten())


@dataclass(frozen=True)
class ExtendedBackward(Extended):
    def check(self, backend, device="cpu"):
        self.check_gradients(backend, device)


SMALLEST_BACKWARD = ExtendedBackward(1, 32, BF16, N=32, experts=2, top_k=1, lora_dtype=BF16)
