"""The projection's steps that only the layers ask for: addend, clip, norm and strided outputs."""

import pytest
import torch

from contract import assert_gradients
from problems import DTYPES, Epilogue, run_qkv, unfused_qkv

FP32, BF16, FP16 = DTYPES


@pytest.mark.parametrize(
    "problem",
    [
        Epilogue(addends="qkv", bias=True, batch=2),
        Epilogue(addends="v", dtype=BF16, rotary=None, head_dim=80),
        Epilogue(addends="q", layout="grouped", tokens=13),
        Epilogue(clip=0.5, layout="concat", rotary=None),
        Epilogue(norm="rms", head_dim=128, heads=2, kv_heads=1),
        Epilogue(norm="gemma", dtype=BF16, rotary=None, head_dim=96, heads=2, kv_heads=1),
        Epilogue(norm="layer", head_dim=80, rotary_dim=32, bias=True, heads=2),
        Epilogue(norm="mixed", head_dim=7, rotary_dim=4, rotary="interleaved", K=35),
        Epilogue(norm="rms", all_heads=True, batch=2, bias=True, addends="q"),
        Epilogue(13, 64, BF16, norm="mixed", all_heads=True, layout="grouped", rotary_dim=8),
        Epilogue(35, addends="k", clip=1.0, norm="layer", dtype=FP16, layout="grouped"),
        Epilogue(260, 64, BF16, addends="qk", clip=1.0, norm="rms", heads=2, kv_heads=1),
    ],
    ids=str,
)
def test_against_float64(backend, problem):
    problem.check(*backend)


@pytest.mark.parametrize("dtype", DTYPES)
def test_fusing_an_addend_and_a_clip_changes_no_bit(backend, dtype):
    x, weight, options = Epilogue(dtype=dtype, addends="qkv", clip=1.3, bias=True).inputs()
    fused = run_qkv(x, weight, options, *backend)
    apart = run_qkv(x.requires_grad_(), weight, options, *backend)  # with gradients, torch adds
    assert all(map(torch.equal, fused, apart))


@pytest.mark.parametrize("norm", [None, "rms"])
def test_keys_and_values_go_to_their_places_and_nowhere_else(backend, norm):
    inputs = Epilogue(batch=2, norm=norm).inputs()
    # [tokens, k or v, batch, head_dim, heads]: no stride is the usual one.
    cache = torch.full((9, 2, 2, 16, 2), torch.nan, device=backend.device)
    places = cache[4:7].permute(1, 2, 4, 0, 3).unbind()
    run_qkv(*inputs, *backend, places)
    assert all(map(torch.equal, places, run_qkv(*inputs, *backend)[1:]))
    assert cache[:4].isnan().all() and cache[7:].isnan().all()


def test_a_nan_passes_the_clip(backend):
    x, weight, options = Epilogue(clip=0.1).inputs()
    x[0, 1, 0] = torch.nan
    for out in run_qkv(x, weight, options, *backend):
        assert out.isnan().all(-1).tolist() == [[[False, True, False]] * out.shape[1]]


@pytest.mark.parametrize("layout", ["triple", "grouped"])
def test_gradients(backend, layout):
    problem = Epilogue(addends="q", clip=1.5, norm="layer", bias=True, layout=layout)
    x, weight, options = problem.inputs()
    bias = options["bias"][1] if layout == "triple" else options["bias"]
    leaves = [x, bias, options["addends"][0], *options["norms"][1][:2]]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    outputs = run_qkv(x, weight, options, *backend)
    assert_gradients(outputs, lambda dtype: unfused_qkv(x, weight, options, dtype), leaves)
