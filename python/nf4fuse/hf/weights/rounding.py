"""Quantizes a weight that holds a merged fine-tune, which rounding to the nearest would erase.

Such a weight is NF4's levels plus a change far smaller than the gap between two of them. So a value
that lies a tenth of the way to the next level goes there with a chance of a tenth. The draws are
seeded by the weight itself, so the same floats give the same bytes.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import bnb
from ...nf4 import CODES

# Of `level_distance`, which is 0.25 for ordinary weights. docs/checkpoints.md has the measurements.
_MAX_DISTANCE = 0.18
_SAMPLE_BLOCKS = 512
_SAMPLE_STRIDE = 2**31 - 1  # a prime, so that the sample falls on all columns
_MIN_SAMPLE_VALUES = 256  # with fewer, an ordinary weight could pass by chance
_ZERO_CODE = CODES.index(0.0)
# A level and its block's largest value were each rounded to bfloat16, perhaps by way of float16.
_LEVEL_TOLERANCE = 2 * (2**-8 + 2**-11)
_FLOAT16_SUBNORMAL_STEP = 2**-24
_SCALES_PER_GROUP = 256
_STEP = 2**18  # values at a time. Each step has its own seed, so another size gives other bytes.
_TINY = 1e-38


def keep_fine_tune(parameter: Any, floats: Tensor) -> None:
    """Rounds a new Params4bit again, if the floats that it was made from hold a fine-tune."""
    if bnb.why_not_nf4(parameter):
        return
    if holds_fine_tune(floats, floats.dtype, parameter.quant_state.blocksize):
        store_unbiased(parameter, floats)


def holds_fine_tune(floats: Tensor, dtype: torch.dtype, blocksize: int = 64) -> bool:
    """Whether the floats, cast to `dtype`, lie near NF4's levels, and not all on them."""
    if level_distance(floats, dtype, blocksize) > _MAX_DISTANCE:
        return False
    for step in _steps(floats, blocksize):
        blocks = step.to(dtype).float()
        absmax, nearest = _nearest_levels(blocks)
        if not _are_levels(blocks, _codes(blocks)[nearest] * absmax).all():
            return True
    return False


def level_distance(floats: Tensor, dtype: torch.dtype, blocksize: int = 64) -> float:
    """The mean distance to the nearest level, as a share of the gap. It reads only a sample.

    Values at a block's ends or near zero do not count: pruning or an outlier puts them there too.
    """
    count = floats.numel() // blocksize
    numbers = torch.arange(min(count, _SAMPLE_BLOCKS)) * _SAMPLE_STRIDE % max(count, 1)
    places = numbers[:, None] * blocksize + torch.arange(blocksize)
    blocks = floats.take(places.to(floats.device)).to("cpu", dtype).float()
    absmax, nearest = _nearest_levels(blocks)
    counts = (nearest > 0) & (nearest < len(CODES) - 1) & (nearest != _ZERO_CODE)
    if counts.sum() < _MIN_SAMPLE_VALUES:
        return torch.inf
    codes = _codes(blocks)
    excess = blocks / absmax - codes[nearest]
    gap = codes[_neighbour(codes, nearest, excess)] - codes[nearest]
    shares = excess.abs() / gap.abs().clamp(min=_TINY)
    return shares[counts].double().mean().item()


def store_unbiased(parameter: Any, floats: Tensor) -> None:
    """Overwrites an NF4 Params4bit with floats of its shape, each rounded up or down at random."""
    state = parameter.quant_state
    packed = bnb.bytes_of(parameter)
    scales = []
    for number, step in enumerate(_steps(floats, state.blocksize)):
        nibbles, absmax = _round_blocks(step.float(), number)
        target = packed[number * _STEP // 2 : (number + 1) * _STEP // 2]
        target.copy_((nibbles[0::2] << 4 | nibbles[1::2])[: len(target)])
        scales.append(absmax)
    if state.nested:
        _store_nested(state, torch.cat(scales))
    else:
        state.absmax = torch.cat(scales)


def _round_blocks(blocks: Tensor, number: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales of a step, both flat."""
    absmax, nearest = _nearest_levels(blocks)
    codes = _codes(blocks)
    levels = codes[nearest] * absmax
    # What lies between a level and its own rounding to 16 bits is no change.
    change = blocks - levels.to(_narrowest_dtype(blocks))
    change.masked_fill_(_are_levels(blocks, levels), 0)
    excess = change / absmax.clamp(min=_TINY)
    nibbles = _round_at_random(codes, nearest, excess, _seed(absmax, number))
    return nibbles.view(-1), absmax.view(-1)


def _store_nested(state: Any, absmax: Tensor) -> None:
    """Rounds the scales at random too, so that a code times its scale has no bias.

    Choosing the codes for the rounded scales would turn those scales' error into far more noise.
    """
    table = state.state2.code
    offset = absmax.double().mean().float()  # a sum in float32 depends on the count of threads
    groups = _as_blocks(absmax - offset, _SCALES_PER_GROUP)
    group_absmax = groups.abs().amax(1, keepdim=True) / -table[0]  # the table ends short of -1
    scaled = groups / group_absmax.clamp(min=_TINY)
    nearest = _nearest(table, scaled)
    rounded = _round_at_random(table, nearest, scaled - table[nearest], _seed(group_absmax, 0))
    state.absmax = rounded.view(-1)[: len(absmax)].clone()
    state.state2.absmax = group_absmax.view(-1)
    state.offset = offset


def _round_at_random(table: Tensor, nearest: Tensor, excess: Tensor, seed: int) -> Tensor:
    """Indices into a sorted table, whose entries are on average `table[nearest] + excess`."""
    neighbour = _neighbour(table, nearest, excess)
    gap = table[neighbour] - table[nearest]
    generator = torch.Generator().manual_seed(seed)  # the CPU's, so that all devices draw alike
    draws = torch.rand(nearest.shape, generator=generator, dtype=torch.float32, device="cpu")
    moves = draws.to(gap.device) * gap.abs() < excess.abs()
    return torch.where(moves, neighbour, nearest).byte()


def _seed(scales: Tensor, number: int) -> int:
    """A seed from the scales. With a fixed one, every merge would move the same values."""
    return zlib.crc32(scales.cpu().numpy().tobytes(), number)


def _neighbour(table: Tensor, nearest: Tensor, excess: Tensor) -> Tensor:
    return (nearest + excess.sign().int()).clamp(0, len(table) - 1)


def _nearest(table: Tensor, values: Tensor) -> Tensor:
    return torch.bucketize(values, (table[:-1] + table[1:]) / 2, out_int32=True)


def _nearest_levels(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's scale, as a column, and each value's nearest code."""
    absmax = blocks.abs().amax(1, keepdim=True)
    return absmax, _nearest(_codes(blocks), blocks / absmax.clamp(min=_TINY))


def _are_levels(blocks: Tensor, levels: Tensor) -> Tensor:
    """For each block, whether it holds only levels that were rounded to 16 bits.

    One value cannot tell, since a fine-tune moves most by less than the tolerance.
    """
    tolerance = levels.abs() * _LEVEL_TOLERANCE + _FLOAT16_SUBNORMAL_STEP
    return ((blocks - levels).abs() <= tolerance).all(1, keepdim=True)


def _narrowest_dtype(values: Tensor) -> torch.dtype:
    """The dtype that they were stored in. The loader has cast them to the model's."""
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(values.to(dtype).float(), values):
            return dtype
    return torch.float32


def _steps(floats: Tensor, blocksize: int) -> Iterator[Tensor]:
    for values in floats.detach().reshape(-1).split(_STEP):
        yield _as_blocks(values, blocksize)


def _as_blocks(values: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % size)).view(-1, size)


def _codes(like: Tensor) -> Tensor:
    return like.new_tensor(CODES)
