"""The instructions that sm_90 adds, with arguments as in arithmetic.py."""

import re

import numpy as np

from . import bits


def nothing(*_):
    pass


def griddepcontrol(p, modifiers):
    if modifiers == ["wait"]:
        p.memory.is_early &= not p.active.all()


def stmatrix(p, modifiers, address, sources):
    """The reverse of `ldmatrix`."""
    tiles = np.zeros((p.threads // 32, 4, 8, 8), np.uint16)
    for i, source in enumerate(sources):
        tile = p.read(source, "u32").view(np.uint16).reshape(-1, 8, 8)
        tiles[:, i] = tile.swapaxes(1, 2) if "trans" in modifiers else tile
    gives_a_row = p.active & (np.arange(p.threads) % 32 < 8 * len(sources))
    p.memory.store("shared", p.address(address), tiles.view(np.uint8).reshape(-1, 16), gives_a_row)


def _shared_matrix(p, descriptor, first, count, is_transposed):
    """[warps, count, 16] of 16 bits: the rows from `first` on, which may differ between warps.

    A descriptor has the start, two strides, and the width at which 16-byte pieces are swizzled.
    """
    fields = p.get(descriptor).astype(np.int64)
    start, leading, stride = ((fields >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    mode = fields >> 62 & 3
    if not mode.all() or (fields >> 49 & 7).any():
        raise NotImplementedError
    width, pieces = 256 >> mode, []
    for step in range(0, 2 * count, 32):
        piece = (step + np.arange(p.threads) % 32) % (2 * count)
        if is_transposed:  # a piece is eight rows of one column
            row, k = first + piece // 16 * 8, piece % 16
            at = 2 * row % width + 2 * row // width * leading + k % 8 * width + k // 8 * stride
        else:
            row = first + piece // 2
            at = row % 8 * width + row // 8 * stride + piece % 2 * 16
        at = at + start
        at ^= (at >> 7) % (width // 16) << 4
        pieces.append(p.memory.load("shared", at, 16, p.active).view(np.uint16).reshape(-1, 32, 8))
    found = np.concatenate(pieces, 1)[:, : 2 * count]
    if is_transposed:
        found = found.reshape(-1, count // 8, 16, 8).swapaxes(2, 3)
    return found.reshape(-1, count, 16)


def wgmma(p, modifiers, *operands):
    """d = a @ b, plus d if `adds`. Each of four warps has 16 rows. It is done at once."""
    if modifiers[0] != "mma_async":  # the fence, the commit and the wait
        return
    *_, shape, accumulator, kind, _ = modifiers
    d, a, b, adds, *signs, is_b_transposed = operands
    N, steps = map(int, re.fullmatch(r"m64n(\d+)k(\d+)", shape).groups())
    if steps != 16 or accumulator != "f32" or signs[:2] != ["1", "1"]:
        raise NotImplementedError
    if isinstance(a, list):  # tiles, as for `mma`
        tiles = [p.read(register, "u32").view(np.uint16).reshape(-1, 8, 8) for register in a]
        left = np.block([[tiles[0], tiles[2]], [tiles[1], tiles[3]]])
    else:
        left = _shared_matrix(p, a, np.arange(p.threads) // 32 % 4 * 16, 16, signs[2] == "1")
    right = _shared_matrix(p, b, 0, N, is_b_transposed == "1")
    left, right = (bits.read(x, kind).astype(np.float64) for x in (left, right))
    # [warp, half, row, tile, pair, neighbour] to [tile, half, neighbour] for each thread.
    products = (left @ right.mT).reshape(-1, 2, 8, N // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    for target, values in zip(d, products.reshape(len(d), -1), strict=True):
        before = np.where(p.read(adds, "pred"), p.read(target, "f32"), 0)
        p.set(target, bits.write(before + values, "f32"))


INSTRUCTIONS = {
    "prefetch": nothing,
    "fence": nothing,
    **{f.__name__: f for f in (griddepcontrol, stmatrix, wgmma)},
}
