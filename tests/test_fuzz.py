"""Seeded nonsense for the bindings, the packer and the readers. CI also runs it under sanitizers.

Each call must give a result or a plain error. NF4FUSE_FUZZ=100 makes the runs 100 times as long.
"""

import collections
import os
import random
import warnings

import numpy as np
import pytest
import torch

import packer_twin
from nf4fuse import _C, NF4Weight, pack
from nf4fuse.backends import cpu, program
from nf4fuse.backends.attention import AttentionOptions
from nf4fuse.backends.projection import LoRA, Norm, Rotary, qkv_segments, whole_segment
from nf4fuse.jobs.outputs import json_line
from nf4fuse.jobs.records import read_records
from nf4fuse.nf4 import NestedScales
from problems import Paged

SCALE = int(os.environ.get("NF4FUSE_FUZZ", "1"))
NUMBERS = [0, 1, -1, 2, 3, 31, 32, 64, 2**30, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63), 2**64]
JUNK = [None, (), "x", 1.5, float("nan"), float("inf"), True, [1], b"1"]


def runs(count):
    return map(random.Random, range(count * SCALE))


def assert_both_happen(outcomes):
    assert min(outcomes["result"], outcomes["error"]) > outcomes.total() / 20, outcomes


def spoiled_tensor(rng, t):
    dim = rng.randrange(t.ndim) if t.ndim else None
    if dim is None or not t.numel() or t.numel() > 2**20 or t.is_meta or t.layout != torch.strided:
        return torch.ones(2)
    size, index = t.shape[dim], (slice(None),) * dim

    def shrunk():
        copy = t.clone()
        copy.untyped_storage().resize_(rng.choice([0, copy.nbytes - 1]))
        return copy

    changes = [
        lambda: t.narrow(dim, 0, rng.choice([0, 1, size - 1])).clone(),
        lambda: torch.cat([t, t], dim),
        lambda: t.repeat_interleave(2, dim)[(*index, slice(None, None, 2))],
        lambda: t.narrow(dim, 0, 1).clone().expand(t.shape),
        lambda: t.narrow(dim, 0, 1).expand(*t.shape[:dim], 2**40, *t.shape[dim + 1 :]),
        lambda: t.transpose(0, dim).contiguous().transpose(0, dim),
        lambda: t.transpose(0, dim),
        lambda: t.to(rng.choice([torch.float16, torch.bfloat16, torch.float64, torch.bool])),
        lambda: t.to(rng.choice([torch.uint8, torch.int32, torch.complex64, "meta"])),
        lambda: torch.full_like(t.float(), rng.choice([torch.nan, torch.inf, 3e38, 1e-44])),
        lambda: t[None],
        lambda: t[0],
        lambda: t.to_sparse(),
        lambda: torch.full_like(t, rng.choice([-2, 3, 127, 2**31 - 1]), dtype=torch.int32),
        shrunk,
    ]
    return rng.choice(changes)()


def spoiled(rng, value):
    """With one part changed, at any depth."""
    if rng.random() < 0.03:
        return rng.choice(JUNK + NUMBERS)
    if isinstance(value, tuple) and value:
        at = rng.randrange(len(value))
        return tuple.__new__(type(value), (*value[:at], spoiled(rng, value[at]), *value[at + 1 :]))
    if isinstance(value, str):
        return rng.choice(["x", "q", "y", "slots", "ids", "other", None])
    if isinstance(value, NF4Weight):
        other, name = object.__new__(NF4Weight), rng.choice(sorted(vars(value)))
        vars(other).update(vars(value), **{name: spoiled(rng, vars(value)[name])})
        return other
    if isinstance(value, torch.Tensor):
        return spoiled_tensor(rng, value)
    return rng.choice([*NUMBERS, value + 1, value - 1] if type(value) is int else JUNK + NUMBERS)


def weight(rng, N, K):
    packed, blocks = torch.randint(256, (N * K // 2,), dtype=torch.uint8), -(-N * K // 64)
    if rng.random() < 0.5:
        return NF4Weight(packed, torch.rand(blocks), (N, K))
    scales = NestedScales(torch.rand(1), torch.rand(256), torch.rand(1))
    return NF4Weight(
        packed, torch.randint(256, (blocks,), dtype=torch.uint8), (N, K), _nested=scales
    )


def good_calls(rng):
    B, T, K, H, G, D, S = 2, rng.choice([1, 2, 7]), rng.choice([10, 64, 96]), 4, 2, 8, 9
    x, rand = torch.randn(B, T, K), torch.randn
    merged = weight(rng, N := (H + 2 * G) * D, K)
    q, k, v = qkv_segments([merged], [rand(N)], H, G, D, rng.choice(["concat", "grouped"]), True)
    q = q._replace(addend=rand(B, T, N), clip=3.0, norm=Norm(rand(D), rand(D), 1e-5, 1.0, True))
    outs, cache = tuple(rand(B, heads, T, D) for heads in (H, G, G)), rand(2, B, G, S, D)
    options = AttentionOptions(
        0.3, S, True, rand(B, 1, T, S) > 0, rand(1, H, 1, S), rand(H), 5, 3.0
    )
    rotary = Rotary(rand(B, T, D // 2), rand(1, T, D // 2), False)

    norm, lora = Norm(rand(K), rand(K), 1e-5), LoRA(rand(3, K), rand(K, 3), 2.0)
    square, angles = whole_segment(weight(rng, K, K), None), program.Angles("cos", "sin", False)
    block = (
        program.Projection("x", (q, k, v), ("q", "k", "v"), norm, rotary=angles),
        program.Projection("x", (square._replace(loras=(lora,)),), ("h",), None, "gelu", "x", "x"),
        program.Normalize("h", "h", norm, "x"),
        program.Gather("h", "h", "ids"),
        program.Gather(rand(9, 4), "other", "ids", 2.0),
        program.Projection("h", (whole_segment(rand(5, K), None),), ("h",)),
        program.Softcap("h", "y", 3.0),
    )
    filled = rand(B, T, H * D), *rand(2, B, G, T + 2, D)
    ids, names = torch.zeros(3, dtype=torch.int32), ("x", "cos", "sin", "ids")
    ops, inputs, _ = Paged(
        window=rng.choice([None, 3]), alibi=rng.choice(["bias", "slopes"])
    ).parts()
    return [
        (_C.project, (x, (q, k, v), rotary, outs), (2, True)),
        (_C.dequantize, (merged, rand(N, K)), (2,)),
        (_C.attend, (outs[0], *cache, options, rand(B, H, T, D)), (2,)),
        (
            run_program,
            (block, names, ("y", "k"), (x, *rotary[:2], ids), (rand(B, 3, 5), outs[1])),
            (),
        ),
        (
            run_program,
            (block[:1], names[:3], ("q", "k", "v"), (x, *rotary[:2]), filled),
            (),
        ),
        (
            run_program,
            (tuple(ops), tuple(inputs), ("y",), (*inputs.values(),), (rand(1, 7, 64),)),
            (),
        ),
    ]


def run_program(ops, input_names, output_names, inputs, outputs):
    _C.Program(ops, input_names, output_names).run(inputs, outputs, 2, True)


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
def test_the_bindings_check_for_themselves(monkeypatch, instruction_set):
    monkeypatch.setenv("NF4FUSE_ISA", instruction_set)
    outcomes = collections.Counter()
    for rng in runs(30):
        for function, arguments, machine in good_calls(rng):
            function(*arguments, *machine)
            for _ in range(30):
                if not isinstance(bad := spoiled(rng, arguments), tuple):
                    continue
                try:
                    function(*bad, *machine)
                    outcomes["result"] += 1
                except (
                    ValueError,
                    TypeError,
                    IndexError,
                    AttributeError,
                    BufferError,
                    RuntimeError,
                    MemoryError,
                ):
                    outcomes["error"] += 1
    assert_both_happen(outcomes)


def test_the_packer_packs_or_refuses():
    forms = [list, tuple, np.array, torch.tensor, lambda ids: np.array(ids, ">i4")[::-1][::-1]]
    odd = [np.ones((2, 2), int), np.ones(2), torch.ones(2), np.array([2**63], np.uint64), range(0)]
    outcomes = collections.Counter()
    for rng in runs(1500):
        ids = [rng.choices(range(99), k=rng.randint(1, 9)) for _ in range(rng.randint(1, 9))]
        options = {"micro_batch_size": rng.choice([None, 1, 4]), "token_budget": 64, "pad_id": 1}
        options["multiple_of"], at = rng.choice([1, 4]), rng.randrange(len(ids))
        prompts = [rng.choice(forms)(prompt) for prompt in ids]
        if (kind := rng.randrange(4)) == 0:
            ids[at][-1] = rng.choice(JUNK + NUMBERS)
            prompts[at] = ids[at]
        elif kind == 1:
            ids[at] = prompts[at] = rng.choice(JUNK + NUMBERS + odd)
        elif kind == 2:  # but none that are in the limit, and would take gigabytes
            options[rng.choice(sorted(options))] = rng.choice(JUNK + NUMBERS[:8] + NUMBERS[10:])
        try:
            batches = [batch.input_ids.tolist() for batch in pack(prompts, **options)]
        except (ValueError, TypeError):
            outcomes["error"] += 1
            continue
        outcomes["result"] += 1
        assert batches == [batch[0] for batch in packer_twin.pack(ids, **options)]
    assert_both_happen(outcomes)


@pytest.mark.parametrize("suffix", ["", ".txt", ".jsonl", ".csv"])
def test_a_damaged_file_is_read_or_named(tmp_path, suffix):
    texts = ['{"prompt": "a b", "id": [1]}\n{"prompt": [1, 2]}\n', 'id,prompt\n1,"a\nb"\n2,c\n']
    pieces = [*"\"',;\t\n\r{}[]\\\0\ufeff\u2028", "\\ud800", "NaN", "1e999", "9" * 5000, "sep=;\n"]
    pieces = [piece.encode() for piece in pieces] + [b"\xff", b"\xff\xfe", b"\xed\xa0\x80", b""]
    outcomes, path = collections.Counter(), tmp_path / f"prompts{suffix}"
    for rng in runs(500):
        data = bytearray(rng.choice(texts).encode(rng.choice(["utf-8"] * 3 + ["utf-16"])))
        for _ in range(rng.randint(0, 3)):
            at = rng.randint(0, len(data))
            data[at : at + rng.choice([0, 0, 1, 9])] = rng.choice(pieces)
        path.write_bytes(data)
        try:
            with warnings.catch_warnings(action="ignore"):
                records = list(read_records(str(path)))
        except ValueError as error:
            assert "prompts" in str(error), data
            outcomes["error"] += 1
            continue
        outcomes["result"] += 1
        assert all(json_line(record.others).count(b"\n") == 1 for record in records)
    assert_both_happen(outcomes)
