"""Gated DeltaNet on every back end, against its recurrence in float64."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

from conftest import use_cpu_kernels
from nf4fuse import backends
from nf4fuse.backends import cpu
from nf4fuse.backends.backward import Sequences
from nf4fuse.backends.delta_net import DeltaNet, DeltaRule, StatePages, Transition
from problems import DTYPES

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
class Problem:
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


@pytest.mark.parametrize(
    "problem",
    [
        Problem(),
        Problem(5, BF16, 2, 2, key_dim=128, value_dim=64),
        Problem(6, FP16, 1, 3, key_dim=5, value_dim=70, taps=3),
        Problem(4, heads=1, taps=1),
    ],
    ids=str,
)
def test_against_float64(backend, problem):
    rule, inputs = problem.parts()
    runs = [range(problem.tokens), range(0), range(1, 3)]
    whole, _, short = Runner(rule, problem.dtype, *backend).run(inputs, runs)
    assert distance(whole, exact(rule, inputs)) < LIMITS[problem.dtype]
    assert distance(short, exact(rule, [x[:, 1:3] for x in inputs])) < LIMITS[problem.dtype]


def test_a_state_goes_on_from_any_logged_token_and_is_never_changed(backend):
    rule, inputs = Problem(16, heads=1).parts()
    expected = exact(rule, inputs)
    runner = Runner(rule, FP32, *backend)
    runner.run(inputs, [range(2)], [Transition(-1, 3, 0, 1)])  # within the convolution's reach
    runner.run(inputs, [range(2, 11)], [Transition(3, 0, 1, 8)])
    saved = [x[0].clone() for x in runner.pages[:2]]
    runs = [range(3, 4), range(6, 8), range(11, 12)]
    steps = [Transition(0, -1, 0, 0), Transition(0, 4, 3, 1), Transition(0, 5, 8, 0)]
    outs = [*runner.run(inputs, runs, steps)]
    runs += [range(7, 9), range(12, 14)]
    outs += runner.run(inputs, runs[3:], [Transition(4, -1, 0, 0), Transition(5, -1, 0, 0)])
    for run, out in zip(runs, outs, strict=True):
        assert distance(out, expected[:, run]) < LIMITS[FP32]
    assert all(map(torch.equal, saved, (x[0] for x in runner.pages[:2])))


@pytest.mark.parametrize("problem", [Problem(70, value_dim=64), Problem(70, BF16, 2, 4, 20, 24)])
def test_the_bits_depend_on_no_cut_thread_or_instruction_set(monkeypatch, threads, problem):
    rule, inputs = problem.parts()
    (whole,) = Runner(rule, problem.dtype).run(inputs, [range(70)])
    assert distance(whole, exact(rule, inputs)) < LIMITS[problem.dtype]
    for count, name in enumerate(cpu.INSTRUCTION_SETS, 1):
        use_cpu_kernels(monkeypatch, name)
        threads(count)
        runner = Runner(rule, problem.dtype)
        step = Transition()
        for page, (start, end) in enumerate(itertools.pairwise([0, 1, 20, 21, 26, 70])):
            step = Transition(step.target, page, step.logged, min(end - start - 1, 8))
            _, out = runner.run(inputs, [range(5), range(start, end)], [Transition(), step])
            assert torch.equal(out, whole[:, start:end])


def test_a_nan_stays_in_its_own_sequence(backend):
    rule, inputs = Problem(6, heads=1).parts()
    inputs[1][0, 2, 0] = torch.nan
    first, second = Runner(rule, FP32, *backend).run(inputs, [range(3), range(3, 6)])
    assert first[0, 2].isnan().all() and second.isfinite().all()


@pytest.mark.parametrize(
    "problem", [Problem(90, key_heads=2, heads=4), Problem(9, BF16, 1, 3, 70, 5, taps=2)], ids=str
)
def test_gradients_against_float64(backend, problem):
    rule, inputs = problem.parts()
    starts = [0, 1, 4, problem.tokens]
    grad = torch.randn_like(inputs[2])
    leaves = [x.double().requires_grad_() for x in inputs]
    outs = [exact(rule, [x[:, a:b] for x in leaves]) for a, b in itertools.pairwise(starts)]
    expected = torch.autograd.grad(torch.cat(outs, 1), leaves, grad.double())
    runner = Runner(rule, problem.dtype, *backend)
    sequences = Sequences(starts, starts, runner.indices(starts), runner.indices(starts))
    grad, *inputs = (x.to(runner.like) for x in (grad, *inputs))
    found = runner.backend.recur_backward(grad, runner.rule, inputs, sequences)
    for ours, theirs in zip(found, expected, strict=True):
        assert distance(ours, theirs) < 2 * LIMITS[problem.dtype]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (Transition(6, 0), "a page must be under 6"),
        (Transition(0, -2), "a page must be"),
        (Transition(0, 1, 9), "logged tokens must be under 9"),
        (Transition(0, 1, 0, 3), "a token that is not logged"),
        (Transition(1, 1), "may not replace its source"),
    ],
)
def test_the_binding_refuses_a_transition_that_does_not_fit(step, message):
    rule, inputs = Problem().parts()
    with pytest.raises(ValueError, match=message):
        Runner(rule, FP32).run(inputs, [range(3)], [step])


def test_the_binding_refuses_shapes_that_do_not_fit():
    rule, inputs = Problem().parts()
    runner = Runner(rule, FP32)
    for index in range(5):
        narrow = [x[..., : x.shape[2] - (place == index)] for place, x in enumerate(inputs)]
        with pytest.raises(ValueError, match="do not fit together"):
            runner.run(narrow, [range(3)])
    runner.pages = runner.pages._replace(log=runner.pages.log[:, 1:])
    with pytest.raises(ValueError, match="do not match their DeltaNet"):
        runner.run(inputs, [range(3)], [Transition()])
    runner.rule = rule._replace(filters=rule.filters[1:])
    with pytest.raises(ValueError, match="filters do not match"):
        runner.run(inputs, [range(3)])
