"""`fused_qkv` on every back end, against float64."""

import random

import pytest
import torch

import contract
from nf4fuse import NF4Weight, backends, linear
from nf4fuse.backends import reference
from nf4fuse.backends.projection import Rotary, Segment
from problems import DTYPES, QKV, by_token, check_qkv, random_weight, run_qkv, to

FP32, BF16, FP16 = DTYPES
LAYOUTS = ("triple", "concat", "grouped")
ROTARIES = ("half", "interleaved", None)


def random_problem(seed):
    rng = random.Random(seed)
    kv_heads, head_dim = rng.randint(1, 3), rng.randint(6, 24)
    return QKV(
        tokens=rng.randint(1, 20),
        K=rng.choice([24, 96, 128, 192]),
        dtype=rng.choice(DTYPES),
        blocksize=rng.choice([32, 64, 256]),
        nested=rng.random() < 0.5,
        bias=rng.random() < 0.5,
        batch=rng.randint(1, 3),
        heads=kv_heads * rng.randint(1, 3),
        kv_heads=kv_heads,
        head_dim=head_dim,
        layout=rng.choice(LAYOUTS),
        rotary=rng.choice(ROTARIES[:2]),
        rotary_dim=2 * rng.randint(1, head_dim // 2),
        shared_tables=rng.random() < 0.5,
    )


PROBLEMS = [
    *(QKV(dtype=BF16, bias=True, layout=x, rotary=rotary) for x in LAYOUTS for rotary in ROTARIES),
    *(QKV(tokens, dtype=dtype, batch=2) for tokens in (1, 9, 20) for dtype in DTYPES),
    *(QKV(130, 64, FP16, bias=True, batch=2, layout=layout) for layout in LAYOUTS),
    QKV(batch=3, shared_tables=True),
    QKV(heads=3, kv_heads=3, layout="grouped"),
    QKV(heads=5, kv_heads=1, layout="grouped"),
    QKV(head_dim=8, rotary_dim=4),
    QKV(dtype=BF16, heads=2, kv_heads=1, head_dim=80, rotary_dim=32),
    QKV(40, dtype=FP16, heads=2, kv_heads=1, head_dim=96, rotary_dim=24, rotary="interleaved"),
    QKV(1, 576, BF16, nested=True, heads=2, kv_heads=1, head_dim=128),
    QKV(head_dim=7, rotary_dim=6, layout="concat"),
    QKV(head_dim=7, rotary=None, layout="grouped", K=33),
    *map(random_problem, range(10)),
]


def identity_qkv(values, backend, **options):
    """One head whose query, key and value are all `values`, [T, D]."""
    weight = NF4Weight.quantize(torch.eye(values.shape[1], 64))
    x = torch.nn.functional.pad(values, (0, 64 - values.shape[1]))[None]
    heads = run_qkv(x, [weight] * 3, {"num_heads": 1, **options}, *backend)
    return [head[0, 0].cpu() for head in heads]


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_matches_float64(backend, problem):
    problem.check(*backend)


@pytest.mark.parametrize(
    ("interleaved", "expected"),
    [(False, [-1.9841, 1.9599, 2.4624, 4.0198]), (True, [-1.1426, 1.9221, 2.9599, 4.0298])],
)
def test_pairing(backend, interleaved, expected):
    angles, values = torch.tensor([[[1, 1e-2]]]), torch.tensor([[1.0, 2, 3, 4]])
    tables = {"cos": angles.cos(), "sin": angles.sin(), "interleaved": interleaved}
    q, k, v = identity_qkv(values, backend, **tables)
    assert q[0].tolist() == k[0].tolist() == pytest.approx(expected, abs=5e-4)
    assert v[0].tolist() == pytest.approx([1, 2, 3, 4], abs=5e-4)


def test_far_positions_stay_apart_under_autocast(backend):
    angles = torch.tensor([[[256.0], [257.0]]])
    values = torch.tensor([[1.0, 0], [1, 0]], dtype=BF16)
    with torch.autocast(backend.device, BF16):
        q, _, _ = identity_qkv(values, backend, cos=angles.cos(), sin=angles.sin())
    assert q.flatten().tolist() == pytest.approx([-0.0398, -0.9992, 0.8193, -0.5734], rel=8e-3)


@pytest.mark.parametrize(
    ("layout", "heads", "kv_heads", "part", "expected"),
    [
        ("concat", 2, 2, 0, [0, 1, 2, 3]),
        ("grouped", 2, 2, 0, [0, 1, 6, 7]),
        ("grouped", 4, 2, 1, [4, 5, 12, 13]),
    ],
)
def test_the_rows_of_a_single_weight(backend, layout, heads, kv_heads, part, expected):
    channels = torch.arange(2.0 * (heads + 2 * kv_heads))
    weight = NF4Weight.quantize(channels[:, None].repeat(1, 64))
    options = {"num_heads": heads, "num_kv_heads": kv_heads, "layout": layout}
    out = run_qkv(torch.ones(1, 1, 64) / 64, weight, options, *backend)[part]
    assert out.flatten().tolist() == pytest.approx(expected, rel=2e-4)


@pytest.mark.parametrize(
    "formats",
    [[(64, True)] * 3, [(64, True), (64, False), (64, True)], [(32, False), (64, True), (256, 0)]],
    ids=["nested", "k-flattened", "block-sizes"],
)
def test_each_weight_keeps_its_own_scales(backend, formats):
    x, weights, options = QKV().inputs()
    weights = [
        random_weight(*weight.shape, *format, size)
        for weight, format, size in zip(weights, formats, (1, 10, 100), strict=True)
    ]
    check_qkv(x, weights, options, *backend)


def test_some_biases_are_missing_or_wider(backend):
    x, weights, options = QKV(dtype=FP16, bias=True).inputs()
    q, _, v = options["bias"]
    check_qkv(x, weights, options | {"bias": (None, v.float(), v)}, *backend)
    check_qkv(x, weights, options | {"bias": (q, None, None)}, *backend)


@pytest.mark.parametrize(
    "tables",
    [
        lambda cos, sin: (cos.repeat(1, 1, 2)[..., :8], sin.repeat(1, 1, 2)[..., :8]),
        lambda cos, sin: (cos.mT.contiguous().mT, sin),
        lambda cos, sin: (cos[:1], sin.float()),
        lambda cos, sin: (cos[:1].expand_as(cos), sin[:1].expand_as(sin)),
    ],
    ids=["half-of-full-width", "transposed", "unlike", "expanded"],
)
def test_strided_tables(backend, tables):
    x, weights, options = QKV(dtype=FP16, batch=2).inputs()
    cos, sin = tables(*to(backend.device, (options["cos"], options["sin"])))
    check_qkv(x, weights, options | {"cos": cos, "sin": sin}, *backend)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fusing_changes_no_bit(backend, dtype):
    x, weights, options = QKV(dtype=dtype, bias=True, rotary_dim=12).inputs()
    fused = run_qkv(x, weights, options, *backend)
    rotary = Rotary(options["cos"], options["sin"], False)
    for i, arguments in enumerate(zip(weights, options["bias"], strict=True)):
        y = linear(*to(backend.device, (x, *arguments)), backend=backend.name).cpu()
        y = y.unflatten(-1, (-1, 16)).transpose(1, 2)
        assert torch.equal(fused[i].cpu(), reference.projection.rotate(y, rotary) if i < 2 else y)


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_an_empty_batch(backend, batch, tokens):
    shapes = [tuple(out.shape) for out in QKV(tokens, batch=batch).run(*backend)]
    assert shapes == [(batch, heads, tokens, 16) for heads in (4, 2, 2)]


@pytest.mark.parametrize("tokens", [3, 19])
def test_a_strided_destination_is_filled_and_nothing_around_it(backend, tokens):
    x, weight = torch.randn(2, tokens, 64, dtype=FP16), random_weight(30, 64)
    room = torch.full((3, 4, tokens + 2, 22), torch.nan, dtype=FP16, device=backend.device)
    out = room[:2, 1:, 1:-1, 2::2]
    segment = Segment(weight.to(backend.device), None, 3, 10, 0, 3, 0, False)
    backends.choose(backend.name, room).project(x.to(backend.device), [segment], None, [out])
    contract.assert_accurate(by_token(out), lambda dtype: contract.linear(x, weight, None, dtype))
    assert room.isfinite().sum() == out.numel()
