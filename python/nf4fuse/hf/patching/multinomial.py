"""Draws the tokens that `torch.multinomial` would, with the same random numbers, in less time.

torch takes the largest of probability / noise, with exponential noise. On a CPU it makes that noise
one number at a time, from a uniform double each, which is a third of a small model's step.
"""

import functools

import torch
from torch import Tensor


def draw(probabilities: Tensor) -> Tensor:
    """A token for each row of [rows, vocabulary]."""
    if probabilities.is_cpu and probabilities.dtype is torch.float32 and _is_torchs_way():
        largest, tokens = _race(probabilities)
        if largest.isfinite().all():  # or else torch has an error to raise
            return tokens
    return torch.multinomial(probabilities, 1)[:, 0]


def _race(probabilities: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    uniform = torch.empty_like(probabilities, dtype=torch.float64).uniform_(generator=generator)
    noise = uniform.neg_().log1p_().float().neg_()
    return torch.div(probabilities, noise, out=noise).max(1)


@functools.cache
def _is_torchs_way() -> bool:
    """How torch draws is not documented, so each process compares the two once."""
    probabilities = torch.linspace(1, 2, 64 * 257, dtype=torch.float32, device="cpu").view(64, 257)
    theirs, ours = (torch.Generator("cpu").manual_seed(0) for _ in range(2))
    expected = torch.multinomial(probabilities, 1, generator=theirs)[:, 0]
    _, tokens = _race(probabilities, ours)
    return torch.equal(tokens, expected) and torch.equal(ours.get_state(), theirs.get_state())
