"""Which kernel takes a call, and in what tiles: pure functions of shape and target.

There is no autotuning, which would stall a first call and rerun kernels that write in place.
bench/tiles.py measures the alternatives.
"""

import functools
from typing import Any, NamedTuple

import torch

from .target import Target

FEW_TOKENS = 32
FUSED_TOKENS = 256  # beyond, decoding once for the vendor's matrix product should win
WIDEST_HEAD = 256  # of attention
MOST_SPLITS = 32
_BUSY_PROGRAMS = 512  # several for each multiprocessor of a large GPU
_FEWEST_KEYS = 256  # that repay a program of their own, and the second launch


class Tiles(NamedTuple):
    route: str  # "few", "many" or "ragged" (product.py), or "scratch" (scratch.py)
    tokens: int  # that a program owns
    rows: int  # of the weight, likewise
    chunks: int = 1  # along K, in one step of the "few" kernel
    warps: int = 4
    stages: int = 3
    splits: int = 1  # programs that share K
    registers: int | None = None  # a thread's; left alone, ptxas may spill to fit one more program
    prefetch: int = 512
    line: int = 128
    early: int = 1


class AttentionTiles(NamedTuple):
    rows: int  # queries that a program owns
    keys: int  # in one step
    warps: int = 4
    stages: int = 2
    registers: int | None = None


SCRATCH = Tiles("scratch", 16, 128)


def options(tiles: Tiles | AttentionTiles, fuses: bool) -> dict[str, Any]:
    """The keywords of a launch. `fuses` lets the compiler join a multiply and an add."""
    limit = {"maxnreg": tiles.registers} if tiles.registers else {}
    return {"num_warps": tiles.warps, "enable_fp_fusion": fuses, **limit}


@functools.lru_cache(maxsize=1024)
def choose(M: int, N: int, K: int, dtype: torch.dtype, target: Target) -> Tiles:
    """Tiles for M tokens of K features."""
    tensor_cores = target.has_tensor_cores(dtype)
    # float32 stays fused: torch's own product may be set to round it to 10 bits.
    most_fused = FUSED_TOKENS if tensor_cores else FEW_TOKENS
    if dtype is not torch.float32 and most_fused < M:
        return SCRATCH
    if K % 32:
        return Tiles("ragged", 16, 32, stages=1)
    if not tensor_cores:  # operands pass through registers, which larger tiles outgrow
        if M > 8:
            return Tiles("many", 16 if M <= 16 else 32, 32, stages=2)
        return _few(M, K, target)._replace(rows=16, chunks=4)
    if M <= FEW_TOKENS:
        return _few(M, K, target)
    if target.backend == "hip":
        return Tiles("many", 64, 64, stages=2)
    return Tiles("many", 64, 64, stages=4, registers=255)


def _few(M: int, K: int, target: Target) -> Tiles:
    # Never one column: Triton 3.6 and 3.9 then pair weights with the wrong inputs, in compiled
    # code only.
    tokens = max(2, 1 << (M - 1).bit_length())
    if target.backend == "hip":  # its matrix cores take no fewer than 16
        return Tiles("few", max(16, tokens), 16, 4, stages=2)
    # Every program reads all of x, so more tokens want more rows.
    rows, chunks = (16, 16) if tokens <= 4 else (32, 8) if tokens <= 16 else (32, 4)
    while chunks > 4 and -K % (64 * chunks) > K // 8:  # too much of the last step would be empty
        chunks //= 2
    return Tiles("few", tokens, rows, chunks, registers=255 if tokens >= 16 else None)


def for_finishing(splits: int, head: int | None) -> Tiles:
    """The finishing kernel's tiles. A norm needs all the slots of a `head` in one."""
    values = 2048 if splits == 1 else 256  # a split product is small
    return Tiles("scratch", max(1, min(16, values // (head or 128))), head or 128)


@functools.lru_cache(maxsize=1024)
def for_attention(
    rows: int, width: int, masked: bool, dtype: torch.dtype, target: Target
) -> AttentionTiles:
    """Tiles for a kv head with that many queries, as large as the registers allow."""
    registers = 255 if target.backend == "cuda" else None
    if not target.has_tensor_cores(dtype):  # operands pass through registers
        most = 16 if width <= 128 else 4
        return AttentionTiles(4 if rows <= 4 else most, 16, 8 if width > 64 else 4, 1, registers)
    if rows <= 16:
        return AttentionTiles(16, 64 if width <= 128 else 32, registers=registers)
    keys = 32 if masked or width > 128 else 64
    return AttentionTiles(64, keys, 8 if width > 128 and registers else 4, registers=registers)


def key_splits(programs: int, tokens: int, keys: int) -> int:
    """Among how many programs to share a tile's keys. Prefill has enough programs as it is."""
    if tokens > 16:
        return 1
    return max(1, min(_BUSY_PROGRAMS // programs, MOST_SPLITS))
