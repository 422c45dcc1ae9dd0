"""Each error names the argument and its value."""

import re

import pytest
import torch

from nf4fuse import FallbackWarning, NF4Weight, fused_qkv, linear
from problems import QKV, random_weight

X, WEIGHT = torch.ones(2, 64), random_weight(8, 64)
BYTES, SCALES = WEIGHT.packed, WEIGHT.absmax
TABLE = torch.ones(1, 3, 8)


def refused(*words):
    pattern = ".*".join(map(re.escape, words))
    return pytest.raises((TypeError, ValueError), match=pattern)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((BYTES[:-1], SCALES, (8, 64)), ["packed", "256", "255"]),
        ((BYTES, SCALES[:-1], (8, 64)), ["absmax", "8", "7"]),
        ((BYTES.float(), SCALES, (8, 64)), ["packed", "float32"]),
        ((BYTES, SCALES.half(), (8, 64)), ["absmax", "float16"]),
        ((BYTES, SCALES.to("meta"), (8, 64)), ["absmax", "meta"]),
        ((b"bytes", SCALES, (8, 64)), ["packed", "bytes"]),
        ((BYTES, SCALES, (512,)), ["shape", "(512,)"]),
        ((BYTES, SCALES, (-8, -64)), ["shape", "-8"]),
        ((BYTES, SCALES, (8.0, 64)), ["shape", "8.0"]),
        ((BYTES, SCALES, (2**32, 2**32)), ["shape", "4294967296"]),
        ((BYTES, SCALES, (8, 64), 48), ["blocksize", "48"]),
    ],
)
def test_weight(arguments, words):
    with refused(*words):
        NF4Weight(*arguments)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (torch.ones(64), ["weight.shape", "64"]),
        (torch.ones(0, 64), ["weight.shape", "0"]),
        (torch.ones(2, 64, dtype=torch.int32), ["weight", "int32"]),
        (torch.tensor([[1.0, torch.inf]]), ["weight", "inf", "[0, 1]"]),
        (torch.tensor([[1.0], [torch.nan]]), ["weight", "nan", "[1, 0]"]),
    ],
)
def test_quantize(values, words):
    with refused(*words):
        NF4Weight.quantize(values)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": X[:, :63]}, ["x", "64", "(2, 63)"]),
        ({"x": X[0, 0]}, ["x", "()"]),
        ({"x": X.double()}, ["x", "float64"]),
        ({"x": X.tolist()}, ["x", "list"]),
        ({"x": X.to_sparse()}, ["x", "sparse"]),
        ({"x": X.to("meta")}, ["weight", "meta", "cpu"]),
        ({"weight": torch.ones(8, 64)}, ["weight", "Tensor"]),
        ({"bias": torch.ones(7)}, ["bias", "(8,)", "(7,)"]),
        ({"bias": torch.ones(8).half()}, ["bias", "float16"]),
        ({"bias": torch.ones(8, device="meta")}, ["bias", "meta"]),
        ({"backend": "cuda"}, ["backend", "'cuda'"]),
        ({"x": X.to("meta"), "weight": WEIGHT.to("meta"), "backend": "cpu"}, ["backend", "meta"]),
    ],
)
def test_linear(changes, words):
    with refused(*words):
        linear(**{"x": X, "weight": WEIGHT} | changes)


@pytest.mark.parametrize(
    ("layout", "changes", "words"),
    [
        ("triple", {"x": torch.ones(3, 128)}, ["x", "(3, 128)"]),
        ("triple", {"num_heads": 0}, ["num_heads", "0"]),
        ("triple", {"num_heads": 4.0}, ["num_heads", "4.0"]),
        ("triple", {"num_heads": 6}, ["num_heads", "64", "6"]),
        ("triple", {"num_kv_heads": 3}, ["num_kv_heads", "3"]),
        ("triple", {"num_kv_heads": 1}, ["num_kv_heads=1", "32"]),
        ("triple", {"weight": [WEIGHT] * 2}, ["weight", "2 items"]),
        ("triple", {"weight": [WEIGHT] * 3}, ["weight[0]", "(8, 64)"]),
        ("triple", {"bias": torch.ones(128)}, ["bias", "Tensor"]),
        ("triple", {"bias": [None, torch.ones(64), None]}, ["bias[1]", "(64,)"]),
        ("triple", {"layout": "grouped"}, ["layout", "triple"]),
        ("concat", {"layout": "packed"}, ["layout", "'packed'"]),
        ("concat", {"num_heads": 2}, ["num_heads=2", "(128, 128)"]),
        ("concat", {"bias": [None] * 3}, ["bias", "list"]),
        ("concat", {"sin": None}, ["sin=None"]),
        ("concat", {"cos": None, "sin": None, "rotary_dim": 8}, ["rotary_dim=8"]),
        ("concat", {"rotary_dim": 7}, ["rotary_dim", "7"]),
        ("concat", {"rotary_dim": 18}, ["rotary_dim", "18"]),
        ("concat", {"cos": TABLE.repeat(1, 1, 2)}, ["cos", "(1, 3, 16)", "cos[..., :8]"]),
        ("concat", {"sin": TABLE[..., :4]}, ["sin", "(1, 3, 4)"]),
        ("concat", {"cos": TABLE[:, :2]}, ["cos", "(1, 2, 8)"]),
        ("concat", {"cos": TABLE.repeat(2, 1, 1)}, ["cos", "(2, 3, 8)"]),
        ("concat", {"cos": TABLE[0]}, ["cos", "(3, 8)"]),
        ("concat", {"sin": TABLE.double()}, ["sin", "float64"]),
        ("concat", {"cos": TABLE.to("meta")}, ["cos", "meta"]),
    ],
)
def test_fused_qkv(layout, changes, words):
    x, weight, options = QKV(layout=layout).inputs()
    with refused(*words):
        fused_qkv(**{"x": x, "weight": weight} | options | changes)


def test_an_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("NF4FUSE_ISA", "mmx")
    with refused("NF4FUSE_ISA", "scalar", "'mmx'"):
        linear(X, WEIGHT)


@pytest.mark.parametrize("name", ["packed", "absmax"])
@pytest.mark.parametrize(
    "damage",
    [lambda t: t.resize_(1), lambda t: t.as_strided_((len(t),), (0,))],
    ids=["resized", "restrided"],
)
def test_a_tensor_that_changed_under_its_weight_is_never_read(backend, name, damage):
    weight = random_weight(8, 64).to(backend.device)
    damage(getattr(weight, name))
    with refused(name):
        linear(X.to(backend.device), weight, backend=backend.name)


@pytest.mark.parametrize("name", ["x", "packed", "absmax", "bias"])
@pytest.mark.parametrize("size", [0, 8])
def test_a_tensor_whose_storage_was_freed_is_never_read(backend, name, size):
    weight = random_weight(8, 64).to(backend.device)
    x, bias = torch.ones(2, 64, device=backend.device), torch.ones(8, device=backend.device)
    tensors = {"x": x, "packed": weight.packed, "absmax": weight.absmax, "bias": bias}
    tensors[name].untyped_storage().resize_(size)
    with refused(name, "storage"):
        linear(x, weight, bias, backend=backend.name)


def test_a_device_without_kernels_falls_back_and_says_so():
    with pytest.warns(FallbackWarning, match="device meta"):
        y = linear(X.to("meta"), WEIGHT.to("meta"))
    assert y.shape == (2, 8)
