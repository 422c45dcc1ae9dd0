"""Compiles both passes of a mixture with LoRAs for real GPUs, at the size of gpt-oss-20b."""

from unittest import mock

import pytest
import torch

from nf4fuse import backends
from nf4fuse.backends.experts import ClampedGate, Mixture, Stack
from nf4fuse.backends.projection import LoRA
from nf4fuse.ops.stepwise.experts import run_mixture

pytest.importorskip("triton", reason="Triton is not installed")

import emulator
from machine_code import describe, empty_weight, waits_first
from test_compile import BF16, FP32, SHARED_KB

pytestmark = pytest.mark.slow


def compile_both_passes(arch, dtype, lora_dtype):
    """Any wait for the device would read a value."""
    launched = emulator.install(arch, execute=False)

    def stack(N, K):
        shapes = (32 * 16, K), (N, 16 * 32)
        down, up = (torch.zeros(shape, dtype=lora_dtype, requires_grad=True) for shape in shapes)
        bias = torch.zeros(32, N, dtype=dtype)
        return Stack(empty_weight(32 * N, K, True), 32, bias, (LoRA(down, up, 2.0),))

    settings = ClampedGate(1.702, 7.0), 4, True, torch.ones(32), True
    op = Mixture("x", "logits", None, "y", stack(5760, 2880), stack(2880, 2880), *settings)
    values = {"x": torch.zeros(1, 4, 2880, dtype=dtype), "logits": torch.zeros(1, 4, 32)}

    def run():
        run_mixture(op, values, backends.choose("triton", values["x"]), None).sum().backward()

    run()  # the first launch reads the table of codes, which is on the host
    reads = dict.fromkeys(("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__index__"))
    with mock.patch.multiple(torch.Tensor, **reads):
        run()
    return [describe(kernel) for kernel in dict.fromkeys(launched)]


@pytest.mark.parametrize(("arch", "dtype", "lora_dtype"), [(80, BF16, BF16), (90, BF16, FP32)])
@pytest.mark.compiles(function=compile_both_passes)
def test_both_passes_fit_and_never_wait(outcome, arch, dtype, lora_dtype):
    kernels = outcome.result()
    assert {"transposed_kernel", "factor_kernel"} <= {kernel.name for kernel in kernels}
    for kernel in kernels:
        assert kernel.shared_bytes <= 1024 * SHARED_KB[arch], kernel.name
        assert kernel.stack_bytes <= (8 if kernel.name == "few_kernel" else 0), kernel.name
        assert waits_first(kernel.code) == (arch in (90, 100, 120)), kernel.name
