"""NF4Weight against the format's definition and against bitsandbytes."""

import copy
import pickle

import pytest
import torch

import contract
from nf4fuse import NF4Weight, backends, nf4
from nf4fuse.nf4 import BLOCK_SIZES, CODES
from problems import DTYPES, random_weight


def linear4bit(bnb, N=64, K=128, **options):
    options = {"quant_type": "nf4", "compress_statistics": False} | options
    return bnb.nn.Linear4bit(K, N, compute_dtype=torch.float32, **options).to("cpu")


def stock_values(bnb, layer):
    return bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def test_the_high_nibble_comes_first():
    weight = NF4Weight(torch.tensor([0xF0], dtype=torch.uint8), torch.tensor([2.0]), (1, 2))
    assert weight.dequantize().tolist() == [[2, -2]]


def test_the_codes_are_bitsandbytes(bnb):
    assert torch.equal(torch.tensor(CODES), bnb.functional.get_4bit_type("nf4", device="cpu"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(64, 192), (3, 5), (7, 97), (1, 1)])
@pytest.mark.parametrize("blocksize", BLOCK_SIZES)
def test_quantize_gives_bitsandbytes_bytes(bnb, blocksize, shape, dtype):
    values = torch.randn(shape).to(dtype)
    values[1:2] = 0
    packed, state = bnb.functional.quantize_4bit(values, blocksize=blocksize, quant_type="nf4")
    weight = NF4Weight.quantize(values, blocksize)
    assert torch.equal(weight.packed, packed.flatten())
    assert torch.equal(weight.absmax, state.absmax)


def test_quantize_breaks_ties_as_bitsandbytes_does(bnb, cpu_kernels):
    codes = torch.tensor(CODES)
    middles = (codes[:-1] + codes[1:]) / 2
    near = [middles.nextafter(middles - 1), middles, middles.nextafter(middles + 1), codes]
    values = torch.cat([*near, torch.ones(3)]) * (1 + torch.rand(200, 1))
    values[0] /= values[0, -1].item()
    packed, _ = bnb.functional.quantize_4bit(values, quant_type="nf4")
    assert torch.equal(NF4Weight.quantize(values).packed, packed.flatten())


@pytest.mark.parametrize("dtype", DTYPES)
def test_quantize_at_both_ends_of_the_float_range(bnb, cpu_kernels, threads, dtype):
    """Subnormals, zeros of both signs, and a short last block of each size."""
    threads(3)
    limits = torch.finfo(dtype)
    sizes = [0, -0.0, limits.tiny * limits.eps, limits.tiny / 8, limits.tiny, 1, limits.max]
    for last in sizes:
        rows = (torch.rand(1100, 64) * 2 - 1) * torch.tensor(sizes).repeat(200)[:1100, None]
        rows[-1] = last * torch.rand(64)
        values = rows.to(dtype).view(1, -1)[:, :-7]
        packed, state = bnb.functional.quantize_4bit(values, quant_type="nf4")
        weight = NF4Weight.quantize(values)
        assert torch.equal(weight.packed, packed.flatten())
        assert torch.equal(weight.absmax, state.absmax)


def test_the_quantizer_of_other_devices_gives_the_same(monkeypatch):
    values = torch.randn(33, 301)
    values[5] = 0
    native = NF4Weight.quantize(values)
    packed, absmax = torch.zeros_like(native.packed), torch.zeros_like(native.absmax)
    monkeypatch.setattr(nf4, "_QUANTIZE_STEP", 4096)
    nf4._quantize_in_torch(values.flatten(), 64, packed, absmax)
    assert torch.equal(packed, native.packed) and torch.equal(absmax, native.absmax)


@pytest.mark.parametrize(
    ("shape", "blocksize", "nested", "dtype"),
    [
        ((40, 128), 64, False, torch.float32),
        ((130, 128), 64, True, torch.bfloat16),
        ((40, 96), 32, False, torch.float16),
        ((33, 131), 4096, False, torch.bfloat16),
        ((3, 5), 64, True, torch.float32),
    ],
)
def test_decoding_is_exact(backend, shape, blocksize, nested, dtype):
    weight = random_weight(*shape, blocksize, nested)
    exact = contract.decode(weight).to(dtype)
    kernels = backends.choose(backend.name, torch.zeros(1, device=backend.device))
    assert torch.equal(kernels.dequantize(weight.to(backend.device), dtype).cpu(), exact)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("storage", [torch.uint8, *DTYPES])
def test_a_layer_is_read_in_place(bnb, storage, nested):
    layer = linear4bit(bnb, 160, compress_statistics=nested, quant_storage=storage)
    weight = NF4Weight.from_bitsandbytes(layer)
    assert weight.packed.data_ptr() == layer.weight.data_ptr()
    assert weight.absmax.data_ptr() == layer.weight.quant_state.absmax.data_ptr()
    assert torch.equal(weight.dequantize(), stock_values(bnb, layer))


@pytest.mark.parametrize("saved", [False, True], ids=["repacked", "repacked-then-saved"])
@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.filterwarnings("ignore:bitsandbytes had repacked")
def test_a_repacked_layer_is_restored(bnb, nested, storage, saved):
    layer = linear4bit(bnb, compress_statistics=nested, quant_storage=storage)
    before, stored = stock_values(bnb, layer), layer.weight.data.clone().view(torch.uint8)
    repack = bnb.functional._convert_weight_packed_for_cpu
    layer.weight.data, _ = repack(layer.weight.data, layer.weight.quant_state)
    if saved:
        layer.state_dict()

    values = NF4Weight.from_bitsandbytes(layer).dequantize()
    assert (values - before).norm() / before.norm() < 3e-3  # the scales went through bfloat16
    assert layer.weight.dtype is storage
    assert torch.equal(layer.weight.data.view(torch.uint8), stored)
    assert torch.equal(stock_values(bnb, layer), values)


def test_undoing_a_repack_warns_once(bnb, recwarn):
    layer = linear4bit(bnb)
    repack = bnb.functional._convert_weight_packed_for_cpu
    layer.weight.data, _ = repack(layer.weight.data, layer.weight.quant_state)
    for _ in range(2):
        NF4Weight.from_bitsandbytes(layer)
    assert ["rounded to bfloat16" in str(warning.message) for warning in recwarn] == [True]


def test_other_layers_are_refused_by_name(bnb):
    for layer, cause in [
        (linear4bit(bnb, quant_type="fp4"), "FP4"),
        (bnb.nn.Linear4bit(64, 64, quant_type="nf4"), "not quantized"),
        (torch.nn.Linear(64, 64), "not quantized"),
    ]:
        with pytest.raises(ValueError, match=cause):
            NF4Weight.from_bitsandbytes(layer)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_weight_can_be_copied(clone):
    weight = random_weight(8, 64, nested=True)
    assert torch.equal(clone(weight).dequantize(), weight.dequantize())


def test_float_storage_may_end_in_padding(bnb):
    """bitsandbytes pads it from 0.51 on, and refused such a shape before."""
    layer = bnb.nn.Linear4bit(7, 3, quant_type="nf4").to("cpu")
    expected = NF4Weight.from_bitsandbytes(layer).dequantize()
    padded = torch.nn.functional.pad(layer.weight.data.flatten(), (0, 1))
    layer.weight.data = padded.view(torch.float32)[:, None]
    assert torch.equal(NF4Weight.from_bitsandbytes(layer).dequantize(), expected)
