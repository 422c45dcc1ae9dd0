"""Stands in for a GPU: Triton compiles each launch for a target, and the PTX runs here."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from .memory import Memory, tensor_regions
from .parse import parse
from .program import Program

_triton_run = JITFunction.run
# Multiprocessors and a program's KB of shared memory: V100, T4, A100, RTX 3090, RTX 4090, H100,
# B200, RTX 5090 and MI300X.
CARDS = {
    70: (80, 96), 75: (40, 64), 80: (108, 163), 86: (82, 99), 89: (128, 99), 90: (132, 227),
    100: (148, 227), 120: (170, 99), "gfx942": (304, 64),
}  # fmt: skip


class Launch(NamedTuple):
    name: str
    programs: int
    kernel: Any


class _Driver:
    def __init__(self, arch, card):
        self.arch = arch
        properties = {"multiprocessor_count": card[0], "max_shared_mem": 1024 * card[1]}
        self.utils = SimpleNamespace(get_device_properties=lambda _: properties)

    def get_current_target(self):
        if isinstance(self.arch, int):
            return GPUTarget("cuda", self.arch, 32)
        return GPUTarget("hip", self.arch, 64)

    def get_current_device(self):
        return self.arch  # Triton keeps its compiled kernels by device

    def get_current_stream(self, device=None):
        return 0

    def get_active_torch_device(self):
        return torch.device("cpu")


def install(arch=80, execute=True, edit=lambda ptx: ptx, card=None):
    """Takes over every later launch of this process, which must not have TRITON_INTERPRET set.

    Returns a list that collects the launches. `edit` can plant a fault in their PTX.
    """
    card = card or ((2, CARDS[arch][1]) if execute else CARDS[arch])  # programs run one at a time
    triton.runtime.driver.set_active(_Driver(arch, card))
    launched = []

    def run(kernel, *arguments, grid, warmup, **options):
        compiled = _triton_run(kernel, *arguments, grid=grid, warmup=True, **options)

        def launch(programs, _y, _z, _stream, _handle, _metadata, *rest):
            launched.append(Launch(compiled.name, programs, compiled))
            if execute:
                values = list(_flatten(tuple(compiled.src.signature.values()), rest[3:]))
                _execute(edit(compiled.asm["ptx"]), compiled.metadata, (programs,), values)

        launch(*grid, *[None] * 8, *arguments)
        # As on a GPU, a kept kernel is launched again with whatever it was specialized on.
        return SimpleNamespace(run=launch, function=None, packed_metadata=None)

    JITFunction.run = run
    return launched


def _flatten(kind, value):
    """The arguments that the compiled kernel still takes, in order."""
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flatten(*pair)
    elif kind != "constexpr":
        yield value


def _bits(value):
    if isinstance(value, float):
        return int(np.float32(value).view(np.uint32))
    return value.data_ptr() if torch.is_tensor(value) else value % 2**64


def _execute(ptx, metadata, grid, values):
    code, labels = parse(ptx)
    regions = tensor_regions([value for value in values if torch.is_tensor(value)])
    parameters = np.array([*map(_bits, values), 0, 0], np.uint64)  # Triton adds two pointers
    (programs,) = grid
    with np.errstate(all="ignore"):
        for index in range(programs):
            memory = Memory(regions, metadata.shared, index + 1, metadata.launch_pdl)
            Program(index, 32 * metadata.num_warps, parameters, memory).run(code, labels)
