"""Which kernel takes a call, and in what tiles: pure functions of shape and target.

There is no autotuning, which would stall a first call and rerun kernels that write in place.
Hopper's tiles come from tile_table.py, which a sweep replaces. Those of other GPUs are reasoned.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from . import tile_table
from .target import Target

TOKEN_COUNTS = 1, 4, 8, 16, 32, 64, 128, 256  # that the table has rows for
FUSED_TOKENS = TOKEN_COUNTS[-1]  # beyond, weights are decoded once for the vendor's matrix product
_FEW_TOKENS = 32
MOST_SPLITS = 32
_MOST_K_SPLITS = 8
_BUSY_WARPS = 8  # of a product, for each multiprocessor
_BUSY_PROGRAMS = 4  # of decode attention, for each multiprocessor
WIDE_HEAD = 256  # beyond, shared memory sets the size of attention's tiles


class Tiles(NamedTuple):
    route: str  # "few", "many" or "ragged" (product.py), or "scratch" (scratch.py)
    tokens: int  # that a program owns
    rows: int  # of the weight, likewise
    chunks: int = 1  # along K, in one step of the "few" kernel
    warps: int = 4
    stages: int = 3
    splits: int = 1  # programs that share K
    registers: int | None = None  # a thread's; left alone, ptxas may spill to fit one more program

    def dtype_of_weights(self, dtype: torch.dtype, target: Target) -> torch.dtype:
        """What they are decoded to, for input of that dtype."""
        return dtype if target.has_tensor_cores(dtype) and self.route != "ragged" else torch.float32


class AttentionTiles(NamedTuple):
    rows: int  # queries that a program owns
    keys: int  # in one step
    warps: int = 4
    stages: int = 2
    registers: int | None = None


SCRATCH = Tiles("scratch", 16, 128)
RAGGED = Tiles("ragged", 16, 32, stages=1)


def options(tiles: Tiles | AttentionTiles, fuses: bool) -> dict[str, Any]:
    """The keywords of a launch. `fuses` lets the compiler join a multiply and an add."""
    limit = {"maxnreg": tiles.registers} if tiles.registers else {}
    return {"num_warps": tiles.warps, "enable_fp_fusion": fuses, **limit}


@functools.lru_cache(maxsize=1024)
def choose(M: int, N: int, K: int, chunk: int | None, dtype: torch.dtype, target: Target) -> Tiles:
    """Tiles for M tokens and an [N, K] weight, whose rows are cut into chunks of that length.

    There is no `chunk` where a row may start off a multiple of 16 bytes.
    """
    tensor_cores = target.has_tensor_cores(dtype)
    # float32 stays fused: torch's own product may be set to round it to 10 bits.
    if dtype is not torch.float32 and (FUSED_TOKENS if tensor_cores else _FEW_TOKENS) < M:
        return SCRATCH
    if chunk is None:
        return RAGGED
    is_large = M > FUSED_TOKENS  # then there are programs enough, and sums would take much memory
    M = next((count for count in TOKEN_COUNTS if count >= M), FUSED_TOKENS)  # few variants
    if tensor_cores and target.is_hopper:
        tiles, busy_warps = _from_table(M, N, K)
    else:
        tiles = _reasoned(M, tensor_cores, target)
        busy_warps = _BUSY_WARPS
    if tiles.route == "scratch":
        return SCRATCH
    splits = 1 if is_large else busy_warps * target.multiprocessors / _warps(tiles, M, N)
    return _fitted(tiles, splits, K // chunk)


def _warps(tiles: Tiles, M: int, N: int) -> int:
    """Counts the warps of a launch that does not split K."""
    return -(-M // tiles.tokens) * -(-N // tiles.rows) * tiles.warps


def _from_table(M: int, N: int, K: int) -> tuple[Tiles, float]:
    """The tiles of the nearest shape, and the warps a multiprocessor that were enough there."""
    shapes = [key for key in tile_table.TILES if key[0] == M]
    key = min(shapes, key=lambda key: (abs(math.log(key[1] / N)), abs(math.log(key[2] / K))))
    tiles = Tiles(*tile_table.TILES[key])
    warps = _warps(tiles, M, key[1]) * tiles.splits / tile_table.MULTIPROCESSORS
    return tiles, warps if tiles.splits > 1 else min(warps, _BUSY_WARPS)


def _reasoned(M: int, tensor_cores: bool, target: Target) -> Tiles:
    if not tensor_cores and M > 8:  # operands pass through registers, which larger tiles outgrow
        return Tiles("many", min(M, 32), 32, stages=2)
    if target.backend == "hip":  # its matrix cores take no fewer than 16 tokens
        few = Tiles("few", max(M, 16), 16, 4, stages=2)
        return few if M <= _FEW_TOKENS else Tiles("many", 64, 64, stages=2)
    if M > _FEW_TOKENS:
        return Tiles("many", 64, 64, 2)
    # Every program reads all of x, so more tokens want more rows.
    rows, chunks = (16, 16) if M <= 4 else (32, 8) if M <= 16 else (32, 4)
    # Never one column: Triton 3.6 and 3.9 then pair weights with the wrong inputs, in compiled
    # code only.
    tiles = Tiles("few", max(M, 2), *((rows, chunks) if tensor_cores else (16, 4)))
    return tiles._replace(registers=255) if M == 16 else tiles


def _fitted(tiles: Tiles, splits: float, chunks_a_row: int) -> Tiles:
    chunks = tiles.chunks
    if tiles.route == "many":
        chunks = math.gcd(chunks, chunks_a_row)
    while chunks > 4 and -chunks_a_row % chunks > chunks_a_row // 8:  # the last step is too empty
        chunks //= 2
    # A split costs a launch, which fewer than 8 chunks do not repay.
    most = min(_MOST_K_SPLITS, chunks_a_row // max(chunks, 8))
    warps = min(tiles.warps, chunks) if tiles.route == "few" else tiles.warps
    return tiles._replace(chunks=chunks, warps=warps, splits=max(1, min(round(splits), most)))


def for_experts(
    pairs: int, experts: int, K: int, chunk: int | None, dtype: torch.dtype, target: Target
) -> Tiles:
    """Tiles with room for twice an expert's mean share. The experts give programs enough."""
    if chunk is None:
        return RAGGED
    M = next((count for count in TOKEN_COUNTS if count * experts >= 2 * pairs), FUSED_TOKENS)
    tiles = _fitted(_reasoned(M, target.has_tensor_cores(dtype), target), 1, K // chunk)
    return tiles._replace(registers=255) if target.before_ampere else tiles


def for_finishing(splits: int, head: int | None) -> Tiles:
    """The finishing kernel's tiles. A norm needs all the slots of a `head` in one."""
    values = 2048 if splits == 1 else 256  # a split product is small
    return Tiles("scratch", max(1, min(16, values // (head or 128))), head or 128)


@functools.lru_cache(maxsize=1024)
def for_attention(
    rows: int, width: int, offsets: int, paged: bool, dtype: torch.dtype, target: Target
) -> AttentionTiles:
    """Tiles for a kv head with that many queries, as large as the registers allow.

    `offsets` counts the mask and the bias, whose addresses take many.
    """
    registers = 255 if target.backend == "cuda" else None
    if width > WIDE_HEAD:
        return _for_wide_heads(dtype, target, registers)
    if not target.has_tensor_cores(dtype):  # operands pass through registers
        most = 16 if width <= 128 else 4
        return AttentionTiles(4 if rows <= 4 else most, 16, 8 if width > 64 else 4, 1, registers)
    if rows <= 16:
        # Two buffers, so that loads overlap the dots. Page numbers take stages of their own.
        stages = 2 if target.backend == "hip" else 5 if paged else 3
        return AttentionTiles(16, 64 if width <= 128 else 32, 4, stages, registers)
    rows = 32 if width > 64 and offsets > int(target.is_hopper) else 64
    keys = 32 if offsets or width > 128 else 64
    return AttentionTiles(rows, keys, 8 if width > 128 and registers else 4, registers=registers)


def for_attention_backward(
    width: int, offsets: int, dtype: torch.dtype, target: Target
) -> tuple[AttentionTiles, AttentionTiles]:
    """Tiles for the gradients of the queries, and for those of the keys and values."""
    registers = 255 if target.backend == "cuda" else None
    if width > WIDE_HEAD:
        tiles = _for_wide_heads(dtype, target, registers)._replace(stages=1)
        return tiles, tiles
    if not target.has_tensor_cores(dtype):  # operands pass through registers
        owned = 16 if width <= 64 else 8 if width <= 128 else 4
        warps = 8 if width > 64 else 4
        of_queries = AttentionTiles(owned, 16, warps, 1, registers)
        return of_queries, AttentionTiles(16, owned, warps, 1, registers)
    owned = 64 if width <= 128 else 32
    walked = 16 if width > 128 or offsets else 32
    warps = 8 if width > 64 and registers else 4
    of_queries = AttentionTiles(owned, walked, warps, 2, registers)
    return of_queries, AttentionTiles(walked, owned, warps, 2, registers)


def _for_wide_heads(dtype: torch.dtype, target: Target, registers: int | None) -> AttentionTiles:
    """The smallest that a dot takes. In 16 bits, each of them fills 16 KB of shared memory."""
    if not target.has_tensor_cores(dtype):
        return AttentionTiles(2, 16, 8, 1, registers)
    return AttentionTiles(16, 16, 8 if registers else 4, 2 if registers else 1, registers)


def key_splits(programs: int, tokens: int, target: Target) -> int:
    """Among how many programs to share a tile's keys. Prefill has enough programs as it is."""
    if tokens > 16:
        return 1
    return max(1, min(_BUSY_PROGRAMS * target.multiprocessors // programs, MOST_SPLITS))
