"""Reads what Triton has compiled."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import torch
import triton

from nf4fuse import NF4Weight
from nf4fuse.nf4 import NestedScales


class Compiled(NamedTuple):
    name: str
    programs: int
    warps: int  # of each
    shared_bytes: int
    stack_bytes: int  # where spilled registers go
    code: str


def empty_weight(N, K, nested):
    packed, blocks = torch.empty(N * K // 2, dtype=torch.uint8), N * K // 64
    if not nested:
        return NF4Weight(packed, torch.empty(blocks), (N, K))
    scales = NestedScales(torch.empty(-(-blocks // 256)), torch.empty(256), torch.empty(()))
    return NF4Weight(packed, torch.empty(blocks, dtype=torch.uint8), (N, K), _nested=scales)


def describe(launch):
    name, programs, kernel = launch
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
    metadata = kernel.metadata
    return Compiled(name, programs, metadata.num_warps, metadata.shared, int(stack[1]), code)


def main_loop(sass):
    """The opcodes of the longest loop."""
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@!PT )?(?:@!?\w+ )?([\w.]+)([^;]*);", sass)
    code = [(int(at, 16), "NOP" if never else opcode, rest) for at, never, opcode, rest in code]
    end = max(at for at, opcode, _ in code if opcode == "EXIT")
    jumps = [(int(rest.split()[-1], 16), at) for at, opcode, rest in code if opcode == "BRA"]
    first, last = max((jump for jump in jumps if jump[1] < end), key=lambda j: j[1] - j[0])
    return [opcode for at, opcode, _ in code if first <= at <= last]


def waits_first(sass):
    """Whether a program waits for the last launch before it reads, writes or leaves."""
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@!?\w+ )?(\w+)([^;]*);", sass)
    max_cached_length = 0  # that a branch has led; on sm_100 it loops until it has tensor memory
    for at, predicate, opcode, rest in code:
        if opcode == "BRA":
            max_cached_length = max(max_cached_length, int(rest.split()[-1], 16))
        elif opcode in ("ACQBULK", "LDG", "LDGSTS", "STG", "LD", "ST", "EXIT"):
            return opcode == "ACQBULK" and not predicate and max_cached_length <= int(at, 16)
    return False
