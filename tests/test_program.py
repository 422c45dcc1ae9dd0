"""Prepared ops on every back end: prologues, LoRAs, float weights, row ops and the paged cache."""

import pytest
import torch

import contract
from nf4fuse import NF4Weight, linear
from nf4fuse.backends import cpu, program
from nf4fuse.backends.projection import Norm
from problems import ACTIVATIONS, DTYPES, Gated, Paged, Prepared, dense_linear, run_ops

FP32, BF16, FP16 = DTYPES


@pytest.mark.parametrize(
    "problem",
    [
        Prepared(1, 576, FP16, N=24, norm="rms"),
        Prepared(3, 35, BF16, norm="gemma"),
        Prepared(13, 2112, FP32, N=24, norm="layer"),
        Prepared(1, 576, FP16, N=24, activation="silu", gated=True),
        Prepared(3, 35, BF16, activation="gelu_tanh", gated=True),
        Prepared(13, 2112, FP32, N=24, activation="silu", gated=True),
        Prepared(activation="gelu", bias=True, residual=True),
        Prepared(activation="gelu_tanh"),
        Prepared(1, ranks=(8,), N=70),
        Prepared(13, dtype=BF16, ranks=(3, 20), norm="rms", residual=True),
        Prepared(dtype=FP16, dense=True, ranks=(2,), bias=True, activation="silu", gated=True),
        Prepared(dense=True),
        Prepared(1, 2112, BF16, N=16, norm="layer", residual=True),
        Prepared(1, 96, FP32, N=16, norm="gemma"),
        Gated(1, 192, BF16, nested=True, bias=True, N=21),
        Gated(3, 1024, FP16, activation="gelu_tanh", merged=True, bias=True, N=8),
        Gated(35, 64, BF16, rank=2),
        Gated(2, 35, nested=True, activation="gelu", N=9),
        Gated(257, 64, FP16, merged=True, N=9),
        Gated(1, 128, FP16, up_blocksize=128),
    ],
    ids=str,
)
def test_a_projection_against_float64(backend, problem):
    problem.check(*backend)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_over_its_whole_range(backend, name):
    x = torch.cat(
        [torch.linspace(-12, 12, 58), torch.tensor([-1e20, -100, -0.0, 1e-20, 100, 1e20])]
    )
    identity = program.Segment(torch.eye(64, device=backend.device), None, 1, 64, 0, 1, 0, False)
    op = program.Projection("x", (identity,), ("y",), activation=name)
    (y,) = run_ops([op], {"x": x[None, None]}, {"y": (1, 1, 64)}, *backend)
    expected = ACTIVATIONS[name](x.double()).float()
    torch.testing.assert_close(y[0, 0].cpu(), expected, rtol=2e-6, atol=1e-6)


def test_a_nan_in_the_gate_reaches_its_row_alone(backend):
    problem = Prepared(activation="silu", gated=True)
    parts = problem.parts(backend.device)
    parts[1]["gate"][0, 1, 5] = torch.nan
    assert problem.run(*backend, parts).isnan().all(-1).flatten().tolist() == [False, True, False]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("N", "K"), [(131, 576), (3, 5), (64, 50)])
def test_a_float_weight_gives_float64s_result_and_the_same_bits_anywhere(
    cpu_kernels, monkeypatch, N, K, dtype
):
    x, weight, bias = (torch.randn(size).to(dtype) for size in ((1, 15, K), (N, K), (N,)))
    batches = [dense_linear(x[:, -tokens:], weight, bias) for tokens in (1, 2, 4, 7, 15)]
    contract.assert_accurate(batches[-1], lambda to: x.to(to) @ weight.to(to).T + bias.to(to))
    monkeypatch.setenv("NF4FUSE_ISA", "scalar")
    alone = torch.cat([dense_linear(x[:, t : t + 1], weight, bias) for t in range(15)], 1)
    assert all(torch.equal(batch, alone[:, -batch.shape[1] :]) for batch in batches)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_row_ops_may_write_the_name_that_they_read(backend, dtype):
    table, weight, residual = (torch.randn(size).to(dtype) for size in ((9, 35), (35,), (1, 4, 35)))
    ids, rows = (
        torch.tensor([8, 0, 3, 3], dtype=torch.int32),
        torch.tensor([2, 0], dtype=torch.int32),
    )
    norm = Norm(weight.to(backend.device), None, 0.1, 1.0)
    ops = [
        program.Gather(table.to(backend.device), "x", "ids", 1.5),
        program.Normalize("x", "x", norm, "residual"),
        program.Gather("x", "x", "rows"),
        program.Softcap("x", "y", 2.0),
    ]
    inputs = {"residual": residual, "ids": ids, "rows": rows}

    def unfused(to):
        x = contract.normalise(table.to(to)[ids] * 1.5, norm._replace(weight=weight)) + residual.to(
            to
        )
        return (x[:, rows] / 2).tanh() * 2

    contract.assert_accurate(run_ops(ops, inputs, {"y": (1, 2, 35)}, *backend)[0], unfused)


@pytest.mark.parametrize(
    "problem",
    [
        Paged(),
        Paged(((1, 127), (1, 128), (1, 129), (2, 129)), BF16, alibi="slopes", heads=2, width=5),
        Paged(((1, 384), (9, 260)), FP16, window=100, softcap=3.0, heads=3, kv_heads=1),
        Paged(((70, 140), (1, 1)), BF16, alibi="bias", heads=2, kv_heads=1, head_dim=24, padding=9),
        Paged(((3, 257),), window=1, head_dim=10, heads=1, kv_heads=1),
        Paged(((1, 200), (17, 17)), heads=2, kv_heads=1, window=128, sinks=True),
        pytest.param(
            Paged(((1, 130),), BF16, 1, 1, head_dim=512, sinks=True), marks=pytest.mark.slow
        ),
    ],
    ids=str,
)
def test_paged_attention_against_float64(backend, problem):
    problem.check(*backend)


def test_paged_attention_has_the_same_bits_on_any_threads(cpu_kernels, threads):
    problem = Paged(
        ((1, 900), (40, 300), (1, 5)), BF16, head_dim=64, window=600, width=8, padding=0
    )
    results = []
    for count in (1, 2, 7):
        threads(count)
        results.append(problem.run("cpu"))
    assert all(torch.equal(result, results[0]) for result in results)


WILD = [
    ("slots", 9 * 128, "a slot"), ("slots", -2, "a slot"), ("tables", 9, "a page"),
    ("tables", -1, "a page"), ("lengths", 385, "a length"), ("lengths", -1, "a length"),
    ("starts", 8, "a start"), ("starts", -(2**31), "a start"), ("tables", 2**31 - 1, "a page"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "value", "message"), WILD)
def test_the_cpu_refuses_an_index_out_of_range(name, value, message):
    parts = Paged().parts()
    parts[1][name].fill_(value)
    with pytest.raises(ValueError, match=f"{message} must be .* got {value}"):
        Paged().run("cpu", parts=parts)


@pytest.mark.parametrize("index", [-1, 9])
def test_the_cpu_refuses_an_id_outside_its_table(index):
    prepared = cpu.prepare([program.Gather(torch.ones(9, 4), "y", "ids")], ["ids"], ["y"])
    with pytest.raises(ValueError, match=f"an index must be under 9 .* got {index}"):
        prepared.run((torch.tensor([index], dtype=torch.int32),), (torch.empty(1, 1, 4),))


def emulate_wild_indices():
    """The emulator raises at any access outside a launch's tensors."""
    import emulator

    launched, problem = emulator.install(), Paged(alibi="bias", heads=2, kv_heads=1)
    for name, value, _ in WILD:
        parts = problem.parts()
        parts[1][name].fill_(value)
        problem.run("triton", parts=parts)
    return [kernel.name for kernel in launched].count("paged_kernel")


@pytest.mark.triton
@pytest.mark.compiles(function=emulate_wild_indices)
def test_triton_stays_in_bounds_whatever_the_indices(outcome):
    assert outcome.result() == 2 * len(WILD)


def test_a_value_of_another_shape_is_refused(backend):
    problem = Prepared(residual=True)
    op, inputs = problem.parts(backend.device)
    for name in inputs:
        with pytest.raises(ValueError, match="do not fit together"):
            problem.run(*backend, (op, inputs | {name: inputs[name][..., 1:]}))


def test_the_variable_names_the_back_end_where_a_call_names_none(monkeypatch):
    x, weight = torch.randn(3, 128), NF4Weight.quantize(torch.randn(8, 128))
    ours, exact = linear(x, weight), linear(x, weight, backend="reference")
    assert not torch.equal(ours, exact)
    monkeypatch.setenv("NF4FUSE_BACKEND", "reference")
    assert torch.equal(linear(x, weight), exact)
    assert torch.equal(linear(x, weight, backend="cpu"), ours)
    monkeypatch.setenv("NF4FUSE_BACKEND", "gpu")
    with pytest.raises(ValueError, match=r"NF4FUSE_BACKEND must be .* got 'gpu'"):
        linear(x, weight)
