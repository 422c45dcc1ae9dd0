"""The integer hash behind dropout's mask and the sampler's noise. Its arithmetic is modulo 2^32."""

from torch import Tensor

STRIDE = 0x9E3779B9  # 2^32 over the golden ratio
MULTIPLIERS = 0x7FEB352D, 0x846CA68B  # those of Chris Wellons' integer hash, lowbias32
_WORD = 2**32 - 1


def scramble(x: Tensor) -> Tensor:
    """Hashes 32-bit words held in int64, whose low bits are right even where a product wraps."""
    x = x & _WORD
    x = (x ^ x >> 16) * MULTIPLIERS[0] & _WORD
    x = (x ^ x >> 15) * MULTIPLIERS[1] & _WORD
    return x ^ x >> 16
