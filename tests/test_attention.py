"""`attention` and `alibi_slopes` on every back end, against float64."""

import math
import random

import pytest
import torch

import contract
from nf4fuse import FallbackWarning, alibi_slopes, attention
from nf4fuse.ops.attention import describe_options
from nf4fuse.ops.autograd import attend
from problems import DTYPES, Attention, check_attention, run_attention, to

FP32, BF16, FP16 = DTYPES
ONE_HEAD = {"heads": 1, "kv_heads": 1}


@pytest.mark.parametrize(
    "problem",
    [
        *(Attention(1, keys, heads=3, kv_heads=1) for keys in (1, 127, 128, 129)),
        *(Attention(1, 600, dtype, head_dim=64, kv_heads=1, alibi=True) for dtype in DTYPES),
        *(Attention(67, 135, dtype, kv_heads=1, heads=2, head_dim=32) for dtype in DTYPES),
        *(Attention(3, 40, BF16, head_dim=D) for D in (1, 7, 24, 80, 96, 256, 512)),
        Attention(1, 520, FP16, heads=71, kv_heads=1),
        Attention(1, 700, BF16, batch=2, kv_heads=1, mask="padding", bias="keys", spare=9),
        Attention(2, 900, BF16, kv_heads=1, window=600),
        Attention(200, dtype=FP16, window=70, **ONE_HEAD),
        Attention(7, 19, window=1),
        Attention(7, 19, window=3, causal=False),
        Attention(20, 9, causal=False),
        Attention(20, 9),
        Attention(9, 30, heads=6, kv_heads=6, alibi=True, causal=False, spare=2),
        Attention(9, 30, batch=2, mask="random", bias="full", softcap=2.0),
        Attention(18, batch=3, mask="padding", alibi=True),
        Attention(softcap=1e6),
    ],
    ids=str,
)
def test_against_float64(backend, problem):
    problem.check(*backend)


@pytest.mark.parametrize("seed", range(3))
def test_random_combinations(cpu_kernels, seed):
    pick = random.Random(seed).choice
    for _ in range(25):
        kv_heads = pick([1, 2])
        Attention(
            *(pick([1, 1, 2, 17, 70]), pick([1, 33, 128, 300]), pick(DTYPES), pick([1, 2])),
            *(kv_heads * pick([1, 3, 4]), kv_heads, pick([4, 16, 40, 48])),
            *(pick([None, "padding", "random"]), pick([None, "keys", "full"])),
            *(pick([False, True]), pick([False, True]), pick([None, 5, 150])),
            *(pick([None, 5.0]), pick([False, True]), pick([0, 50])),
        ).check("cpu")


def test_the_slopes():
    assert alibi_slopes(6).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
    assert alibi_slopes(1).tolist() == [1 / 256]


@pytest.mark.parametrize("heads", [2, 8, 12, 71, 112])
def test_the_slopes_are_blooms(heads):
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    theirs = bloom.build_alibi_tensor(torch.ones(1, 2), heads, FP32)[:, 0, 1]
    torch.testing.assert_close(alibi_slopes(heads), theirs, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("slope", "expected"),
    [(1 / 2, [0.1863, 0.3072, 0.5065]), (1 / 2 / math.sqrt(16), [0.2926, 0.3316, 0.3758])],
    ids=["bloom", "falcon"],
)
def test_alibi_is_added_after_scaling(backend, slope, expected):
    q, keys = torch.zeros(1, 1, 1, 16), torch.eye(3, 16)[None, None]
    out = run_attention(q, keys, keys, {"alibi_slopes": torch.tensor([slope])}, *backend)
    assert out.flatten()[:3].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("hiding", ["mask", "bias"])
def test_a_query_with_nothing_to_see_gives_zeros(backend, hiding):
    q, k, v, _ = Attention(4, batch=2).inputs()
    mask = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]]).bool()[:, None, None]
    out = run_attention(
        q, k, v, {hiding: mask if hiding == "mask" else mask.float().log()}, *backend
    )
    assert not out[1].any() and not out[0, :, :2].any()
    solo = [x[:1, :, 2:] for x in (q, k, v)]
    contract.assert_accurate(out[:1, :, 2:], lambda dtype: contract.attention(*solo, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_float_mask_adds_and_hides(backend, dtype):
    q, k, v, options = Attention(6, 20, dtype, mask="random", bias="full").inputs()
    options["mask"][:, :, 0], options["bias"] = False, options["bias"].to(dtype)
    mask = options["bias"].masked_fill(~options["mask"], torch.finfo(dtype).min)
    inputs = to(backend.device, (q, k, v, mask))
    described = describe_options(*inputs, None, True, *[None] * 5)
    out = attend(*inputs[:3], described, backend.name)
    contract.assert_accurate(out, lambda dtype: contract.attention(q, k, v, dtype, **options))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["q", "k", "v"])
def test_a_nan_reaches_only_the_queries_that_see_it(backend, where, value):
    q, k, v, _ = Attention(6, **ONE_HEAD).inputs()
    q, options = q.abs(), {"window": 2}
    clean = run_attention(q, k, v, options, *backend)
    {"q": q, "k": k, "v": v}[where][0, 0, 2, 0] = value
    out = run_attention(q, k, v, options, *backend)
    reached = [2] if where == "q" else [2, 3]
    assert (~out[0, 0].isfinite()).any(-1).nonzero().flatten().tolist() == reached
    assert torch.equal(out[0, 0, [0, 1, 4, 5]], clean[0, 0, [0, 1, 4, 5]])


def test_large_scores(backend):
    q, k, v, _ = Attention(3, 150, **ONE_HEAD).inputs()
    check_attention(q.round(), k.round(), v, {"scale": 1024.0}, *backend)
    check_attention(q, k, v, {"bias": torch.full((1,), -64.0), "scale": -0.5}, *backend)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_strides_change_no_bit(backend, dtype):
    q, k, v, options = Attention(5, 40, dtype, batch=2, mask="random", bias="full").inputs()
    expected = run_attention(q, k, v, options, *backend)

    def odd(x):
        if not torch.is_tensor(x):
            return x
        return x.to(backend.device).permute(3, 2, 0, 1).contiguous().permute(2, 3, 1, 0)

    out = run_attention(*map(odd, (q, k, v)), {n: odd(x) for n, x in options.items()}, *backend)
    torch.testing.assert_close(
        out, expected, **{} if backend.name != "cpu" else {"rtol": 0, "atol": 0}
    )


def test_keys_far_apart(backend):
    q, k, v, _ = Attention(3, dtype=FP16, **ONE_HEAD).inputs()
    far = torch.empty_strided(k.shape, (0, 0, 2**30, 1), dtype=FP16, device=backend.device)
    check_attention(q, far.copy_(k), v, {}, *backend)


@pytest.mark.parametrize("keys", [30, 600])
def test_a_length_on_the_device(backend, keys):
    """As CUDA graphs and torch.compile have it: the host never reads it."""
    q, k, v, options = Attention(1, keys, BF16, kv_heads=1, alibi=True, spare=300).inputs()
    inputs = to(backend.device, (q, k, v))
    described = describe_options(*inputs, None, None, True, options["alibi_slopes"], *[None] * 4)
    described = described._replace(length=torch.tensor(keys, device=backend.device))
    out = attend(*inputs, described, backend.name)
    contract.assert_accurate(out, lambda dtype: contract.attention(q, k, v, dtype, **options))
    if backend.name == "triton":
        for wrong in (-1, keys + 301, 2**40):
            described.length.fill_(wrong)
            assert attend(*inputs, described, "triton").isnan().all()


@pytest.mark.parametrize(("B", "T", "S"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty(backend, B, T, S):
    q, k = torch.ones(B, 2, T, 8), torch.ones(B, 1, S, 8)
    out = run_attention(q, k, k, {"mask": torch.ones(S, dtype=torch.bool)}, *backend)
    assert out.shape == q.shape and not out.any()


@pytest.mark.triton
def test_a_head_too_wide_for_triton_falls_back_and_says_so(triton_device):
    with pytest.warns(FallbackWarning, match="heads up to 512, got 520"):
        Attention(head_dim=520).check("triton", triton_device)


@pytest.mark.parametrize(
    "problem",
    [
        Attention(batch=2),
        Attention(3, 9, batch=2, mask="padding", bias="keys", window=5, spare=2),
        Attention(9, batch=2, mask="padding", alibi=True, softcap=3.0, spare=2),
        Attention(4, 9, BF16, causal=False),
        Attention(9, batch=2, mask="padding", garbage=True),
        Attention(9, batch=2, mask="padding", garbage=True, alibi=True),
    ],
    ids=str,
)
def test_gradients(backend, problem, monkeypatch):
    monkeypatch.setattr("nf4fuse.backends.reference.attention._SCORES_AT_A_TIME", 200)
    q, k, v, options = problem.inputs()
    learned = [options[name] for name in ("bias", "alibi_slopes") if name in options]
    leaves = [leaf.requires_grad_() for leaf in (q, k, v, *learned)]
    out = run_attention(q, k, v, options, *backend)
    exact = contract.gradients([contract.attention(q, k, v, torch.float64, **options)], leaves)
    for ours, wanted in zip(contract.gradients([out], leaves), exact, strict=True):
        assert (ours - wanted).norm() <= (2e-2 if problem.dtype is BF16 else 1e-5) * wanted.norm()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {"bias": 300 + torch.arange(9) * 0.7}),
        (FP32, {"bias": (torch.arange(9) < 3) * -(2.0**10)}),
        (FP32, {"scale": 0.0}),
        (FP32, {"scale": -0.3}),
    ],
    ids=["fine-bias", "large-bias", "zero-scale", "negative-scale"],
)
def test_gradients_that_sdpa_would_get_wrong(dtype, options):
    *leaves, _ = Attention(9, dtype=dtype).inputs()
    leaves = [leaf.requires_grad_() for leaf in leaves]
    outs = attention(*leaves, **options), contract.attention(*leaves, torch.float64, **options)
    for ours, exact in zip(*(contract.gradients([out], leaves) for out in outs), strict=True):
        assert (ours - exact).norm() <= (1e-2 if dtype is BF16 else 1e-3) * exact.norm()


def test_a_second_derivative():
    def second(function):
        (first,) = torch.autograd.grad(function(q, k, v).square().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum(), q)[0]

    q, k, v, _ = Attention().inputs()
    q.requires_grad_()
    exact = second(lambda *qkv: contract.attention(*qkv, torch.float64))
    torch.testing.assert_close(second(attention), exact, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("tokens", "keys"), [(4, 9), (1, 600)])
def test_as_in_eager_attention_a_blind_query_can_average(backend, tokens, keys):
    q, k, v, options = Attention(tokens, keys, mask="random", causal=False, kv_heads=1).inputs()
    options["mask"][:, 1:3, 0] = False
    inputs = to(backend.device, (q, k, v, options["mask"]))
    described = describe_options(*inputs, None, False, *[None] * 5)._replace(
        masked_rows_attend_uniformly=True
    )
    expected = contract.attention(q, k, v, torch.float64, **options)
    blind = ~options["mask"].any(-1)
    expected[blind] = v.mean(2)[0].double()
    contract.assert_accurate(attend(*inputs[:3], described, backend.name), lambda _: expected)


def test_one_tensor_as_q_k_and_v():
    x = torch.randn(1, 2, 5, 8, requires_grad=True)
    (ours,) = contract.gradients([attention(x, x, x)], [x])
    (exact,) = contract.gradients([contract.attention(x, x, x, torch.float64)], [x])
    torch.testing.assert_close(ours, exact)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_alibi_needs_no_score_matrix(name, monkeypatch):
    monkeypatch.setattr("nf4fuse.backends.reference.attention._SCORES_AT_A_TIME", 2**16)
    q, k, v, options = Attention(1024, alibi=True, **ONE_HEAD).inputs()
    with torch.profiler.profile(profile_memory=True) as profile:
        attention(q, k, v, backend=name, **options)
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 1024**2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(4, 5, 16)}, ValueError, r"q must have shape.*\(4, 5, 16\)"),
        ({"q": torch.ones(1, 4, 5, 16).double()}, TypeError, "q must have dtype.*float64"),
        ({"k": torch.ones(1, 3, 5, 16)}, ValueError, r"a divisor of 4.*\(1, 3, 5, 16\)"),
        ({"k": torch.ones(1, 2, 5, 8)}, ValueError, r"k must have shape.*\(1, 2, 5, 8\)"),
        ({"k": torch.ones(1, 2, 5, 16).half()}, TypeError, "k must have dtype.*float16"),
        ({"v": torch.ones(1, 2, 4, 16)}, ValueError, r"v must have the shape of k.*4, 16\)"),
        ({"v": torch.ones(1, 2, 5, 16, device="meta")}, ValueError, "v must be on device cpu"),
        ({"mask": torch.ones(5, 5)}, TypeError, "mask must have dtype torch.bool"),
        ({"mask": torch.ones(5, 4).bool()}, ValueError, r"mask must broadcast.*\(5, 4\)"),
        ({"bias": torch.ones(5, 5).bool()}, TypeError, "bias must have dtype"),
        ({"bias": torch.ones(1, 1, 1, 1, 5)}, ValueError, "bias must broadcast"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, r"alibi_slopes.*\(4,\), got \(2,\)"),
        ({"alibi_slopes": [1.0] * 4}, TypeError, "alibi_slopes must be a tensor"),
        (dict.fromkeys("kv", torch.ones(16).expand(1, 1, 2**50, 16)), ValueError, r"under 2\^30"),
        ({"causal": "no"}, TypeError, "causal.*'no'"),
        ({"window": 0}, ValueError, "window must be positive, got 0"),
        ({"softcap": 0}, ValueError, "softcap must be positive.*got 0"),
        ({"scale": math.nan}, ValueError, "scale must be finite.*nan"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"kv_length": 6}, ValueError, "kv_length.*5 keys.*got 6"),
        ({"kv_length": torch.tensor(-1)}, ValueError, "kv_length.*got -1"),
        ({"kv_length": torch.tensor([5])}, ValueError, "kv_length must be 0-d"),
        ({"kv_length": 2.0}, TypeError, "kv_length must be an integer"),
        ({"backend": "gpu"}, ValueError, "backend.*'gpu'"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])  # which has a shorter way
def test_bad_input_is_named(change, error, message, mode):
    q, k, v, _ = Attention().inputs()
    with mode(), pytest.raises(error, match=message):
        attention(**{"q": q, "k": k, "v": v} | change)


@pytest.mark.triton
def test_a_replayed_launch_follows_a_growing_cache(triton_device):
    """On Triton the launches are kept, and only the length changes."""
    torch.manual_seed(0)
    keys, values = torch.randn(2, 1, 1, 600, 16, device=triton_device)
    for length in (1, 2, 3, 17, 599, 600, 5):
        q = torch.randn(1, 2, 1, 16, device=triton_device)
        k, v = keys[:, :, :length], values[:, :, :length]
        wanted = attention(q, k, v, backend="reference")
        torch.testing.assert_close(attention(q, k, v, backend="triton"), wanted)
