"""What only the CPU back end promises."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import contract
from nf4fuse import NF4Weight, attention, linear
from nf4fuse.backends import cpu
from nf4fuse.backends.program import Projection
from nf4fuse.backends.projection import Segment, whole_segment
from nf4fuse.nf4 import NestedScales
from problems import DTYPES, QKV, Attention, Linear, dense_linear, random_weight, run_qkv


def fenced(tensor, at_end):
    """A copy beside an unreadable page, so that a read past that end kills the process."""
    page = mmap.PAGESIZE
    size = -(-tensor.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * page), dtype=torch.uint8)
    for offset in (0, page + size):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + offset), page, 0)
    start = page + (size - tensor.nbytes if at_end else 0)
    return memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(("K", "blocksize"), [(2112, 64), (576, 32), (96, 128), (50, 64)])
def test_a_row_has_the_same_bits_in_any_batch(cpu_kernels, monkeypatch, K, blocksize):
    x, weight, bias = Linear(300, K, blocksize=blocksize, nested=True, bias=True, N=70).inputs()
    batches = [linear(x[-tokens:], weight, bias) for tokens in (*range(1, 14), 33, 300)]
    monkeypatch.setenv("NF4FUSE_ISA", "scalar")
    alone = torch.stack([linear(row, weight, bias) for row in x])
    for batch in batches:
        assert torch.equal(batch, alone[-len(batch) :])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 40])
def test_threads_change_no_bit(cpu_kernels, monkeypatch, threads, tokens, dtype):
    inputs = QKV(tokens, 1024, dtype, bias=True, head_dim=64).inputs()
    results = []
    for count in (2, 5):
        threads(count)
        results.append(torch.cat(run_qkv(*inputs, "cpu"), 1))
    threads(1)
    monkeypatch.setenv("NF4FUSE_ISA", "scalar")
    alone = torch.cat(run_qkv(*inputs, "cpu"), 1)
    assert all(torch.equal(result, alone) for result in results)


def test_calls_from_several_threads():
    weight, inputs = random_weight(256, 512), [torch.randn(n, 512) for n in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: linear(x, weight), inputs))
    assert all(torch.equal(y, linear(x, weight)) for x, y in zip(inputs, results, strict=True))


def test_an_input_is_rounded_within_its_own_block(cpu_kernels):
    """Each value moves by at most 1 / 8,000 of the largest of its 64, whatever the other blocks."""
    x = torch.randn(20, 256) * torch.tensor([1e-6, 1, 1e3, 1]).repeat_interleave(64)
    x[:, 192:] = 1 + torch.rand(20, 64) / 100  # all large: the coarsest step
    x[:, 70] = 1000
    seen = linear(x, NF4Weight.quantize(torch.eye(256)))
    largest = x.view(20, 4, 64).abs().amax(-1).repeat_interleave(64, 1)
    assert ((seen - x).abs() <= largest / 8000 + x.abs() * 4e-5).all()


def test_an_outlier_that_meets_zero_weights(cpu_kernels):
    values, x = torch.randn(64, 4096), torch.randn(8, 4096)
    values[:, 7], x[:, 7] = 0, 1000
    weight = NF4Weight.quantize(values)
    rms, _ = contract.errors(linear(x, weight), contract.linear(x, weight, None, torch.float64))
    assert rms < 2e-3


@pytest.mark.parametrize("tokens", [1, 13])
@pytest.mark.parametrize("code", [0x00, 0xFF])
def test_the_largest_integer_sums_do_not_overflow(cpu_kernels, code, tokens):
    weight = NF4Weight(torch.full((256,), code, dtype=torch.uint8), torch.ones(8), (4, 128))
    y = linear(torch.ones(tokens, 128), weight)
    assert y.flatten().tolist() == pytest.approx([128 if code else -128] * 4 * tokens, rel=2e-4)


def test_subnormal_input(cpu_kernels):
    weight, x = random_weight(16, 128, size=1e30), torch.randn(2, 128) * 1e-40
    contract.assert_accurate(linear(x, weight), lambda d: contract.linear(x, weight, None, d))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_value_is_read_and_written_exactly(cpu_kernels, dtype):
    bias = torch.arange(2**16).to(torch.int16).view(dtype)
    y = linear(torch.zeros(32, dtype=dtype), random_weight(2**16, 32), bias)
    torch.testing.assert_close(y, bias, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_outputs_round_as_torch_does(cpu_kernels, dtype):
    bias = (torch.randint(2**20, (2**15,)) << 12).to(torch.int32).view(torch.float32)  # many ties
    y = linear(torch.zeros(32, dtype=dtype), random_weight(2**15, 32), bias)
    torch.testing.assert_close(y, bias.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_nothing_is_read_out_of_bounds(cpu_kernels, nested, at_end):
    for tokens in (1, 4, 6, 9, 13):
        for N, K in [(1, 64), (17, 96), (33, 576), (65, 1088), (3, 5)]:
            x, w, bias = Linear(tokens, K, torch.bfloat16, 64, nested, True, N).inputs()
            scales = w._nested and NestedScales(*(fenced(part, at_end) for part in w._nested))
            parts = fenced(w.packed, at_end), fenced(w.absmax, at_end)
            weight = NF4Weight(*parts, w.shape, _nested=scales)
            y = linear(fenced(x, at_end), weight, fenced(bias, at_end))
            assert torch.equal(y, linear(x, w, bias))
            assert torch.equal(cpu.dequantize(weight, torch.float32), w.dequantize())
            dense = w.dequantize(torch.bfloat16)
            y = dense_linear(x.view(1, -1, K), fenced(dense, at_end))
            assert torch.equal(y, dense_linear(x.view(1, -1, K), dense))


def test_output_rows_far_apart():
    x, weight, _ = Linear(dtype=torch.float16).inputs()
    out = torch.empty_strided((1, 1, 3, 40), (0, 0, 2**30, 1), dtype=torch.float16)
    cpu.project(x[None], [Segment(weight, None, 1, 40, 0, 1, 0, False)], None, [out])
    assert torch.equal(out[0, 0], linear(x, weight))


@pytest.mark.parametrize(("heads", "first_row"), [(1, 1), (2**62, 0)])
def test_the_binding_refuses_a_segment_past_its_weight(heads, first_row):
    segment = Segment(random_weight(8, 64), None, heads, 8, first_row, 1, 0, False)
    with pytest.raises(ValueError, match="past its weight"):
        cpu.project(torch.ones(1, 1, 64), [segment], None, [torch.empty(1, 1, 1, 8)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extras", [{}, {"alibi": True, "softcap": 4.0, "window": 200}], ids=str)
def test_a_query_has_the_same_bits_however_it_is_asked(
    cpu_kernels, monkeypatch, threads, dtype, extras
):
    q, k, v, options = Attention(
        300, None, dtype, heads=3, kv_heads=1, head_dim=24, **extras
    ).inputs()
    threads(5)
    results = [attention(q, k, v, **options)]
    steps = [attention(q[:, :, t : t + 1], k, v, kv_length=t + 1, **options) for t in (0, 130, 299)]
    for left, right in ((1, 0), (37, 5), (130, 0)):
        pad = lambda x: torch.nn.functional.pad(x, (0, 0, left, right), value=torch.nan)  # noqa: B023, E731
        mask = torch.ones(2, 1, 1, left + 300 + right, dtype=torch.bool)
        mask[1, ..., :left] = mask[1, ..., left + 300 :] = False
        batch = [torch.cat([torch.randn_like(pad(x)), pad(x)]) for x in (q, k, v)]
        results.append(attention(*batch, mask=mask, **options)[1:, :, left : left + 300])
    threads(1)
    monkeypatch.setenv("NF4FUSE_ISA", "scalar")
    alone = attention(q, k, v, **options)
    assert all(torch.equal(result, alone) for result in results)
    assert torch.equal(torch.cat(steps, 2), alone[:, :, [0, 130, 299]])


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_attention_reads_nothing_out_of_bounds(cpu_kernels, dtype, at_end):
    for tokens, keys, D in [(1, 1, 4), (1, 131, 16), (1, 37, 24), (40, 45, 7), (40, 129, 80)]:
        problem = Attention(
            tokens, keys, dtype, head_dim=D, mask="padding", bias="full", alibi=True
        )
        q, k, v, options = problem.inputs()
        del options["causal"]
        guarded = {name: fenced(tensor, at_end) for name, tensor in options.items()}
        out = attention(*(fenced(x, at_end) for x in (q, k, v)), **guarded)
        assert torch.equal(out, attention(q, k, v, **options))


def test_a_step_is_right_whichever_threads_have_a_core(threads):
    """With many more threads than cores, most lose theirs in the middle of a loop."""
    weights = [random_weight(256, 256) for _ in range(6)]
    ops = [Projection("x", (whole_segment(weight, None),), ("x",)) for weight in weights[1:]]
    ops.append(Projection("x", (whole_segment(weights[0], None),), ("y",)))
    program = cpu.prepare(ops, ["x"], ["y"])
    x = torch.randn(1, 3, 256)

    def run(count):
        threads(count)
        program.run((x,), (y := torch.full_like(x, torch.nan),))
        return y

    expected = run(1)
    assert all(torch.equal(run(count), expected) for count in [2, 5, 32] * 50)


def test_an_error_in_the_middle_of_a_step_leaves_the_threads_usable(threads):
    threads(3)
    wide, narrow = (whole_segment(random_weight(256, K), None) for K in (256, 64))
    x, y = torch.randn(1, 3, 256), torch.empty(1, 3, 256)
    ops = [Projection("x", (wide,), ("h",)), Projection("h", (narrow,), ("y",))]
    with pytest.raises(ValueError, match="do not fit together"):
        cpu.run(ops, {"x": x}, {"y": y})
    cpu.run([Projection("x", (wide,), ("y",))], {"x": x}, {"y": y})
    assert torch.equal(y, linear(x, wide.weight))
