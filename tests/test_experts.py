"""The grouped product and the mixture of experts, as ops."""

import functools

import pytest
import torch

import contract
from expert_problems import Extended
from nf4fuse.backends.experts import Stack
from nf4fuse.ops.stepwise.experts import MixtureCall
from problems import DTYPES, Grouped, Mixed

FP32, BF16, FP16 = DTYPES


@pytest.mark.parametrize(
    "problem",
    [
        Grouped(1, 128, N=33),
        Grouped(9, 64, BF16, nested=True, N=300, top_k=3),  # groups of scales span experts
        Grouped(40, 96, FP16, blocksize=256, N=5, top_k=1),  # and here blocks do
        Grouped(4, 35, N=3, experts=2),  # and bytes
        Mixed(1, 64, N=32, experts=9, top_k=4),
        Mixed(20, 64, BF16, nested=True, N=32, activation="gelu", renormalizes=False),
        Mixed(3, 40, FP16, N=7, experts=1, top_k=1),
        Mixed(5, 24, N=20, experts=3, top_k=3, dense=True),
        Extended(3, 64, N=32, limit=1.0, interleaved=True, ranks=(2, 17), experts=3),
        pytest.param(
            Extended(4, 40, BF16, N=7, activation="gelu_tanh", experts=3, lora_dtype=BF16),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            Extended(2, 24, FP16, N=20, limit=0.5, interleaved=True, dense=True, experts=3),
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_it_matches_float64(backend, problem):
    problem.check(*backend)


@pytest.mark.parametrize(
    "problem",
    [
        Extended(5, 32, N=32, limit=1.0, interleaved=True, experts=4),
        pytest.param(
            Extended(20, 96, BF16, nested=True, N=32, renormalizes=False, ranks=(17, 2), experts=3),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            Extended(3, 40, FP16, N=7, activation="gelu", lora_dtype=FP16, experts=3),
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_the_gradients_of_a_mixture(backend, problem, monkeypatch):
    monkeypatch.delattr(MixtureCall, "composed")
    problem.check_gradients(*backend)


def test_the_gradients_of_biases_are_composed():
    Extended(5, 32, N=32, limit=1.0, interleaved=True).check_gradients("cpu", of_terms=True)


def test_many_small_shares_have_their_gradients_on_any_threads(threads):
    threads(3)
    Extended(70, 64, N=96, nested=True, experts=24, top_k=3).check_gradients("cpu")


def test_a_choice_that_is_no_expert_gives_zeros(backend):
    problem = Grouped(3, 64, N=8)
    x, weight, choices = problem.inputs()
    expected = problem.run(*backend).cpu()
    choices[:, 1], expected[:, 1] = torch.tensor([5, -1, 2**32]), 0
    assert torch.equal(problem.run(*backend, (x, weight, choices)).cpu(), expected)


def test_no_tokens(backend):
    assert Grouped(0).run(*backend).shape == (0, 2, 40)


def test_of_equal_logits_the_first_wins_and_nan_spoils_only_its_token(backend):
    problem = Mixed(3, 32, N=32, renormalizes=True)
    _, inputs, _ = parts = problem.parts(backend.device)
    inputs["logits"][:] = torch.tensor([0.0, 1.0, -torch.inf, 1.0, 0.5])
    expected = problem.run(*backend, parts)
    inputs["logits"][0, 0, 4], inputs["logits"][0, 1, 4] = 1.0, torch.nan
    actual = problem.run(*backend, parts)
    torch.testing.assert_close(actual[0, ::2], expected[0, ::2])
    assert actual[0, 1].isnan().all()


@pytest.mark.parametrize(
    "problem", [Grouped(6, 64, BF16, nested=True, N=300), Grouped(4, 35, N=3)], ids=str
)
def test_the_gradient_of_the_input(backend, problem):
    x, weight, choices = problem.inputs()
    y = problem.run(*backend, (x.requires_grad_(), weight, choices))
    contract.assert_gradients([y], lambda dtype: [problem.unfused(x, weight, choices, dtype)], [x])


def test_the_second_derivative():
    problem = Grouped()
    x, weight, choices = problem.inputs()

    def second(function):
        (first,) = torch.autograd.grad(function().square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    x.requires_grad_()
    ours = second(lambda: problem.run("cpu", "cpu", (x, weight, choices)))
    exact = second(functools.partial(problem.unfused, x, weight, choices, torch.float64))
    assert contract.errors(ours, exact)[0] < 1e-3


def test_torch_compile_follows_it_with_gradients():
    problem = Grouped()
    x, weight, choices = problem.inputs()

    def run(x):
        return problem.run(None, "cpu", (x, weight, choices))

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    x.requires_grad_()
    assert torch.equal(*(contract.gradients([each(x)], [x])[0] for each in (run, compiled)))


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(cpu_kernels, threads, dtype):
    problem = Extended(70, 128, dtype, N=96, experts=24, top_k=3, limit=1.0)
    op, inputs, weights = problem.parts()
    threads(3)
    whole = problem.run("cpu")
    for count, first, end in ((1, 0, 70), (2, 0, 1), (1, 5, 14), (3, 30, 70)):
        threads(count)
        some = {name: value[:, first:end] for name, value in inputs.items()}
        assert torch.equal(problem.run("cpu", parts=(op, some, weights)), whole[:, first:end])


def test_shapes_that_do_not_fit_are_refused():
    x, weight, choices = Grouped().inputs()
    with pytest.raises(ValueError, match=r"\[tokens, 128\].*\(2, 128\) and \(3, 2\)"):
        Grouped().run("cpu", inputs=(x[:2], weight, choices))
    op, inputs, weights = Mixed().parts()
    for changes in ({"top_k": 6}, {"down": op.gate_up}, {"down": Stack(weights[1], 7)}):
        with pytest.raises(ValueError, match=r"top_k|experts"):
            Mixed().run("cpu", parts=(op._replace(**changes), inputs, weights))
    whole = Extended().parts()[0]
    for changes in (
        {"scales": whole.scales[1:]},
        {"down": whole.down._replace(bias=whole.gate_up.bias)},
        {"down": whole.down._replace(loras=whole.gate_up.loras)},
    ):
        with pytest.raises(ValueError, match=r"wrong shape|does not match its experts"):
            Mixed().run("cpu", parts=(whole._replace(**changes), inputs, weights))
    with pytest.raises(ValueError, match="do not fit"):
        Mixed().run("cpu", parts=(op, inputs | {"logits": inputs["logits"][..., 1:]}, weights))
