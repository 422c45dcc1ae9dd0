"""Gated DeltaNet on every back end, against its recurrence in float64."""

import itertools

import pytest
import torch

from conftest import use_cpu_kernels
from nf4fuse.backends import cpu
from nf4fuse.backends.backward import Sequences
from nf4fuse.backends.delta_net import Transition
from recurrent_problems import BF16, FP16, FP32, LIMITS, Recurrent, Runner, distance, exact


@pytest.mark.parametrize(
    "problem",
    [
        Recurrent(),
        Recurrent(5, BF16, 2, 2, key_dim=128, value_dim=64),
        Recurrent(6, FP16, 1, 3, key_dim=5, value_dim=70, taps=3),
        Recurrent(4, heads=1, taps=1),
    ],
    ids=str,
)
def test_against_float64(backend, problem):
    problem.check(*backend)


def test_a_state_goes_on_from_any_logged_token_and_is_never_changed(backend):
    rule, inputs = Recurrent(16, heads=1).parts()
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


@pytest.mark.parametrize(
    "problem", [Recurrent(70, value_dim=64), Recurrent(70, BF16, 2, 4, 20, 24)]
)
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
    rule, inputs = Recurrent(6, heads=1).parts()
    inputs[1][0, 2, 0] = torch.nan
    first, second = Runner(rule, FP32, *backend).run(inputs, [range(3), range(3, 6)])
    assert first[0, 2].isnan().all() and second.isfinite().all()


@pytest.mark.parametrize(
    "problem",
    [Recurrent(90, key_heads=2, heads=4), Recurrent(9, BF16, 1, 3, 70, 5, taps=2)],
    ids=str,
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
    rule, inputs = Recurrent().parts()
    with pytest.raises(ValueError, match=message):
        Runner(rule, FP32).run(inputs, [range(3)], [step])


def test_the_binding_refuses_shapes_that_do_not_fit():
    rule, inputs = Recurrent().parts()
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
