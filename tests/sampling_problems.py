"""Draws for the sampler, and its definition in float64, written from backends/sampler.py's text."""

import random
from dataclasses import dataclass

import numpy as np
import torch

from nf4fuse import backends
from nf4fuse.backends.sampler import Draw, edits_of
from problems import DTYPES

FP32, BF16, FP16 = DTYPES


def exact_noise(key, size):
    def scramble(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    high, low = map(np.uint32, divmod(key, 2**32))
    bits = scramble(scramble(low + np.arange(size, dtype=np.uint32) * np.uint32(0x9E3779B9)) ^ high)
    return -np.log(-np.log1p(-(bits + 0.5) / 2**32))


def exact_scores(logits, draw):
    """Those of the tokens that a draw keeps, and minus infinity. Edits round to float32."""
    row = logits[draw.slot].float().cpu().numpy().copy()
    for edits in draw.edits:
        for token, factor, offset in edits[edits["token"] < len(row)]:
            row[token] = (row[token] * factor if row[token] < 0 else row[token] / factor) - offset
    row = np.where(True if draw.allowed is None else draw.allowed, row.astype(float), -np.inf)
    if not draw.temperature:
        return np.where(np.arange(len(row)) == row.argmax(), 0, -np.inf)
    scores = (row - row.max()) / draw.temperature
    ordered = np.sort(scores)[::-1]
    ordered = ordered[ordered >= ordered[min(draw.top_k or len(row), len(row)) - 1]]
    masses = np.exp(ordered)
    if draw.top_p < 1:
        ordered = ordered[masses.cumsum() - masses < draw.top_p * masses.sum()]
    return np.where((scores >= ordered[-1]) & (np.exp(scores) >= draw.min_p), scores, -np.inf)


def exact_token(logits, draw):
    scores = exact_scores(logits, draw)
    return int((scores + exact_noise(draw.key, len(scores))).argmax())


def random_draws(count, slots, size, seed=0):
    """Every setting is on in some of them. No ban or mask leaves a draw without a token."""
    rng = random.Random(seed)

    def some_edits(offsets, factor):
        tokens = rng.sample(range(1, size + 2), rng.randint(0, min(size, 40)))
        return edits_of(tokens, rng.choices(offsets, k=len(tokens)), factor)

    draws = []
    for number in range(count):
        edits = [some_edits([-3, 2], 1), some_edits([0, 0.5], 1.3), some_edits([np.inf], 1)]
        allowed = np.array([True, *(rng.random() < 0.3 for _ in range(size - 1))])
        settings = (
            0.0 if number % 5 == 4 else rng.choice([0.3, 1.0, 3.0]),
            [0, 2, 0, 20, 10**12][number % 7 % 5],
            [0.4, 1.0, 0.9][number % 3],
            0.2 * (number % 4 == 3),
        )
        key = rng.getrandbits(64)
        own_edits = edits[: 3 - number % 4]
        mask = allowed if number % 6 == 2 else None
        draws.append(Draw(rng.randrange(slots), *settings, key, own_edits, mask))
    return draws


@dataclass(frozen=True)
class Sampled:
    size: int
    dtype: torch.dtype
    count: int = 8

    def check(self, backend, device="cpu"):
        torch.manual_seed(0)
        logits = (2 * torch.randn(3, self.size)).to(device, self.dtype)
        draws = random_draws(self.count, len(logits), self.size)
        found = backends.choose(backend, logits).sample(logits, draws).tolist()
        assert found == [exact_token(logits, draw) for draw in draws], "error in a token"


EVERY_SAMPLING_KERNEL = {
    Sampled(300, BF16): {"sample_kernel"},
    Sampled(2100, FP32, 4): {"sample_kernel"},
}
