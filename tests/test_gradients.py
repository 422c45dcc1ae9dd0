"""Gradients for the input and the biases, against autograd on the float64 oracle."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import contract
from contract import assert_gradients, gradients
from nf4fuse import FallbackWarning, attention, linear
from problems import QKV, Attention, Linear, run_qkv, to, unfused_qkv


@pytest.mark.parametrize(
    "problem", [Linear(bias=True, nested=True), Linear(K=50, bias=True)], ids=str
)
def test_linear(backend, problem):
    x, weight, bias = problem.inputs()
    leaves = [x.requires_grad_(), bias.requires_grad_()]
    y = linear(*to(backend.device, (x, weight, bias)), backend=backend.name)
    assert_gradients([y], lambda dtype: [contract.linear(x, weight, bias, dtype)], leaves)


@pytest.mark.parametrize(
    "problem",
    [
        QKV(bias=True, batch=2, rotary_dim=8),
        QKV(bias=True, layout="grouped", rotary="interleaved"),
        QKV(bias=True, layout="concat", rotary=None),
        QKV(bias=True, dtype=torch.bfloat16),
    ],
    ids=str,
)
def test_fused_qkv(backend, problem):
    x, weight, options = problem.inputs()
    biases = options["bias"] if problem.layout == "triple" else [options["bias"]]
    leaves = [leaf.requires_grad_() for leaf in (x, *biases)]
    outputs = run_qkv(x, weight, options, *backend)
    assert_gradients(outputs, lambda dtype: unfused_qkv(x, weight, options, dtype), leaves)


def test_only_one_output_is_used():
    x, weight, options = QKV().inputs()
    k = run_qkv(x.requires_grad_(), weight, options, None)[1]
    assert_gradients([k], lambda dtype: [unfused_qkv(x, weight, options, dtype)[1]], [x])


def test_the_output_may_be_changed_in_place():
    x, weight, _ = Linear().inputs()
    y = linear(x.requires_grad_(), weight).mul_(2)
    assert_gradients([y], lambda dtype: [2 * contract.linear(x, weight, None, dtype)], [x])


def test_learned_tables_fall_back_and_say_so():
    x, weight, options = QKV().inputs()
    leaves = [options["cos"].requires_grad_(), options["sin"].requires_grad_()]
    with pytest.warns(FallbackWarning, match="gradient for cos and sin"):
        outputs = run_qkv(x, weight, options, None)[:2]
    assert_gradients(outputs, lambda dtype: unfused_qkv(x, weight, options, dtype)[:2], leaves)


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x + 1, x))).tangent


@pytest.mark.parametrize(
    "transformed",
    [
        tangent,
        lambda function, x: torch.func.jvp(function, (x + 1,), (x,))[1],
        lambda function, x: torch.func.vmap(function)(x),
        lambda function, x: torch.jit.trace(function, x + 1, check_trace=False)(x),
        lambda function, x: make_fx(function)(x + 1)(x),
    ],
    ids=["dual", "jvp", "vmap", "jit.trace", "make_fx"],
)
def test_a_transform_falls_back_and_says_so(transformed, recwarn):
    x, weight, _ = Linear().inputs()
    y = transformed(lambda x: linear(x, weight), x)
    contract.assert_accurate(y, lambda dtype: contract.linear(x, weight, None, dtype))
    assert recwarn.pop(FallbackWarning)


def test_float16_under_bfloat16_autocast(backend):
    x, weight, options = QKV(dtype=torch.float16, bias=True).inputs()
    leaves = [x.requires_grad_(), options["bias"][0].requires_grad_()]
    expected = gradients(run_qkv(x, weight, options, *backend), leaves)
    with torch.autocast(backend.device, torch.bfloat16):
        actual = gradients(run_qkv(x, weight, options, *backend), leaves)
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_attention_under_a_transform_falls_back_and_says_so(mode):
    q, k, v, options = Attention(alibi=True).inputs()
    with mode(), pytest.warns(FallbackWarning, match="torch.func"):
        out = torch.func.vmap(lambda q: attention(q, k, v, **options))(q[None])[0]
    contract.assert_accurate(out, lambda dtype: contract.attention(q, k, v, dtype, **options))
