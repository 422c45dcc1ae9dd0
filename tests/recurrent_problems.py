"""Calls of Gated DeltaNet for any back end, and its recurrence in float64."""

import itertools
from dataclasses import dataclass

import torch
from torch.nn import functional

from nf4fuse import backends
from nf4fuse.backends.delta_net import DeltaNet, DeltaRule, StatePages, Transition
from problems import DTYPES, Named

FP32, BF16, FP16 = DTYPES
LIMITS = {FP32: 1e-5, FP16: 2e-3, BF16: 1.5e-2}  # of the RMS


def exact(rule, inputs):
    """One sequence, from zeros."""
    q, k, v, b, a = (x[0].double() for x in inputs)
    x = functional.pad(torch.cat([q, k, v], 1).T, (rule.history, 0))
    x = functional.silu(functional.conv1d(x, rule.filters.double(), groups=len(x))).T
    q, k, v = x.split(rule.widths[:3], 1)
    q, k = (x.unflatten(1, (rule.key_heads, -1)) for x in (q, k))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(rule.heads // rule.key_heads, 1)[:, :, None] for x in (q, k))
    v = v.unflatten(1, (rule.heads, 1, -1))
    decays = torch.exp(-rule.log_rates.double().exp() * functional.softplus(a + rule.step_bias))
    matrices = v.new_zeros(rule.heads, rule.key_dim, rule.value_dim)
    outs = []
    for t in range(len(v)):
        matrices = matrices * decays[t, :, None, None]
        matrices = matrices + k[t].mT * b[t, :, None, None].sigmoid() * (v[t] - k[t] @ matrices)
        outs.append((q[t] @ matrices).flatten() / rule.key_dim**0.5)
    return torch.stack(outs)[None]


def distance(actual, expected):
    return float((actual.cpu().double() - expected).norm() / expected.norm())


@dataclass(frozen=True)
class Recurrent(Named):
    tokens: int = 12
    dtype: torch.dtype = FP32
    key_heads: int = 1
    heads: int = 2
    key_dim: int = 16
    value_dim: int = 16
    taps: int = 4

    def parts(self):
        channels = 2 * self.key_heads * self.key_dim + self.heads * self.value_dim
        filters = torch.randn(channels, 1, self.taps).to(self.dtype) / 2
        log_rates = torch.linspace(-4, 1, self.heads)  # from a long memory to a short one
        sizes = self.key_heads, self.key_dim, self.value_dim
        rule = DeltaRule(filters, log_rates, torch.randn(self.heads).to(self.dtype), *sizes)
        return rule, [torch.randn(1, self.tokens, width).to(self.dtype) for width in rule.widths]

    def check(self, backend, device="cpu"):
        torch.manual_seed(0)
        rule, inputs = self.parts()
        runs = [range(self.tokens), range(0), range(1, 3)]
        whole, _, short = Runner(rule, self.dtype, backend, device).run(inputs, runs)
        assert distance(whole, exact(rule, inputs)) < LIMITS[self.dtype]
        assert distance(short, exact(rule, [x[:, 1:3] for x in inputs])) < LIMITS[self.dtype]


class Runner:
    """Its pages start as NaN, and lie apart, as in a cache."""

    def __init__(self, rule, dtype, name="cpu", device="cpu"):
        self.like = torch.empty(0, dtype=dtype, device=device)
        shapes = rule.state("")
        matrices = torch.full((6, 2, *shapes.matrices), torch.nan, device=device)[:, 1]
        self.pages = StatePages(
            matrices, self.like.new_full((6, 2, *shapes.log), torch.nan)[:, 1], 1
        )
        self.rule = DeltaRule(*(x.to(device) for x in rule[:3]), *rule[3:])
        self.backend = backends.choose(name, self.like)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.like.device)

    def run(self, inputs, runs, transitions=None):
        """A step with a range of those tokens for each sequence. Gives the output of each."""
        tokens = [token for run in runs for token in run]
        values = {name: x[:, tokens].to(self.like) for name, x in zip("qkvba", inputs, strict=True)}
        values["starts"] = self.indices([0, *itertools.accumulate(map(len, runs))])
        if transitions:
            values["states"] = self.indices([transitions] * 2).mT.contiguous()
        op = DeltaNet(tuple("qkvba"), "y", self.rule, self.pages if transitions else None)
        out = torch.full_like(values["v"], torch.nan)
        self.backend.run([op], values, {"y": out})
        return out.cpu().split(list(map(len, runs)), 1)


@dataclass(frozen=True)
class Resumed(Recurrent):
    """In two steps, of which the second leaves out the last token of the first."""

    def check(self, backend, device="cpu"):
        torch.manual_seed(0)
        rule, inputs = self.parts()
        runner = Runner(rule, self.dtype, backend, device)
        runner.run(inputs, [range(4)], [Transition(-1, 3, 0, 2)])
        (out,) = runner.run(inputs, [range(3, self.tokens)], [Transition(3, 0, 1, 1)])
        assert distance(out, exact(rule, inputs)[:, 3:]) < LIMITS[self.dtype]


EVERY_RECURRENT_KERNEL = {
    Resumed(5, BF16, 1, 1, key_dim=128, value_dim=64): {"delta_net_kernel"},
    Recurrent(3, FP16, 1, 2, key_dim=5, value_dim=20, taps=3): {"delta_net_kernel"},
}
