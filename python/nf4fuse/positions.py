"""ALiBi's slopes and rotary's tables."""

import torch
from torch import Tensor

from .checks import positive_int


def alibi_slopes(num_heads: int) -> Tensor:
    """The [num_heads] float32 slopes of the ALiBi paper, as BLOOM and MPT use them."""
    heads = positive_int("num_heads", num_heads)
    # A geometric series for the largest power of two; further heads fall between its terms.
    power = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return torch.tensor([2 ** (-4 * step / power) for step in steps], dtype=torch.float32)


def rotary_width(rotary_dim: int | None, head_dim: int) -> int:
    R = head_dim if rotary_dim is None else positive_int("rotary_dim", rotary_dim)
    if R % 2 or head_dim < R:
        raise ValueError(f"rotary_dim must be even and at most the head size {head_dim}, got {R}")
    return R


def rotary_frequencies(rotary_dim: int, base: float) -> Tensor:
    return 1 / base ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim)


def rotary_tables(positions: Tensor, frequencies: Tensor) -> tuple[Tensor, Tensor]:
    """cos and sin, [..., pairs]. In float32 whatever the model's dtype: bfloat16 has no 257."""
    angles = positions[..., None] * frequencies
    return angles.cos(), angles.sin()
