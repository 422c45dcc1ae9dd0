"""The backward pass of each described op, on every back end, against float64."""

import random
from unittest import mock

import pytest
import torch

import contract
from backward_problems import FlatAttention, Normalized, Projected
from conftest import CPU_KERNELS, use_cpu_kernels
from nf4fuse import NF4Weight, backends, linear
from nf4fuse.backends import cpu, program
from nf4fuse.backends.attention import AttentionOptions
from nf4fuse.backends.backward import Gradients, Linear, Sequences
from nf4fuse.backends.dropout import drop
from nf4fuse.backends.projection import LoRA, Prologue, whole_segment
from nf4fuse.ops.stepwise import Stepwise
from problems import DTYPES, random_weight

FP32, BF16, FP16 = DTYPES
CASES = [
    Projected(N=70, prologue="rms", ranks=(3, 17), bias=True, batch=2),
    Projected(K=96, blocksize=32, prologue="layer", ranks=(8,), dropout=0.25, residual=True),
    Projected(13, 128, BF16, nested=True, prologue="silu", gated=True, ranks=(4,), dropout=0.1),
    Projected(K=160, dtype=FP16, blocksize=256, prologue="gelu_tanh", gated=True, residual=True),
    Projected(prologue="gelu_tanh"),
    Projected(prologue="gelu"),
    Projected(prologue="sigmoid", gated=True),
    Projected(K=50, prologue="gemma", ranks=(2,), dropout=0.5),
    Projected(prologue="rms", dense=True, bias=True, ranks=(2,)),
    Projected(prologue="rms", trains_norm=True, ranks=(2,), dropout=0.5),
    Projected(N=16, layout="triple", rotary="halves", head_norm="rms", ranks=(4,), batch=2),
    Projected(N=16, layout="grouped", rotary="partial", head_norm="layer", ranks=(4,), dropout=0.2),
    Projected(N=8, layout="concat", rotary="interleaved", clip=1.0, bias=True),
    Projected(N=8, layout="triple", rotary="halves", head_norm="all", dtype=BF16),
    Projected(N=66, layout="triple", clip=1.0),
    Normalized(),
    Normalized(64, BF16, "layer"),
    FlatAttention(((7, 0), (3, 5), (1, 0)), alibi="slopes", softcap=2.0),
    FlatAttention(((70, 0), (66, 68)), heads=1, kv_heads=1, head_dim=10, window=33, alibi="bias"),
    FlatAttention(((20, 0), (9, 20)), BF16, kv_heads=1),
    FlatAttention(((5, 0), (2, 3)), FP16, heads=2, kv_heads=1, head_dim=512, sinks=True),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients_keep_the_contract(backend, case):
    case.check(*backend)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_so_do_the_composed_ones_of_create_graph(case):
    case.check("cpu", create_graph=True)


@pytest.mark.triton
def test_long_sequences_get_torchs_attention_on_triton(triton_device):
    flash = torch.nn.functional.scaled_dot_product_attention
    with (
        mock.patch("nf4fuse.kernels.launch_attention_backward._FLASH_TOKENS", 8),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=flash) as called,
    ):
        FlatAttention(((7, 0), (12, 0)), BF16).check("triton", triton_device)
        FlatAttention(((7, 0), (12, 3)), BF16).check("triton", triton_device)
    assert called.call_count == 2


@pytest.mark.parametrize("seed", range(30))
def test_sizes_on_either_side_of_each_tile_have_the_same_bits_everywhere(
    seed, monkeypatch, threads
):
    pick = random.Random(seed).choice
    case = Projected(
        tokens=pick([1, 2, 3, 5, 11, 12, 13, 257, 514]),
        K=pick([32, 64, 96, 192]),
        N=pick([1, 31, 63, 64, 65, 257, 1090]),
        blocksize=pick([32, 64, 128]),
        nested=pick([False, True]),
        prologue=pick([None, "rms", "silu"]),
        ranks=pick([(), (1,), (16,), (7, 33)]),
        dropout=pick([0.0, 0.1]),
    )
    if seed % 3 == 0:
        runs = (pick([1, 47, 48, 49, 130]), 0), (pick([1, 17, 65]), pick([0, 1]))
        case = FlatAttention(runs, head_dim=pick([6, 16, 80]), window=pick([None, 1, 40]))
    if getattr(case, "window", None) != 1:  # with which the queries' gradients are all 0
        case.check("cpu")
    expected = case.run("cpu")
    for number, kernels in enumerate(CPU_KERNELS):
        if kernels.partition("+")[0] in cpu.INSTRUCTION_SETS:
            use_cpu_kernels(monkeypatch, kernels)
            threads(1 + number % 3)
            assert all(map(torch.equal, case.run("cpu"), expected)), kernels


@pytest.mark.parametrize("outliers", ["rows", "columns", "gradients", "tiny", "huge"])
def test_the_transposed_product_keeps_the_contract_with_outliers(outliers):
    values, grad = torch.randn(300, 256), torch.randn(9, 300)
    if outliers == "rows":  # whose gradients are as much smaller, as after a norm
        values[::50] *= 1000
        grad[:, ::50] /= 1000
    elif outliers == "columns":
        values[:, 5] *= 30
    elif outliers == "gradients":
        grad[:, 7] *= 1000
    else:
        grad *= 1e-30 if outliers == "tiny" else 1e30
    values[3] = 0
    weight, x = NF4Weight.quantize(values), torch.zeros(9, 256, requires_grad=True)
    (actual,) = torch.autograd.grad(linear(x, weight), x, grad)
    contract.assert_accurate(
        actual, lambda dtype: grad.to(dtype) @ contract.decode(weight).to(dtype)
    )


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_broken_gradient_reaches_its_own_token_and_the_loras(backend, broken):
    x = torch.randn(1, 3, 64, device=backend.device, requires_grad=True)
    matrices = [torch.randn(shape).to(x).requires_grad_() for shape in ((2, 64), (8, 2))]
    segment = whole_segment(random_weight(8, 64).to(x.device), None)
    op = program.Projection("x", (segment._replace(loras=(LoRA(*matrices, 1.0),)),), ("y",))
    y = Stepwise(backends.choose(backend.name, x), x).run([op], {"x": x})["y"]
    grad = torch.ones_like(y)
    grad[0, 1, 4] = broken
    x_grad, *others = torch.autograd.grad(y, [x, *matrices], grad)
    assert x_grad[0].isfinite().all(1).tolist() == [True, False, True]
    assert not any(each.isfinite().all() for each in others)


def test_dropout_is_even_and_independent():
    def mask(seed):
        lora = LoRA(None, None, 1.0, 0.1, torch.tensor([seed], dtype=torch.int32))
        return 1 - drop(torch.ones(1, 1000, 1000), lora)[0].double()

    first, second = mask(0), mask(1)
    assert abs(first.mean() - 0.1) < 4 * 0.3e-3
    for counts in (first.sum(0), first.sum(1)):  # binomial
        assert 0.85 < counts.var() / 90 < 1.15
    for a, b in (
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first, first.T),
    ):
        assert abs((a * b).mean() - 0.01) < 6e-4


def test_a_dropout_of_one_leaves_the_base(backend):
    x = torch.randn(1, 3, 64, device=backend.device)
    segment = whole_segment(random_weight(8, 64).to(x.device), None)
    lora = LoRA(torch.randn(2, 64).to(x), torch.randn(8, 2).to(x), 1.0, dropout=1.0)
    op = program.Projection("x", (segment._replace(loras=(lora,)),), ("y",))
    y = Stepwise(backends.choose(backend.name, x), x).run([op], {"x": x})["y"]
    assert torch.equal(y, linear(x, segment.weight, backend=backend.name))


def test_a_second_derivative_of_described_ops():
    def second(outs, leaves):
        firsts = torch.autograd.grad(sum(y.pow(3).sum() for y in outs), leaves, create_graph=True)
        return torch.cat(
            [
                g.flatten()
                for g in torch.autograd.grad(sum(g.square().sum() for g in firsts), leaves)
            ]
        )

    for case in (Projected(prologue="silu", gated=True, ranks=(2,)), CASES[10], CASES[17]):
        leaves, constants = case.make()
        exact = {name: leaf.double().requires_grad_() for name, leaf in leaves.items()}
        ours = {name: leaf.clone().requires_grad_() for name, leaf in leaves.items()}
        expected = second(case.oracle(exact, constants, torch.float64), list(exact.values()))
        actual = second(case.ours(ours, constants, cpu), list(ours.values()))
        assert (actual - expected).norm() < 2e-3 * expected.norm()


def test_the_binding_refuses_what_does_not_fit():
    x, weight, q = torch.zeros(1, 3, 64), random_weight(8, 64), torch.zeros(1, 2, 4, 8)
    lora = LoRA(torch.zeros(2, 64), torch.zeros(8, 2), 1.0)
    for linears, out in (
        ([Linear(weight, (), torch.zeros(1, 3, 9))], Gradients(x.clone())),
        ([Linear(weight, (), torch.zeros(1, 3, 8))], Gradients(torch.zeros(1, 2, 64))),
        ([Linear(weight, (lora,), torch.zeros(1, 3, 8))], Gradients(None, None, [lora[1::-1]])),
        ([Linear(weight, (lora._replace(dropout=0.5),), torch.zeros(1, 3, 8))], Gradients(None)),
    ):
        with pytest.raises(ValueError, match=r"wrong shape|no tensor"):
            cpu.project_backward(x, Prologue(), linears, out)
    for starts in ([0, 5], [0, 3, 2, 4], [1, 4]):
        sequences = Sequences(starts, starts, *[torch.tensor(starts, dtype=torch.int32)] * 2)
        with pytest.raises(ValueError, match="starts must rise"):
            cpu.attend_backward(q, q, q, AttentionOptions(1.0, 4, True), q, sequences)
