"""Compiles the kernels for real GPUs at the size of Llama-3-8B, and reads the machine code."""

import functools
import re
import warnings
from importlib import metadata
from unittest import mock

import pytest
import torch

from nf4fuse import attention, backends, fused_qkv
from nf4fuse.backends.attention import AttentionOptions
from nf4fuse.backends.backward import Gradients, Sequences
from nf4fuse.backends.backward import Linear as WholeLinear
from nf4fuse.backends.delta_net import DeltaNet, DeltaRule, StatePages
from nf4fuse.backends.experts import Stack
from nf4fuse.backends.program import Mixture, Projection
from nf4fuse.backends.projection import LoRA, Norm, Prologue, Rotary, whole_segment
from nf4fuse.backends.sampler import Draw
from problems import DTYPES, Epilogue, Linear, Paged, run_ops

pytest.importorskip("triton", reason="Triton is not installed")

import emulator
from machine_code import describe, empty_weight, waits_first

FP32, BF16, FP16 = DTYPES
SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99, "gfx942": 64}
SLOW_TARGETS = [
    pytest.param(arch, marks=pytest.mark.slow) for arch in (75, 86, 89, 100, 120, "gfx942")
]
# The bytes that attention may spill.
SPILLS = {80: 16, 86: 16, 89: 16, 100: 16, 120: 80, "gfx942": 40}
every_target = pytest.mark.parametrize("arch", [80, 90, *SLOW_TARGETS])


def compile_qkv(tokens, nested, arch=90, dtype=BF16, K=4096):
    dtype = FP16 if arch == 75 and dtype is BF16 else dtype
    launched = emulator.install(arch, execute=False)
    weights = [empty_weight(N, K, nested) for N in (4096, 1024, 1024)]
    x, table = torch.empty(1, tokens, K, dtype=dtype), torch.empty(1, tokens, 64, dtype=dtype)
    with mock.patch("torch.mm"):
        fused_qkv(x, weights, num_heads=32, num_kv_heads=8, cos=table, sin=table, backend="triton")
    return [describe(kernel) for kernel in dict.fromkeys(launched)]


def compile_attention(arch, tokens, dtype, head_dim, extras):
    dtype = FP16 if arch == 75 and dtype is BF16 else dtype
    launched = emulator.install(arch, execute=False)
    q, k = (torch.empty(1, *size, head_dim, dtype=dtype) for size in ((32, tokens), (8, 2048)))
    options = {
        "alibi_slopes": torch.empty(32),
        "mask": torch.empty(tokens, 2048, dtype=torch.bool),
        "bias": torch.empty(32, 1, 2048, dtype=dtype),
        "softcap": 50.0,
        "window": 1024,
    }
    attention(q, k, k, backend="triton", **{name: options[name] for name in extras.split()})
    return [describe(kernel) for kernel in launched]


def compile_paged(arch, tokens, dtype, extras):
    dtype = FP16 if arch == 75 and dtype is BF16 else dtype
    launched = emulator.install(arch, execute=False)
    options = {"bias": {"alibi": "bias"}, "gemma": {"window": 1024, "softcap": 50.0}}.get(
        extras, {}
    )
    Paged(((tokens, 2048),), dtype, 32, 8, 128, width=16, padding=0, **options).run("triton")
    return [describe(kernel) for kernel in dict.fromkeys(launched)]


def compile_gate(arch, tokens, dtype, nested):
    """Its rows come from two weights in turns."""
    launched = emulator.install(arch, execute=False)
    bias = torch.empty(14336, dtype=dtype)
    gate, up = (whole_segment(empty_weight(14336, 4096, nested), bias) for _ in range(2))
    from nf4fuse.kernels.program import GatedProjection

    op = GatedProjection(Projection("x", (gate, up), ("y",)), "silu")
    x = torch.empty(1, tokens, 4096, dtype=dtype)
    run_ops([op], {"x": x}, {"y": (1, tokens, 14336)}, "triton")
    return [describe(kernel) for kernel in dict.fromkeys(launched)]


def compile_experts(arch, tokens, dtype, nested):
    """At the size of Qwen3-30B-A3B. Any wait for the device would read a value."""
    dtype = FP16 if arch == 75 and dtype is BF16 else dtype
    launched = emulator.install(arch, execute=False)
    weights = empty_weight(128 * 1536, 2048, nested), empty_weight(128 * 2048, 768, nested)
    op = Mixture("x", "logits", "x", "y", *(Stack(w, 128) for w in weights), "silu", 8, True)
    x, logits = (torch.empty(1, tokens, width, dtype=dtype) for width in (2048, 128))
    reads = dict.fromkeys(("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__index__"))
    run = functools.partial(run_ops, [op], {"x": x, "logits": logits}, {"y": x.shape}, "triton")
    run()  # the first launch reads the table of codes, which is on the host
    with mock.patch.multiple(torch.Tensor, **reads):
        run()
    return [describe(kernel) for kernel in dict.fromkeys(launched)]


def compile_delta_net(arch, dtype):
    """At the size of Qwen3.5-9B."""
    dtype = FP16 if arch == 75 and dtype is BF16 else dtype
    launched = emulator.install(arch, execute=False)
    rates = torch.empty(32, dtype=dtype)
    rule = DeltaRule(torch.empty(8192, 1, 4, dtype=dtype), rates, rates, 16, 128, 128)
    shapes = rule.state("")
    pages = StatePages(torch.empty(2, *shapes.matrices), rates.new_empty(2, *shapes.log), 0)
    values = {name: rates.new_empty(1, 1, n) for name, n in zip("qkvba", rule.widths, strict=True)}
    values["starts"] = torch.empty(2, dtype=torch.int32)
    values["states"] = torch.empty(1, 4, 1, dtype=torch.int32)
    ops = [DeltaNet(tuple("qkvba"), "y", rule, state) for state in (pages, None)]
    run_ops(ops, values, {"y": (1, 1, 4096)}, "triton")
    return [describe(kernel) for kernel in launched]


def compile_wide_heads(arch, tokens, dtype):
    """Gemma 4's heads of 512, on pages and off them, with sinks."""
    dtype = FP16 if arch == 75 and dtype is BF16 else dtype
    launched = emulator.install(arch, execute=False)
    from nf4fuse.kernels import backend

    q, k = (torch.empty(1, *size, 512, dtype=dtype) for size in ((8, tokens), (1, 2048)))
    mask = torch.empty(1, 1, tokens, 2048, dtype=torch.bool)
    options = AttentionOptions(1.0, 2048, True, mask, sinks=torch.empty(8, dtype=dtype))
    backend.attend(q, k, k, options, q)
    Paged(((tokens, 2048),), dtype, 8, 1, 512, width=16, padding=0).run("triton")
    if tokens > 1:
        backend.attend_backward(q, k, k, options._replace(mask=None), q)
    return [describe(kernel) for kernel in dict.fromkeys(launched)]


def compile_epilogue(arch):
    launched = emulator.install(arch, execute=False)
    Epilogue(1, 1024, FP16, head_dim=256, addends="qv", clip=8.0, norm="layer").run("triton")
    return [describe(kernel) for kernel in launched]


def compile_backward(arch, dtype, head_dim, extras):
    """Those of a block's ops. Flat attention has all the `extras` but a mask."""
    dtype = FP16 if arch == 75 and dtype is BF16 else dtype
    launched = emulator.install(arch, execute=False)
    from nf4fuse.kernels import backend

    x, gate = torch.empty(2, 1, 64, 4096, dtype=dtype)
    q, k = (torch.empty(1, 64, heads, head_dim, dtype=dtype).transpose(1, 2) for heads in (32, 8))
    starts = torch.empty(2, dtype=torch.int32)
    terms = {"mask": torch.empty(1, 1, 64, 64, dtype=torch.bool), "window": 1024, "softcap": 50.0}
    terms |= {"bias": torch.empty(1, 32, 1, 64, dtype=dtype), "slopes": torch.empty(32)}
    options = AttentionOptions(0.1, 64, True, **{name: terms[name] for name in extras.split()})
    sequences = None if "mask" in extras else Sequences([0, 64], [0, 64], starts, starts)
    backend.attend_backward(q, k, k, options, q, sequences)
    if not extras:
        lora = LoRA(x[0, :16], x[0, :16].T.contiguous(), 1.0, 0.05, starts[:1])
        linears = [WholeLinear(empty_weight(4096, 4096, True), (lora,), x)]
        for prologue in (Prologue(Norm(x[0, 0], None, 1e-5)), Prologue(None, "silu", gate)):
            with mock.patch("torch.addmm"):
                backend.project_backward(x, prologue, linears, Gradients(x, gate, [lora[:2]]))
        backend.rotary_backward(q, Rotary(x[..., :64], x[..., :64], False), q)
    return [describe(kernel) for kernel in dict.fromkeys(launched)]


@pytest.mark.parametrize(
    ("dtype", "head_dim", "extras"),
    [
        (BF16, 128, ""),
        pytest.param(FP16, 64, "bias slopes", marks=pytest.mark.slow),
        pytest.param(BF16, 128, "mask", marks=pytest.mark.slow),
        pytest.param(BF16, 256, "softcap window", marks=pytest.mark.slow),
        pytest.param(FP32, 128, "mask", marks=pytest.mark.slow),
        pytest.param(FP32, 256, "window", marks=pytest.mark.slow),
    ],
)
@every_target
@pytest.mark.compiles(function=compile_backward)
def test_the_backward_kernels_fit(outcome, arch, dtype, head_dim, extras):
    # Without tensor cores, a dot keeps a whole head of each operand in registers.
    spill = 4096 if dtype is FP32 else 512 if arch == 75 else SPILLS.get(arch, 0)
    assert_fit(outcome.result(), arch, dtype, spill)


@pytest.mark.parametrize(
    ("tokens", "dtype", "nested", "K"),
    [
        (1, BF16, False, 4096),
        (8, FP16, True, 4096),
        (16, BF16, True, 4096),
        (32, BF16, False, 4096),
        (64, BF16, True, 4096),
        (1, FP32, True, 4096),
        (64, FP32, False, 4096),
        (1024, BF16, True, 4096),
        (3, FP16, False, 100),
    ],
)
@every_target
@pytest.mark.compiles(function=compile_qkv)
def test_the_kernels_fit_and_use_tensor_cores(outcome, arch, tokens, dtype, nested, K):
    assert_fit(outcome.result(), arch, dtype)


@pytest.mark.parametrize(
    ("tokens", "dtype", "head_dim", "extras"),
    [
        (1, BF16, 128, "alibi_slopes"),
        (1, FP16, 128, "mask softcap"),
        (512, BF16, 128, ""),
        (512, FP16, 128, "mask bias"),
        (512, BF16, 256, "softcap window"),
        (512, FP32, 128, "mask"),
    ],
)
@every_target
@pytest.mark.compiles(function=compile_attention)
def test_attention_fits_and_uses_tensor_cores(outcome, arch, tokens, dtype, head_dim, extras):
    # Spilling a few words beats halving the tile. And without tensor cores, a dot keeps a
    # whole head of each operand in registers.
    spill = 256 if arch == 75 and head_dim == 256 else SPILLS.get(arch, 0)
    assert_fit(outcome.result(), arch, dtype, spill)


@pytest.mark.parametrize(
    ("tokens", "dtype", "extras"), [(1, BF16, ""), (1, FP16, "bias"), (512, BF16, "gemma")]
)
@every_target
@pytest.mark.compiles(function=compile_paged)
def test_paged_attention_fits_and_uses_tensor_cores(outcome, arch, tokens, dtype, extras):
    spill = SPILLS.get(arch, 0)
    if extras == "gemma":
        is_worse = metadata.version("triton").startswith("3.8.")
        spill = {80: 96 if is_worse else 40, 86: 40, 120: 128 if is_worse else 80}.get(arch, spill)
    assert_fit(outcome.result(), arch, dtype, spill)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "dtype", "nested"), [(1, BF16, False), (64, FP16, True)])
@pytest.mark.parametrize("arch", [90, "gfx942"])
@pytest.mark.compiles(function=compile_gate)
def test_a_gated_product_fits(outcome, arch, tokens, dtype, nested):
    assert_fit(outcome.result(), arch, dtype)


@pytest.mark.parametrize(
    ("tokens", "dtype", "nested"),
    [(1, BF16, False), pytest.param(1024, FP16, True, marks=pytest.mark.slow)],
)
@every_target
@pytest.mark.compiles(function=compile_experts)
def test_experts_fit_in_five_launches_and_never_wait(outcome, arch, tokens, dtype, nested):
    assert len(outcome.result()) == 5
    assert_fit(outcome.result(), arch, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16])
@pytest.mark.parametrize("arch", [75, 80, 90, "gfx942"])
@pytest.mark.compiles(function=compile_delta_net)
def test_delta_net_fits(outcome, arch, dtype):
    assert_fit(outcome.result(), arch, dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (512, BF16)])
@pytest.mark.parametrize("arch", [86, 90, "gfx942"])
@pytest.mark.compiles(function=compile_wide_heads)
def test_heads_of_512_fit(outcome, arch, tokens, dtype):
    assert_fit(outcome.result(), arch, dtype)


@every_target
@pytest.mark.compiles(function=compile_epilogue)
def test_the_whole_epilogue_fits(outcome, arch):
    assert_fit(outcome.result(), arch, FP16)


def compile_sampler(arch):
    launched = emulator.install(arch, execute=False)
    logits = torch.empty(1, 128256, dtype=FP16)
    backends.choose("triton", logits).sample(logits, [Draw(0)])
    return [describe(kernel) for kernel in launched]


@every_target
@pytest.mark.compiles(function=compile_sampler)
def test_the_sampler_fits_and_has_no_float64(outcome, arch):
    assert_fit(kernels := outcome.result(), arch, FP16)
    assert not re.search(r"\bD(ADD|MUL|FMA|SETP)\b|_f64", kernels[0].code)


def assert_fit(kernels, arch, dtype, stack_bytes=0):
    assert kernels
    for kernel in kernels:
        assert kernel.shared_bytes <= 1024 * SHARED_KB[arch]
        assert kernel.stack_bytes <= stack_bytes
        assert waits_first(kernel.code) == (arch in (90, 100, 120))
        tuned = kernel.name in ("few_kernel", "many_kernel", "attention_kernel", "paged_kernel")
        tuned |= kernel.name.endswith("_grads_kernel")
        if arch == "gfx942":  # its matrix cores also have a full float32 mode, and a rounding one
            assert "v_mfma" in kernel.code or not tuned
            assert "xf32" not in kernel.code
        else:
            expected = tuned and dtype is not FP32 and arch >= 80
            assert bool(re.search(r"\b(HG?|UTCH)MMA\b", kernel.code)) == expected


def launch_on(arch, dtype, card):
    emulator.install(arch, execute=False, card=card)
    Linear(dtype=dtype).run("triton")


@pytest.mark.parametrize(
    ("arch", "dtype", "card", "cause"),
    [
        (75, BF16, None, "bfloat16"),
        (70, FP16, None, "sm_70"),
        (80, FP16, (8, 48), "memory, got 48"),
    ],
)
@pytest.mark.compiles(function=launch_on)
def test_an_unsupported_gpu_is_named(outcome, arch, dtype, card, cause):
    with pytest.raises(RuntimeError, match=cause):
        outcome.result()


def fall_back_on(card):
    """With no back end named, as for a tensor on that GPU."""
    emulator.install(80, execute=False, card=card)
    on_the_gpu = mock.patch.multiple(torch.Tensor, is_cpu=False, is_cuda=True)
    with warnings.catch_warnings(record=True, action="default") as seen:
        for _ in range(3):
            with on_the_gpu:
                chosen = backends.choose(None, torch.empty(1))
    return chosen is backends.reference, [str(warning.message) for warning in seen]


@pytest.mark.parametrize("card", [(8, 48)])
@pytest.mark.compiles(function=fall_back_on)
def test_too_little_shared_memory_falls_back_with_one_warning(outcome, card):
    is_reference, (message,) = outcome.result()
    assert is_reference and "99 KB of shared memory, got 48" in message
