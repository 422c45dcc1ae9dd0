"""The sampler, which turns a row of logits into a token. All its arithmetic is in float32.

1. A mask takes tokens out, and edits change a few logits.
2. Top-k, top-p and min-p take more out, in that order and as in transformers. Tokens that tie with
   the last one kept stay too.
3. The token is the first with the largest (logit - the largest logit) / temperature + noise:

       bits = scramble(scramble(key's low word + token * STRIDE) ^ key's high word)
       noise = -log(-log(1 - (bits + 1/2) / 2^32))

That is Gumbel noise, so the token has the softmax's distribution. Inverting the cumulative
distribution would need one random number only. But there the rounding of all earlier logits adds
up, and a draft model could not guess the token from its own logits and the same noise.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# In place of a token.
NOT_FINITE = -1  # a logit was NaN or infinity, or all were minus infinity
NONE_ALLOWED = -2
UNDECIDED = -3  # by a screen

# A logit becomes (logit * factor if logit < 0 else logit / factor) - offset, and at most LARGEST.
# An offset of infinity bans its token, and one of minus infinity forces it, whatever its logit.
EDIT = np.dtype([("token", np.int32), ("factor", np.float32), ("offset", np.float32)])
EDIT_LISTS = 3
LARGEST = float(np.finfo(np.float32).max)
_SMALLEST = float(np.finfo(np.float32).tiny)
_DRAW = struct.Struct("<iQi4f5i")  # as in csrc/sampler.h
DRAW_WORDS = _DRAW.size // 4


class Draw(NamedTuple):
    """How to get one token."""

    slot: int  # its row of the logits
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0  # 64 bits
    # Up to EDIT_LISTS arrays of EDIT, in their order. None has a token twice. Tokens that the
    # logits lack are passed over.
    edits: Sequence[np.ndarray] = ()
    allowed: np.ndarray | None = None  # [vocabulary] of bool

    @property
    def inverse_temperature(self) -> float:
        return self.temperature and _positive_float32(1 / self.temperature)

    @property
    def log_min_p(self) -> float:
        return math.log(self.min_p) if self.min_p else -math.inf

    @property
    def needs_every_logit(self) -> bool:
        """Whether it adds up the probabilities of the whole vocabulary."""
        return bool(self.temperature and self.top_p < 1 and not self.top_k)


def edits_of(
    tokens: Sequence[int] | np.ndarray,
    offsets: Sequence[float] | np.ndarray | float,
    factor: float = 1,
) -> np.ndarray:
    edits = np.empty(len(tokens), EDIT)
    edits["token"] = tokens
    edits["factor"] = _positive_float32(factor)
    edits["offset"] = offsets
    return edits


def encode(draws: Sequence[Draw]) -> np.ndarray:
    """The int32 words that kernels read: the count of draws, each draw, then edits and masks."""
    records = [struct.pack("<i", len(draws))]
    extras = []
    end = 1 + len(draws) * DRAW_WORDS
    for draw in draws:
        edges = [end]
        for edits in draw.edits:
            extras.append(edits.tobytes())
            end += edits.nbytes // 4
            edges.append(end)
        edges += [end] * (EDIT_LISTS - len(draw.edits))
        mask = -1
        if draw.allowed is not None:
            bits = np.packbits(draw.allowed, bitorder="little").tobytes()
            extras.append(bits + bytes(-len(bits) % 4))
            mask = end
            end += len(extras[-1]) // 4
        numbers = draw.inverse_temperature, draw.top_p, 1 - draw.top_p, draw.log_min_p
        top_k = min(draw.top_k, 2**31 - 1)
        records.append(_DRAW.pack(draw.slot, draw.key, top_k, *numbers, *edges, mask))
    return np.frombuffer(bytearray().join(records + extras), np.int32)


def _positive_float32(number: float) -> float:
    """Keeps a number from rounding to 0 or to infinity, with which a product could be NaN."""
    return min(max(number, _SMALLEST), LARGEST)
