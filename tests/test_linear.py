"""`linear` on every back end, against float64."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import contract
from nf4fuse import NF4Weight, linear
from nf4fuse.nf4 import BLOCK_SIZES
from problems import DTYPES, Linear, random_weight, to

FP32, BF16, FP16 = DTYPES


def run(backend, *arguments):
    return linear(*to(backend.device, arguments), backend=backend.name).cpu()


def all_ones(shape, scales):
    packed = torch.full(((shape[0] * shape[1] + 1) // 2,), 0xFF, dtype=torch.uint8)
    return NF4Weight(packed, torch.tensor(scales), shape)


def random_problem(seed):
    rng = random.Random(seed)
    K = rng.choice([1, 32, 64]) * rng.randint(1, 24)
    blocksize, nested, bias = rng.choice(BLOCK_SIZES), rng.random() < 0.5, rng.random() < 0.5
    tokens = rng.choice([rng.randint(1, 8), rng.randint(1, 70)])
    return Linear(tokens, K, rng.choice(DTYPES), blocksize, nested, bias, rng.randint(8, 80))


PROBLEMS = [
    # Either side of each kernel's edges.
    *(Linear(tokens, dtype=BF16) for tokens in (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65)),
    *(Linear(tokens) for tokens in (1, 8, 9, 11, 12, 17, 33, 257)),
    *(Linear(tokens, 64, FP16, bias=bias) for tokens in (256, 257, 512) for bias in (False, True)),
    *(Linear(6, dtype=FP16, N=N, bias=True) for N in (15, 16, 17, 31, 33, 63, 65, 129)),
    *(Linear(tokens, K, BF16, nested=True) for tokens in (1, 12) for K in (960, 1024, 1088, 2112)),
    # Blocks that cross rows, and rows that start inside a byte.
    *(Linear(tokens, K) for tokens in (1, 13) for K in (1, 7, 32, 48, 96, 288, 333)),
    Linear(40, 96, BF16, nested=True),
    Linear(257, 33, BF16, nested=True, N=9),
    *(Linear(2, 576, FP16, blocksize) for blocksize in BLOCK_SIZES),
    *(Linear(35, 576, BF16, blocksize, nested=True) for blocksize in (32, 128, 4096)),
    *map(random_problem, range(10)),
]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_matches_float64(backend, problem):
    problem.check(*backend)


def test_a_single_output(backend):
    weight, x = random_weight(1, 64), torch.rand(5, 64)
    x *= contract.decode(weight).sign()  # so that no lone output is small by cancellation
    contract.assert_accurate(run(backend, x, weight), lambda d: contract.linear(x, weight, None, d))


def test_matches_bitsandbytes(backend, bnb):
    layer = bnb.nn.Linear4bit(256, 96, compute_dtype=FP32, quant_type="nf4").to("cpu")
    layer.support_avx512bf16_for_cpu = False
    x = torch.randn(2, 3, 256)
    with torch.no_grad():
        ours = run(backend, x, NF4Weight.from_bitsandbytes(layer), layer.bias)
        contract.assert_accurate(ours, lambda dtype: layer(x).to(dtype))


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (all_ones((2, 96), [1.0, 2.0, 3.0]), [128, 256]),
        (all_ones((3, 5), [2.0]), [10, 10, 10]),
        (NF4Weight.quantize(torch.zeros(2, 64)), [0, 0]),
        (NF4Weight.quantize(torch.zeros(3, 5)), [0, 0, 0]),
    ],
    ids=["blocks-cross-rows", "short-last-block", "zeros", "ragged-zeros"],
)
def test_known_values(backend, weight, expected):
    y = run(backend, torch.ones(weight.shape[1]), weight)
    assert y.tolist() == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rounding_of_the_table_does_not_add_up(backend, dtype):
    weight, x = random_weight(32, 28672), torch.randn(2, 28672).abs().to(dtype)
    contract.assert_accurate(run(backend, x, weight), lambda d: contract.linear(x, weight, None, d))


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_very_small_and_very_large_input(backend, size):
    weight, x = random_weight(16, 128), torch.randn(3, 128) * size
    x[1, :64] = 0
    contract.assert_accurate(run(backend, x, weight), lambda d: contract.linear(x, weight, None, d))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize(("tokens", "K"), [(3, 192), (40, 128), (3, 50)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_bad_value_reaches_its_row_alone(backend, tokens, K, value):
    x, weight, _ = Linear(tokens, K, BF16).inputs()
    clean = run(backend, x, weight)
    x[-1, 5] = value
    y = run(backend, x, weight)
    assert not y[-1].isfinite().any()
    assert torch.equal(y[:-1], clean[:-1])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:128, :6].T,
        lambda x: x[::40, ::2],
        lambda x: x.flatten()[1 : 1 + 3 * 128].view(3, 128),
        lambda x: x[:1, :128].expand(5, 128),
        lambda x: x[:6, :128].unflatten(0, (2, 3)).transpose(0, 1),
        lambda x: x[:8, :128].unflatten(0, (2, 2, 2)).transpose(0, 2),
        lambda x: x[:3, :128].contiguous()._neg_view(),
    ],
    ids=["transposed", "sliced", "unaligned", "expanded", "3-d", "4-d", "negated"],
)
def test_strided_input_gives_the_bits_of_its_copy(backend, view):
    x = view(torch.randn(256, 256, dtype=FP16, device=backend.device))
    weight, bias = random_weight(24, 128), torch.randn(48, device=backend.device)[::2]
    copy = x.clone(memory_format=torch.contiguous_format)
    assert torch.equal(run(backend, x, weight, bias), run(backend, copy, weight, bias.clone()))


def test_weights_at_odd_addresses(backend):
    x, weight, _ = to(backend.device, Linear(dtype=BF16).inputs())
    packed, absmax = (torch.cat([t[:1], t])[1:] for t in (weight.packed, weight.absmax))
    y = run(backend, x, NF4Weight(packed, absmax, weight.shape))
    contract.assert_accurate(y, lambda dtype: contract.linear(x, weight, None, dtype))


def test_rows_far_apart(backend):
    x, weight, _ = Linear(dtype=FP16).inputs()
    far = torch.empty_strided(x.shape, (2**30, 1), dtype=FP16, device=backend.device).copy_(x)
    assert torch.equal(run(backend, far, weight), run(backend, x, weight))


@pytest.mark.parametrize("shape", [(0, 64), (0, 3, 64), (2, 0, 64), (64,), (1, 2, 1, 64)])
def test_leading_dimensions_are_kept(backend, shape):
    assert run(backend, torch.ones(shape), random_weight(8, 64)).shape == (*shape[:-1], 8)


def test_torch_compile_follows_changing_weights():
    compiled = torch.compile(lambda x, weight: linear(x + 1, weight) * 2, backend="eager")
    for tokens in range(1, 12):  # past the limit on recompiling
        x, weight, _ = Linear(tokens, 32 * tokens).inputs()
        assert torch.equal(compiled(x, weight), linear(x + 1, weight) * 2)


def test_autocast_changes_nothing(backend):
    x, weight, bias = Linear(bias=True).inputs()
    with torch.autocast(backend.device, BF16):
        inside = run(backend, x, weight, bias)
    assert torch.equal(inside, run(backend, x, weight, bias))


@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 17, 64, 256])
def test_no_float_copy_of_the_weight_is_made(backend, tokens):
    if backend.name == "reference":
        pytest.skip("the reference does make a float copy")
    sizes = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point():
                sizes.append(result.numel())
            return result

    x, weight, _ = to(backend.device, Linear(tokens, 320, BF16, N=272).inputs())
    with Recorder():
        linear(x, weight, backend=backend.name)
    assert 0 < max(sizes) < 272 * 320
