"""The sampler of backends/sampler.py, with a sort."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..hashing import STRIDE, scramble
from ..sampler import LARGEST, NONE_ALLOWED, NOT_FINITE, Draw

_LOGITS_AT_A_TIME = 2**20


def sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    step = max(1, _LOGITS_AT_A_TIME // logits.shape[1])
    parts = [_sample(logits, draws[first : first + step]) for first in range(0, len(draws), step)]
    return torch.cat(parts) if parts else logits.new_empty(0, dtype=torch.int64)


def edited(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Each draw's row of the logits in float32, after its mask and its edits."""
    rows = torch.stack([logits[draw.slot] for draw in draws]).float()
    for row, draw in zip(rows, draws, strict=True):
        if draw.allowed is not None:
            row.masked_fill_(~torch.tensor(draw.allowed, device=row.device), -torch.inf)
        for edits in draw.edits:
            known = edits[(edits["token"] >= 0) & (edits["token"] < len(row))]
            tokens, factors, offsets = (
                torch.tensor(known[name].copy(), device=row.device)
                for name in ("token", "factor", "offset")
            )
            own = row[tokens]
            own = (own * factors).where(own < 0, own / factors) - offsets
            row[tokens] = own.where(offsets.isfinite(), -offsets).clamp(max=LARGEST)
    return rows


def warped(rows: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Log-probabilities relative to each row's likeliest token, with -inf for those left out."""
    inverses = _column([draw.inverse_temperature or 1 for draw in draws], rows)
    scores = (rows - rows.amax(1, keepdim=True)) * inverses
    is_out = scores < _column([draw.log_min_p for draw in draws], rows)
    if any(draw.top_k or draw.top_p < 1 for draw in draws):
        ordered, order = rows.sort(descending=True)
        size = rows.shape[1]
        places = torch.tensor([[min(draw.top_k or size, size) - 1] for draw in draws])
        floor = ordered.gather(1, places.to(rows.device))
        masses = scores.gather(1, order).exp().where(ordered >= floor, 0)
        # Each sum runs from its own end, so that a top-p near 0 or 1 loses nothing to rounding.
        above = torch.nn.functional.pad(masses.cumsum(1), (1, -1))
        rest = masses.flip(1).cumsum(1).flip(1)
        top_p = _column([draw.top_p for draw in draws], rows)
        tail_p = _column([1 - draw.top_p for draw in draws], rows)
        is_kept = (above * tail_p < rest * top_p) | (tail_p == 0)
        lowest = ordered.gather(1, is_kept[:, 1:].sum(1, keepdim=True))
        is_out |= rows < torch.maximum(floor, lowest)
    return scores.masked_fill(is_out, -torch.inf)


def noise(draws: Sequence[Draw], like: Tensor) -> Tensor:
    """Each draw's Gumbel noise, as [draws, vocabulary]."""
    words = torch.tensor([divmod(draw.key, 2**32) for draw in draws], device=like.device)
    high, low = words.split(1, 1)
    tokens = torch.arange(like.shape[1], device=like.device)
    bits = scramble(scramble(low + tokens * STRIDE) ^ high)
    fractions = ((bits.float() + 0.5) * 2**-32).clamp(max=1 - 2**-24)
    return -(-(-fractions).log1p()).log()


def _sample(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    peaks = torch.stack([logits[draw.slot].max() for draw in draws])
    rows = edited(logits, draws)
    largest, tokens = rows.max(1)
    if any(draw.temperature for draw in draws):
        drawn = (warped(rows, draws) + noise(draws, rows)).argmax(1)
        tokens = drawn.where(
            _column([draw.inverse_temperature for draw in draws], rows)[:, 0] > 0, tokens
        )
    return tokens.where(largest > -torch.inf, NONE_ALLOWED).where(peaks.isfinite(), NOT_FINITE)


def _column(numbers: list[float], like: Tensor) -> Tensor:
    return like.new_tensor(numbers)[:, None]
