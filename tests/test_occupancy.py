"""A Llama-3-8B block's launches fill an H100, as far as compiled code can show."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from nf4fuse import attention
from problems import Paged

pytest.importorskip("triton", reason="Triton is not installed")

import emulator
from machine_code import describe, empty_weight, main_loop, waits_first

pytestmark = pytest.mark.slow

# An H100's 132 SMs at 1.98 GHz each issue 128 instructions a clock, 64 of them to the integer
# pipe. Its memory gives 3 TB/s, and a weight with its scale is 0.5625 bytes.
SMS = 132
_CLOCKS_A_WEIGHT = SMS * 1.98e9 / (3e12 / 0.5625)
ISSUE_BUDGET, INTEGER_BUDGET = 128 * _CLOCKS_A_WEIGHT, 64 * _CLOCKS_A_WEIGHT
INTEGER_PIPE = re.compile(
    r"(LOP3|PRMT|SHF|F?SEL|IADD3|VIADD|LEA|[IF]SETP|PLOP3|MOV|V?[IF]MNMX|SGXT|BMSK|[FI]2FP|CS2R)\b"
)
PRODUCTS = ["qkv", "out", "up", "down"]


def compile_product(name, tokens=1, nested=False):
    """Gives its launches, and the weights that a thread decodes in one step of its loop."""
    with mock.patch.object(sys, "path", [str(Path(__file__).parents[1] / "bench"), *sys.path]):
        from harness.block_products import LLAMA_3_8B, Product
    from nf4fuse.kernels import backend, target, tiles

    launched, cpu = emulator.install(90, execute=False), torch.device("cpu")
    product = Product(name, LLAMA_3_8B, torch.bfloat16, cpu)
    op = product.op([empty_weight(N, product.K, nested) for N in product.rows])
    inputs = product.inputs(tokens)
    backend.prepare([op], list(inputs), op.outs).run((*inputs.values(),), product.outputs(tokens))
    tile = tiles.choose(
        tokens, sum(product.rows), product.K, 64, product.dtype, target.current(cpu)
    )
    return list(map(describe, launched)), tile.rows * tile.chunks * 64 / (32 * tile.warps)


def product_among(kernels):
    (found,) = (kernel for kernel in kernels if kernel.name in ("few_kernel", "many_kernel"))
    return found


@pytest.mark.parametrize("tokens", [1, 4, 16, 32, 64])
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.compiles(function=compile_product)
def test_a_product_has_warps_for_every_multiprocessor(outcome, name, tokens):
    kernels, _ = outcome.result()
    product = product_among(kernels)
    assert product.programs >= SMS and product.programs * product.warps >= 1024
    assert all(kernel.stack_bytes == 0 and waits_first(kernel.code) for kernel in kernels)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.compiles(function=compile_product)
def test_the_loop_has_few_enough_instructions_for_the_memory(outcome, name, tokens, nested):
    kernels, weights_a_thread = outcome.result()
    loop = main_loop(product_among(kernels).code)
    integer = [opcode for opcode in loop if INTEGER_PIPE.match(opcode)]
    assert len(loop) / weights_a_thread <= ISSUE_BUDGET
    assert 2 < len(integer) / weights_a_thread <= INTEGER_BUDGET  # the decoder alone needs 2


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.compiles(function=compile_product)
def test_at_one_token_a_product_is_one_launch(outcome, name):
    """With attention and its merge, a block then has six."""
    assert len(outcome.result()[0]) == 1


def compile_decode(paged, keys=512):
    launched = emulator.install(90, execute=False)
    if paged:
        Paged(((1, keys),), torch.bfloat16, 32, 8, 128, width=4, padding=0).run("triton")
    else:
        q, k = (torch.empty(1, *size, 128, dtype=torch.bfloat16) for size in ((32, 1), (8, keys)))
        attention(q, k, k, backend="triton")
    return describe(launched[-2])


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.compiles(function=compile_decode)
def test_decode_attention_has_programs_enough_and_overlaps_its_loads(outcome, paged):
    from nf4fuse.kernels import target, tiles

    kernel, h100 = outcome.result(), target.Target("cuda", 90, "cuda", SMS, 227 * 1024)
    keys = tiles.for_attention(4, 128, 0, paged, torch.bfloat16, h100).keys
    splits = kernel.programs // 8
    assert 8 * min(splits, 512 // keys) >= 64  # those that get keys
    assert kernel.shared_bytes >= 2 * 2 * keys * 128 * 2  # two buffers of keys, and of values
