"""Runs each kernel's compiled code in the emulator, and shows that the emulator can fail."""

import importlib.util
import re
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import nf4fuse
from backward_problems import EVERY_BACKWARD_KERNEL
from nf4fuse import patch
from problems import DTYPES, EVERY_KERNEL, QKV, Gated
from recurrent_problems import EVERY_RECURRENT_KERNEL
from sampling_problems import EVERY_SAMPLING_KERNEL

pytest.importorskip("triton", reason="Triton is not installed")

import triton
import triton.language as tl

import emulator

FP32, BF16, FP16 = DTYPES
ONE_TOKEN = QKV(1, 2048, BF16)
PROBLEMS = EVERY_KERNEL | EVERY_BACKWARD_KERNEL | EVERY_RECURRENT_KERNEL | EVERY_SAMPLING_KERNEL


def emulate(problem=ONE_TOKEN, pattern=None, replacement=None, arch=80, kernel=""):
    """Checks a problem, with a substitution in its kernels' PTX or in one's. Gives their names."""

    def edit(ptx):
        if f".entry {kernel}" not in ptx:
            return ptx
        edited, changes = re.subn(pattern, replacement, ptx)
        if not changes:
            raise LookupError(f"the PTX has no {pattern}")
        return edited

    launched = emulator.install(arch, edit=edit) if pattern else emulator.install(arch)
    problem.check("triton")
    return {kernel.name for kernel in launched}


@pytest.mark.parametrize(("problem", "kernels"), PROBLEMS.items(), ids=map(str, PROBLEMS))
@pytest.mark.compiles(function=emulate)
def test_compiled_code_matches_float64(outcome, problem, kernels):
    assert outcome.result() == kernels


@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
@pytest.mark.parametrize("arch", [90])
@pytest.mark.compiles(function=emulate)
@pytest.mark.slow
def test_hoppers_code_matches_float64(outcome, problem, arch):
    assert outcome.result()


def emulate_tiles(row):
    """Checks the tiles of a row of Hopper's table, with a last tile that is not full."""
    from nf4fuse.kernels.tiles import Tiles

    tiles, _ = Tiles(*row), emulator.install(90)
    tokens = 1 if tiles.tokens == 2 else tiles.tokens - 1
    K = 64 * tiles.chunks * (tiles.splits + 1)
    with mock.patch("nf4fuse.kernels.launch_projection.choose", return_value=tiles) as choose:
        QKV(tokens, K, FP16, nested=True, heads=2, kv_heads=1).check("triton")
        Gated(tokens, K, BF16).check("triton")
    return choose.call_count


# Importing the package would make Triton read its settings too early.
TABLE = runpy.run_path(Path(nf4fuse.__file__).parent / "kernels" / "tile_table.py")["TILES"]


@pytest.mark.parametrize("row", dict.fromkeys(TABLE.values()), ids=str)
@pytest.mark.compiles(function=emulate_tiles)
@pytest.mark.slow
def test_the_tiles_of_hoppers_table_match_float64(outcome, row):
    assert outcome.result() >= 2


def emulate_model(name):
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate", "bitsandbytes"))):
        return None
    import tiny

    with tempfile.TemporaryDirectory() as folder:
        model = tiny.stock(tiny.save_model(folder, name, num_hidden_layers=1))
    expected, launched = tiny.padded_logits(model, steps=(4, 1, 1)), emulator.install()
    patch(model, strict=True)
    with tiny.on_backend("triton"):
        actual = tiny.padded_logits(model, steps=(4, 1, 1))  # the last is a replay
    return tiny.distance(actual, expected), [kernel.name for kernel in launched]


@pytest.mark.parametrize("name", ["qwen3", "bloom"])
@pytest.mark.compiles(function=emulate_model)
@pytest.mark.slow
def test_a_patched_model_has_the_logits_of_stock(outcome, name):
    if outcome.result() is None:
        pytest.skip("needs transformers: install nf4fuse[hf]")
    distance, kernels = outcome.result()
    assert distance < 1e-3
    assert kernels.count("attention_kernel") == 3 and "few_kernel" in kernels


def emulate_engine(name):
    """Two rows decode across a page's edge. Gives each step's error, and how it was launched."""
    if not all(map(importlib.util.find_spec, ("transformers", "accelerate", "bitsandbytes"))):
        return None
    import solo
    import tiny
    from nf4fuse.engine.paged.engine import Engine
    from nf4fuse.kernels.program import Program

    with tempfile.TemporaryDirectory() as folder:
        path = tiny.save_model(
            folder, name, num_hidden_layers=1, hidden_size=32, num_attention_heads=2
        )
        stock, model = tiny.stock(path), tiny.stock(path)
    patch(tiny.with_nf4_experts(model), strict=True)
    rows = [solo.row([*range(1, 64)] * 2, 5), solo.row([7, 8, 9], 5)]
    emulator.install()
    steps = []
    execute = Engine.execute

    def with_logits(engine, plan, *arguments):
        before = record.call_count
        found = execute(engine, plan, *arguments)
        logits = found.logits
        assert found.tokens.tolist() == logits.argmax(1).tolist()
        expected = [solo.solo_logits(stock, p.row.between(0, p.end))[-1] for p in plan.pieces]
        steps.append((tiny.distance(logits, torch.stack(expected)), record.call_count - before))
        return found

    with (
        tiny.on_backend("triton"),
        mock.patch.object(Engine, "execute", with_logits),
        mock.patch.object(Program, "record", autospec=True, side_effect=Program.record) as record,
    ):
        list(solo.scheduler_of(model, max_length=256).run(rows))
    return steps


@pytest.mark.parametrize("name", ["olmoe", "bloom"], ids=["rotary and experts", "alibi"])
@pytest.mark.compiles(function=emulate_engine)
@pytest.mark.slow
def test_the_launches_of_one_decode_step_give_the_logits_of_the_next_ones(outcome, name):
    """That is what a graph does: nothing changes but what the buffers hold."""
    if outcome.result() is None:
        pytest.skip("needs transformers: install nf4fuse[hf]")
    errors, recordings = zip(*outcome.result(), strict=True)
    assert max(errors) < 1e-3
    assert recordings == (1, 1, 0, 0, 0)


def test_no_kernel_is_left_out():
    files = (Path(nf4fuse.__file__).parent / "kernels").glob("*.py")
    sources = "".join(path.read_text() for path in files)
    defined = re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", sources)
    assert set(defined) == set().union(*PROBLEMS.values())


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


BACKWARD_FAULTS = {
    "drop_kernel": (r"xor\.b32", "or.b32"),
    "norm_backward_kernel": (r"rsqrt\.approx\S*", "ex2.approx.f32"),
    "activation_backward_kernel": (r"fma\.rn\.f32\s+(%\w+), [^,]+, [^,]+,", r"mov.b32 \1,"),
    "rotary_backward_kernel": (
        r"selp\.(f32|b32)\s+(%\w+), (%\w+), (%\w+),",
        r"selp.\1 \2, \4, \3,",
    ),
    "query_grads_kernel": (r"max\.f32", "min.f32"),
    "key_grads_kernel": (r"sub(\.rn)?\.f32", "add.f32"),
}


@pytest.mark.parametrize(
    ("problem", "pattern", "replacement", "kernel"),
    [
        pytest.param(
            next(p for p, kernels in PROBLEMS.items() if name in kernels), *fault, name, id=name
        )
        for name, fault in BACKWARD_FAULTS.items()
    ],
)
@pytest.mark.compiles(function=emulate)
@pytest.mark.slow
def test_a_planted_fault_in_a_backward_kernel_is_found(
    outcome, problem, pattern, replacement, kernel
):
    with pytest.raises(AssertionError, match="error"):
        outcome.result()


@pytest.mark.parametrize(
    ("pattern", "replacement", "arch"), [(r"griddepcontrol\.wait", "fence", 90)]
)
@pytest.mark.compiles(function=emulate)
def test_a_launch_that_does_not_wait_for_the_last_is_found(outcome, pattern, replacement, arch):
    with pytest.raises(AssertionError, match="before the wait"):
        outcome.result()


@pytest.mark.parametrize(("pattern", "replacement"), [(r"\bmma\.", "wmma.")], ids=["wmma"])
@pytest.mark.compiles(function=emulate)
def test_an_unknown_instruction_is_refused(outcome, pattern, replacement):
    with pytest.raises(RuntimeError, match=r"NotImplementedError: .*wmma"):
        outcome.result()


def multiply(dtype, arch, size, transposes):
    @triton.jit
    def kernel(a_ptr, b_ptr, out_ptr, K: tl.constexpr, TRANSPOSES: tl.constexpr):
        rows, offs = tl.arange(0, 64)[:, None], tl.arange(0, K)
        at = offs[None, :] * K + offs[:, None] if TRANSPOSES else offs[:, None] * K + offs[None, :]
        product = tl.dot(tl.load(a_ptr + rows * K + offs), tl.load(b_ptr + at))
        tl.store(out_ptr + rows * K + offs, product)

    launched = emulator.install(arch)
    a, b = (torch.randint(-8, 8, (rows, size)).to(dtype) for rows in (64, size))
    out = torch.empty(64, size)
    kernel[(1,)](a, b, out, size, transposes)
    assert ("wgmma" in launched[0].kernel.asm["ptx"]) == (arch == 90)
    return out.tolist(), (a.float() @ (b.T if transposes else b).float()).tolist()


@pytest.mark.parametrize(
    ("dtype", "arch", "size", "transposes"),
    [
        (BF16, 80, 32, False),
        (FP16, 80, 32, True),
        (BF16, 90, 16, False),
        (FP16, 90, 32, True),
        (BF16, 90, 128, False),
        (FP16, 90, 128, True),
    ],
)
@pytest.mark.compiles(function=multiply)
def test_the_emulator_agrees_with_triton_on_layouts(outcome, dtype, arch, size, transposes):
    """A kernel that owes nothing to ours, so that two mistakes cannot cancel."""
    emulated, exact = outcome.result()
    assert emulated == exact
