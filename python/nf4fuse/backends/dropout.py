"""LoRA's dropout mask, which is a function of a seed, a token's place and a column.

So no mask is kept for the backward pass, and every back end drops the same values. All arithmetic
is modulo 2^32:

    kept = scramble(scramble(seed + token * STRIDE) + column * STRIDE) >> 8 >= threshold
"""

import torch
from torch import Tensor

from .hashing import STRIDE, scramble
from .projection import LoRA


def drop(x: Tensor, lora: LoRA) -> Tensor:
    """x, [B, T, K], with zeros for what the LoRA drops. The rest is not scaled."""
    if not lora.threshold:
        return x
    assert lora.seed is not None
    B, T, K = x.shape
    tokens = torch.arange(B * T, device=x.device).view(B, T, 1)
    columns = torch.arange(K, device=x.device)
    draws = scramble(scramble(lora.seed + tokens * STRIDE) + columns * STRIDE)
    return x * (draws >> 8 >= lora.threshold)
