"""Attention, a few queries at a time, so that memory grows only linearly with the length."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..eager import without_autocast
from ..scoring import Scoring

_SCORES_AT_A_TIME = 2**22
_EVERY_QUERY = slice(None)


def attend(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, out: Tensor) -> None:
    for queries in query_slices(q, k):
        out[:, :, queries] = weigh(weights(q, k, scoring, queries), v)


def query_slices(q: Tensor, k: Tensor) -> Iterator[slice]:
    B, H, T, _ = q.shape
    step = max(1, _SCORES_AT_A_TIME // max(1, B * H * k.shape[2]))
    return (slice(first, first + step) for first in range(0, max(T, 1), step))


def weights(q: Tensor, k: Tensor, scoring: Scoring, queries: slice = _EVERY_QUERY) -> Tensor:
    """[B, heads, queries, S] in float32: the softmax, or zeros for a query that sees no key."""
    added = offsets(q, k, scoring, queries)
    scores = _by_group(q[:, :, queries].float(), _valid(k, scoring).float().mT) * scoring.scale
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    hidden = added == -math.inf
    blind = hidden.all(-1, keepdim=True)
    scores = (scores + added).masked_fill(hidden, -math.inf).masked_fill(blind, 0)
    return scores.softmax(-1).masked_fill(blind, 0)


def weigh(weights: Tensor, v: Tensor) -> Tensor:
    """weights @ v, where a NaN or an infinity in v reaches only the queries that weigh it."""
    broken = ~v.isfinite()
    reached = _by_group(weights.detach(), broken.float()) > 0
    return _by_group(weights, v.float().masked_fill(broken, 0)).masked_fill(reached, math.nan)


def offsets(q: Tensor, k: Tensor, scoring: Scoring, queries: slice = _EVERY_QUERY) -> Tensor:
    """All that is added to the scores, in float32: minus infinity for a hidden key."""
    T, keys = q.shape[2], torch.arange(k.shape[2], device=q.device)
    distance = keys - (torch.arange(-T, 0, device=q.device)[queries, None] + scoring.length)
    visible = distance <= 0 if scoring.causal else keys < scoring.length
    if scoring.window:
        visible = visible & (distance > -scoring.window)
    added = q.new_zeros((1, 1, 1, 1), dtype=torch.float32)
    if scoring.slopes is not None:
        added = added + scoring.slopes[:, None, None] * distance
    mask, bias = (_rows(tensor, queries) for tensor in (scoring.mask, scoring.bias))
    if bias is not None:
        added = added + bias
    if mask is not None and mask.is_floating_point():
        added, mask = added + mask, ~(mask <= torch.finfo(mask.dtype).min)
    return torch.where(visible if mask is None else visible & mask, added, -math.inf)


def through_sdpa(q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
    """Attention with no softcap by torch's own kernels, which have a fast backward pass."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    if isinstance(scoring.length, int):
        extras = scoring.mask, scoring.bias, scoring.slopes, scoring.window
        if all(extra is None for extra in extras) and scoring.length == q.shape[2]:
            k, v = k[:, :, : scoring.length], v[:, :, : scoring.length]
            with without_autocast(q.device):
                return sdpa(q, k, v, is_causal=scoring.causal, scale=scoring.scale, enable_gqa=True)
    added = offsets(q, k, scoring)
    blind = (added == -math.inf).all(-1, keepdim=True)
    # With a mask, its fused kernels take no grouped queries.
    k, v = (_valid(x, scoring).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with without_autocast(q.device):
        out = sdpa(q, k, v, added.masked_fill(blind, 0).to(q.dtype), scale=scoring.scale)
    return out.masked_fill(blind, 0)


def _rows(tensor: Tensor | None, queries: slice) -> Tensor | None:
    return tensor if tensor is None or tensor.shape[2] == 1 else tensor[:, :, queries]


def _valid(x: Tensor, scoring: Scoring) -> Tensor:
    """Keys or values with zeros past the length, where a cache may hold anything."""
    if isinstance(scoring.length, int) and scoring.length == x.shape[2]:
        return x
    return x.masked_fill(torch.arange(x.shape[2], device=x.device)[:, None] >= scoring.length, 0)


def _by_group(a: Tensor, b: Tensor) -> Tensor:
    """[B, heads, T, n] @ [B, kv_heads, n, m], without repeating b."""
    (B, H, T, n), G = a.shape, b.shape[1]
    with without_autocast(a.device):
        return (a.reshape(B, G, H // G * T, n) @ b).view(B, H, T, b.shape[3])
