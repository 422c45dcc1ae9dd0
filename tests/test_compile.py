"""Compiles the kernels for real GPUs at the size of Llama-3-8B, and reads the machine code."""

import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from nf4fuse import NF4Weight, attention, fused_qkv
from nf4fuse.nf4 import NestedScales
from problems import DTYPES, Epilogue, Linear, Paged

pytest.importorskip("triton", reason="Triton is not installed")

import triton

import emulator

FP32, BF16, FP16 = DTYPES
SHARED_KB = {75: 64, 80: 163, 89: 99, 90: 227, "gfx942": 64}

# An H100's 132 SMs at 1.98 GHz each issue 128 instructions a clock, 64 of them to the integer
# pipe. Its memory gives 3 TB/s, and a weight with its scale is 0.5625 bytes.
_CLOCKS_A_WEIGHT = 132 * 1.98e9 / (3e12 / 0.5625)
ISSUE_BUDGET, INTEGER_BUDGET = 128 * _CLOCKS_A_WEIGHT, 64 * _CLOCKS_A_WEIGHT
INTEGER_PIPE = re.compile(
    r"(LOP3|PRMT|SHF|F?SEL|IADD3|VIADD|LEA|[IF]SETP|PLOP3|MOV|V?[IF]MNMX|SGXT|BMSK|[FI]2FP|CS2R)\b"
)


class Compiled(NamedTuple):
    name: str
    shared_bytes: int
    stack_bytes: int  # where spilled registers go
    code: str


def empty_weight(N, K, nested):
    packed, blocks = torch.empty(N * K // 2, dtype=torch.uint8), N * K // 64
    if not nested:
        return NF4Weight(packed, torch.empty(blocks), (N, K))
    scales = NestedScales(torch.empty(-(-blocks // 256)), torch.empty(256), torch.empty(()))
    return NF4Weight(packed, torch.empty(blocks, dtype=torch.uint8), (N, K), _nested=scales)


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


def compile_epilogue(arch):
    launched = emulator.install(arch, execute=False)
    Epilogue(1, 1024, FP16, head_dim=256, addends="qv", clip=8.0, norm="layer").run("triton")
    return [describe(kernel) for kernel in launched]


def describe(kernel):
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        stack = re.search(r"\.private_segment_fixed_size:\s*(\d+)", code)
    else:
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
            code = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        stack = re.search(r"STACK:(\d+)", code)
    return Compiled(kernel.name, kernel.metadata.shared, int(stack[1]), code)


def main_loop(sass):
    """The opcodes of the longest loop."""
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@!PT )?(?:@!?\w+ )?([\w.]+)([^;]*);", sass)
    code = [(int(at, 16), "NOP" if never else opcode, rest) for at, never, opcode, rest in code]
    end = max(at for at, opcode, _ in code if opcode == "EXIT")
    jumps = [(int(rest.split()[-1], 16), at) for at, opcode, rest in code if opcode == "BRA"]
    first, last = max((jump for jump in jumps if jump[1] < end), key=lambda j: j[1] - j[0])
    return [opcode for at, opcode, _ in code if first <= at <= last]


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
@pytest.mark.parametrize("arch", SHARED_KB)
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
@pytest.mark.parametrize("arch", SHARED_KB)
@pytest.mark.compiles(function=compile_attention)
def test_attention_fits_and_uses_tensor_cores(outcome, arch, tokens, dtype, head_dim, extras):
    # Spilling a few words beats halving the tile. And without tensor cores, a dot keeps a
    # whole head of each operand in registers.
    spill = 256 if arch == 75 and head_dim == 256 else {80: 16, 89: 16, "gfx942": 40}.get(arch, 0)
    assert_fit(outcome.result(), arch, dtype, spill)


@pytest.mark.parametrize(
    ("tokens", "dtype", "extras"), [(1, BF16, ""), (1, FP16, "bias"), (512, BF16, "gemma")]
)
@pytest.mark.parametrize("arch", SHARED_KB)
@pytest.mark.compiles(function=compile_paged)
def test_paged_attention_fits_and_uses_tensor_cores(outcome, arch, tokens, dtype, extras):
    spill = 40 if (arch, extras) == (80, "gemma") else {80: 16, 89: 16, "gfx942": 40}.get(arch, 0)
    assert_fit(outcome.result(), arch, dtype, spill)


@pytest.mark.parametrize("arch", SHARED_KB)
@pytest.mark.compiles(function=compile_epilogue)
def test_the_whole_epilogue_fits(outcome, arch):
    assert_fit(outcome.result(), arch, FP16)


def assert_fit(kernels, arch, dtype, stack_bytes=0):
    assert kernels
    for kernel in kernels:
        assert kernel.shared_bytes <= 1024 * SHARED_KB[arch]
        assert kernel.stack_bytes <= stack_bytes
        tuned = kernel.name in ("few_kernel", "many_kernel", "attention_kernel", "paged_kernel")
        if arch == "gfx942":  # its matrix cores also have a full float32 mode, and a rounding one
            assert "v_mfma" in kernel.code or not tuned
            assert "xf32" not in kernel.code
        else:
            expected = tuned and dtype is not FP32 and arch >= 80
            assert bool(re.search(r"\bHG?MMA\b", kernel.code)) == expected


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.compiles(function=compile_qkv)
def test_the_loop_has_few_enough_instructions_for_an_h100s_memory(outcome, tokens, nested):
    from nf4fuse.kernels import target, tiles

    (kernel,) = outcome.result()
    tile = tiles.choose(tokens, 4096, BF16, target.Target("cuda", 90, "cuda"))
    weights_a_thread = tile.rows * tile.chunks * 64 / (32 * tile.warps)
    loop = main_loop(kernel.code)
    integer = [opcode for opcode in loop if INTEGER_PIPE.match(opcode)]
    assert len(loop) / weights_a_thread <= ISSUE_BUDGET
    assert 2 < len(integer) / weights_a_thread <= INTEGER_BUDGET  # the decoder alone needs 2


def launch_on(arch, dtype):
    emulator.install(arch, execute=False)
    Linear(dtype=dtype).run("triton")


@pytest.mark.parametrize(("arch", "dtype", "cause"), [(75, BF16, "bfloat16"), (70, FP16, "sm_70")])
@pytest.mark.compiles(function=launch_on)
def test_an_unsupported_gpu_is_named(outcome, arch, dtype, cause):
    with pytest.raises(RuntimeError, match=cause):
        outcome.result()
