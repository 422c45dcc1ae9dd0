"""Attention's arguments beside q, k and v, already validated.

out = softmax(cap(scale * q @ k.T) + alibi + bias + mask) @ v
"""

from typing import NamedTuple

from torch import Tensor

from ..allocation import allocate

WIDEST_GPU_HEAD = 512


class AttentionOptions(NamedTuple):
    scale: float
    # The queries are the last T of this many keys. A 0-d tensor is read on the device.
    length: int | Tensor
    causal: bool
    # Both are [B, heads, T, S], with 1 for any size. A float mask is added to the scores, and hides
    # a key where it has its dtype's lowest value, as transformers' masks do.
    mask: Tensor | None = None
    bias: Tensor | None = None
    slopes: Tensor | None = None  # [heads], float32, contiguous
    window: int | None = None
    softcap: float | None = None
    # A query whose mask hides every key gives the mean of the values, and not zeros, as in
    # transformers' eager attention. Only with a mask, and with no other way of hiding keys.
    masked_rows_attend_uniformly: bool = False
    # [heads]: the score of one more key, whose value is zeros. Not with the last setting.
    sinks: Tensor | None = None


def of_sequence(options: AttentionOptions, keys: slice) -> AttentionOptions:
    """The options for one sequence of a flat batch, which has those keys."""
    bias = None if options.bias is None else options.bias[..., keys]
    return options._replace(length=keys.stop - keys.start, bias=bias)


def new_output(q: Tensor) -> Tensor:
    """[B, heads, T, D], with a token's heads side by side for the output projection."""
    B, H, T, D = q.shape
    return allocate(q, (B, H, T, D), (T * H * D, D, H * D, 1))


def checked_length(length: int | Tensor, keys: int) -> int:
    if not 0 <= (length := int(length)) <= keys:
        raise ValueError(f"kv_length must be from 0 to the {keys} keys of k, got {length}")
    return length
