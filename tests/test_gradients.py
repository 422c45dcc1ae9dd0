"""Gradients against autograd on the float64 oracle, and the work that they take."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import contract
from contract import assert_gradients, gradients
from nf4fuse import FallbackWarning, attention, linear
from nf4fuse.backends import cpu
from problems import QKV, Attention, Epilogue, Linear, run_attention, run_qkv, to, unfused_qkv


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["triple", "concat", "grouped"])
def test_addends(backend, layout, dtype):
    problem = Epilogue(addends="qkv", bias=True, batch=2, rotary_dim=8, layout=layout, dtype=dtype)
    x, weight, options = problem.inputs()
    first, second, _ = options["addends"]
    options["addends"] = [first, second, second] if layout == "triple" else [first] * 3
    leaves = [leaf.requires_grad_() for leaf in (x, options["addends"][1], first)]
    outputs = run_qkv(x, weight, options, *backend)
    assert_gradients(outputs, lambda dtype: unfused_qkv(x, weight, options, dtype), leaves)


@pytest.mark.parametrize("layout", ["triple", "concat", "grouped"])
def test_a_cpu_makes_no_float_copy_of_a_weight(layout):
    x, weight, options = QKV(layout=layout).inputs()
    with mock.patch.object(cpu, "dequantize", side_effect=AssertionError):
        outputs = run_qkv(x.requires_grad_(), weight, options, "cpu")
        assert_gradients(outputs, lambda dtype: unfused_qkv(x, weight, options, dtype), [x])


@pytest.mark.parametrize("problem", [QKV(), QKV(layout="grouped"), Epilogue(norm="rms")], ids=str)
def test_a_second_derivative_of_the_projection(problem):
    def second(outputs):
        (first,) = torch.autograd.grad(sum(y.pow(3).sum() for y in outputs), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    x, weight, options = problem.inputs()
    exact = second(unfused_qkv(x.requires_grad_(), weight, options, torch.float64))
    assert (second(run_qkv(x, weight, options, None)) - exact).norm() < 2e-3 * exact.norm()


@pytest.mark.parametrize("problem", [Epilogue(addends="qkv"), Epilogue(norm="rms")], ids=str)
def test_compiled_gradients(problem):
    x, weight, options = problem.inputs()
    leaves = [leaf.requires_grad_() for leaf in (x, *options["addends"]) if leaf is not None]
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: run_qkv(x, weight, options, None), fullgraph=True, backend="aot_eager"
    )
    assert_gradients(compiled(x), lambda dtype: unfused_qkv(x, weight, options, dtype), leaves)


ATTENTIONS = [
    Attention(9, batch=2),
    Attention(9, dtype=torch.bfloat16, head_dim=64),
    Attention(4, 9, torch.float16, causal=False, spare=2),
    Attention(9, batch=2, mask="padding", garbage=True),
    Attention(4, 9, torch.bfloat16, mask="random", window=5),
    Attention(6, 70, alibi=True, softcap=2.0, bias="keys", window=66),
    Attention(9, 4, bias="full"),
]


@pytest.mark.parametrize("problem", ATTENTIONS, ids=str)
def test_attention_has_the_same_bits_with_gradients_and_those_are_accurate(backend, problem):
    *leaves, options = problem.inputs()
    leaves = [leaf.requires_grad_() for leaf in leaves]
    out = run_attention(*leaves, options, *backend)
    found = gradients([out], leaves)
    with torch.no_grad():
        assert torch.equal(out, run_attention(*leaves, options, *backend))
    contract.assert_accurate(out, lambda dtype: contract.attention(*leaves, dtype, **options))
    exact = gradients([contract.attention(*leaves, torch.float64, **options)], leaves)
    limit = 1e-5 if problem.dtype is torch.float32 else 2e-2
    for ours, wanted in zip(found, exact, strict=True):
        assert (ours - wanted).norm() <= limit * wanted.norm()


@pytest.mark.parametrize("problem", ATTENTIONS, ids=str)
def test_a_second_derivative_of_attention(backend, problem):
    def second(out):
        firsts = torch.autograd.grad(out.float().square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(first.float().square().sum() for first in firsts), leaves)

    q, k, v, options = problem.inputs()
    leaves = [leaf.nan_to_num(0, 0, 0).requires_grad_() for leaf in (q, k, v)]
    exact = second(contract.attention(*leaves, torch.float64, **options))
    limit = 1e-4 if problem.dtype is torch.float32 else 3e-2
    for ours, wanted in zip(second(run_attention(*leaves, options, *backend)), exact, strict=True):
        assert (ours - wanted).norm() <= limit * wanted.norm()


def test_what_a_mask_hides_reaches_no_gradient(backend):
    """The hidden key lies between others, and the hidden query beside others."""
    q, k, v, _ = Attention(6).inputs()
    mask = (torch.arange(6) != 2) & (torch.arange(6) != 4)[:, None]

    def found(filling):
        leaves = [
            x.index_fill(2, torch.tensor(place), filling).requires_grad_()
            for x, place in ((q, 4), (k, 2), (v, 2))
        ]
        return gradients([run_attention(*leaves, {"mask": mask}, *backend)], leaves)

    assert all(map(torch.equal, found(torch.nan), found(0.0)))


def test_attentions_output_may_be_changed_in_place():
    q, k, v, _ = Attention().inputs()
    out = attention(q, k, v.requires_grad_()).mul_(2)
    assert_gradients([out], lambda dtype: [2 * contract.attention(q, k, v, dtype)], [v])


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
        pytest.param(
            lambda function, x: torch.jit.trace(function, x + 1, check_trace=False)(x),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="torch has dropped it"
            ),
        ),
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
