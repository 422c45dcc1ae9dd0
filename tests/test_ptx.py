"""Runs each kernel's compiled sm_80 code in the emulator, and shows that the emulator can fail."""

import importlib.util
import re
import tempfile

import pytest
import torch

from nf4fuse import patch
from problems import DTYPES, EVERY_KERNEL, QKV

pytest.importorskip("triton", reason="Triton is not installed")

import triton
import triton.language as tl

import emulator

FP32, BF16, FP16 = DTYPES
ONE_TOKEN = QKV(1, 2048, BF16)


def emulate(problem=ONE_TOKEN, pattern=None, replacement=None):
    """Checks a problem, with a substitution made in its PTX. Returns the kernels' names."""

    def edit(ptx):
        edited, changes = re.subn(pattern, replacement, ptx)
        if not changes:
            raise LookupError(f"the PTX has no {pattern}")
        return edited

    launched = emulator.install(edit=edit) if pattern else emulator.install()
    problem.check("triton")
    return {kernel.name for kernel in launched}


@pytest.mark.parametrize(("problem", "kernels"), EVERY_KERNEL.items(), ids=map(str, EVERY_KERNEL))
@pytest.mark.compiles(function=emulate)
def test_compiled_code_matches_float64(outcome, problem, kernels):
    assert outcome.result() == kernels


def emulate_model(name):
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate", "bitsandbytes"))):
        return None
    import tiny

    with tempfile.TemporaryDirectory() as folder:
        model = tiny.stock(tiny.save_model(folder, name, num_hidden_layers=1))
    expected, launched = tiny.padded_logits(model, steps=(4, 1)), emulator.install()
    patch(model, strict=True)
    with tiny.on_triton():
        actual = tiny.padded_logits(model, steps=(4, 1))
    return tiny.distance(actual, expected), [kernel.name for kernel in launched]


@pytest.mark.parametrize("name", ["qwen3", "bloom"])
@pytest.mark.compiles(function=emulate_model)
def test_a_patched_model_has_the_logits_of_stock(outcome, name):
    if outcome.result() is None:
        pytest.skip("needs transformers: install nf4fuse[hf]")
    distance, kernels = outcome.result()
    assert distance < 1e-3
    assert kernels.count("attention_kernel") == 2 and "few_kernel" in kernels


def test_no_kernel_is_left_out():
    from nf4fuse.kernels import attention, product, prologue, scratch

    modules = attention, product, prologue, scratch
    defined = {name for module in modules for name in vars(module) if "_kernel" in name}
    assert defined == set().union(*EVERY_KERNEL.values())


@pytest.mark.parametrize(
    ("pattern", "replacement", "symptom"),
    [
        ("0x4051", "0x5140", "error"),
        ("0xFBEA", "0xD9C8", "error"),
        (r"sub(\.rn)?\.f32", "add.f32", "error"),
        (r"cp\.async\.wait_group\s+\d+", "cp.async.wait_group 99", "error nan"),
        (r"bar(rier)?\.sync[^;]*;", "", "no barrier"),
        (r"%ctaid\.x", "0", "two programs"),
        (r"(cp\.async\.cg[^,]*, \[ %rd\d+ \+) 0", r"\1 8", "misaligned"),
        (r"(cp\.async\.cg[^,]*, \[ %rd\d+ \+) 0", r"\1 16", "out of bounds"),
    ],
    ids=["nibble-order", "table-half", "rotary-sign", "no-wait", "no-barrier", "one-tile-for-all",
         "misaligned", "past-the-end"],
)  # fmt: skip
@pytest.mark.compiles(function=emulate)
def test_a_planted_fault_is_found(outcome, pattern, replacement, symptom):
    with pytest.raises(AssertionError, match=symptom):
        outcome.result()


@pytest.mark.parametrize(("pattern", "replacement"), [(r"\bmma\.", "wgmma.")], ids=["wgmma"])
@pytest.mark.compiles(function=emulate)
def test_an_unknown_instruction_is_refused(outcome, pattern, replacement):
    with pytest.raises(NotImplementedError, match="wgmma"):
        outcome.result()


def multiply(dtype):
    @triton.jit
    def kernel(a_ptr, b_ptr, out_ptr):
        at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        tl.store(out_ptr + at, tl.dot(tl.load(a_ptr + at), tl.load(b_ptr + at)))

    emulator.install()
    a, b = torch.randint(-8, 8, (2, 32, 32)).to(dtype)
    out = torch.empty(32, 32)
    kernel[(1,)](a, b, out)
    return out.tolist(), (a.float() @ b.float()).tolist()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.compiles(function=multiply)
def test_the_emulator_agrees_with_triton_on_fragment_layouts(outcome, dtype):
    """A kernel that owes nothing to ours, so that two mistakes cannot cancel."""
    emulated, exact = outcome.result()
    assert emulated == exact
