"""The norm and the gating before a product, and the product with a float weight."""

import pytest
import torch

import contract
from nf4fuse.hf.direct import linear as dense_linear
from problems import DTYPES, Prepared

FP32, BF16, FP16 = DTYPES


@pytest.mark.parametrize("kind", ["norm", "gate"])
@pytest.mark.parametrize("size", [(1, 576, FP16), (3, 35, BF16), (13, 2112, FP32)], ids=str)
def test_against_float64(backend, size, kind):
    Prepared(*size, N=24, kind=kind).check(*backend)


def test_a_nan_in_the_gate_reaches_its_row_alone(backend):
    problem = Prepared(kind="gate")
    inputs = problem.inputs()
    inputs[2].gate[0, 1, 5] = torch.nan
    assert problem.run(*backend, inputs).isnan().all(-1).flatten().tolist() == [False, True, False]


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
