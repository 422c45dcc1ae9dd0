"""LoRA's dropout mask, which is a function of a seed, a token's place and a column.

So no mask is kept for the backward pass, and every back end drops the same values. All arithmetic
is modulo 2^32:

    kept = scramble(scramble(seed + token * STRIDE) + column * STRIDE) >> 8 >= threshold
"""

import torch
from torch import Tensor

from .projection import LoRA

STRIDE = 0x9E3779B9  # 2^32 over the golden ratio
MULTIPLIERS = 0x7FEB352D, 0x846CA68B  # those of Chris Wellons' integer hash, lowbias32
_WORD = 2**32 - 1


def drop(x: Tensor, lora: LoRA) -> Tensor:
    """x, [B, T, K], with zeros for what the LoRA drops. The rest is not scaled."""
    if not lora.threshold:
        return x
    assert lora.seed is not None
    B, T, K = x.shape
    tokens = torch.arange(B * T, device=x.device).view(B, T, 1)
    columns = torch.arange(K, device=x.device)
    draws = _scramble(_scramble(lora.seed + tokens * STRIDE) + columns * STRIDE)
    return x * (draws >> 8 >= lora.threshold)


def _scramble(x: Tensor) -> Tensor:
    """On int64, whose low 32 bits are right even where a product wraps around."""
    x = x & _WORD
    x = (x ^ x >> 16) * MULTIPLIERS[0] & _WORD
    x = (x ^ x >> 15) * MULTIPLIERS[1] & _WORD
    return x ^ x >> 16
