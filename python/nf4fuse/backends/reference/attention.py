"""Attention, a few queries at a time, so that memory grows only linearly with the length."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...torch_compat import without_autocast
from ..attention import AttentionOptions

_SCORES_AT_A_TIME = 2**22
_EVERY_QUERY = slice(None)


def attend(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions, out: Tensor) -> None:
    for queries in query_slices(q, k):
        out[:, :, queries] = weigh(weights(q, k, options, queries), v)


def query_slices(q: Tensor, k: Tensor) -> Iterator[slice]:
    B, H, T, _ = q.shape
    most = _SCORES_AT_A_TIME * (1 if q.is_cpu else 8)  # a GPU needs more to be kept busy
    step = max(1, most // max(1, B * H * k.shape[2]))
    return (slice(first, first + step) for first in range(0, max(T, 1), step))


def weights(
    q: Tensor, k: Tensor, options: AttentionOptions, queries: slice = _EVERY_QUERY
) -> Tensor:
    """[B, heads, queries, S] in float32: the softmax, or zeros for a query that sees no key."""
    added = offsets(q, k, options, queries)
    hidden = added == -math.inf
    blind = hidden.all(-1, keepdim=True)
    # A NaN or an infinity moves to its scores, so that hiding those also hides it from gradients.
    q, q_broken = _finite(q[:, :, queries].float())
    k, k_broken = _finite(k.float())
    scores = _by_group(q, k.mT) * options.scale
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    broken = q_broken | k_broken.mT.repeat_interleave(q.shape[1] // k.shape[1], 1)
    visible = (scores + added).masked_fill(broken, math.nan).masked_fill(hidden, -math.inf)
    if options.sinks is not None:
        sinks = options.sinks.float()[:, None, None].expand(*visible.shape[:3], 1)
        return torch.cat([visible, sinks], 3).softmax(-1)[..., :-1]
    if not options.masked_rows_attend_uniformly:
        return visible.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    # Where eager attention adds its mask, that swamps the scores but lets their gradient through.
    adds = options.mask is not None and options.mask.is_floating_point()
    return torch.where(blind, scores - scores.detach() if adds else 0, visible).softmax(-1)


def weigh(weights: Tensor, v: Tensor) -> Tensor:
    """weights @ v, where a NaN or an infinity in v reaches only the queries that weigh it."""
    broken = ~v.isfinite()
    reached = _by_group(weights.detach(), broken.float()) > 0
    return _by_group(weights, v.float().masked_fill(broken, 0)).masked_fill(reached, math.nan)


def offsets(
    q: Tensor, k: Tensor, options: AttentionOptions, queries: slice = _EVERY_QUERY
) -> Tensor:
    """All that is added to the scores, in float32: minus infinity for a hidden key."""
    T = q.shape[2]
    keys = torch.arange(k.shape[2], device=q.device)
    distance = keys - (torch.arange(-T, 0, device=q.device)[queries, None] + options.length)
    visible = distance <= 0 if options.causal else keys < options.length
    if options.window:
        visible = visible & (distance > -options.window)
    added = q.new_zeros((1, 1, 1, 1), dtype=torch.float32)
    if options.slopes is not None:
        added = added + options.slopes[:, None, None] * distance
    mask, bias = (_rows(tensor, queries) for tensor in (options.mask, options.bias))
    if bias is not None:
        added = added + bias
    if mask is not None and mask.is_floating_point():
        added = added + mask
        mask = ~(mask <= torch.finfo(mask.dtype).min)
    added = torch.where(visible if mask is None else visible & mask, added, -math.inf)
    if isinstance(options.length, Tensor):  # the host never saw it, so a wrong one gives NaN
        return added.masked_fill((options.length < 0) | (options.length > k.shape[2]), math.nan)
    return added


def _rows(tensor: Tensor | None, queries: slice) -> Tensor | None:
    return tensor if tensor is None or tensor.shape[2] == 1 else tensor[:, :, queries]


def _finite(x: Tensor) -> tuple[Tensor, Tensor]:
    """x with zeros for NaN and infinity, and which of its rows had one."""
    broken = ~x.isfinite()
    return x.masked_fill(broken, 0), broken.any(-1, keepdim=True)


def _by_group(a: Tensor, b: Tensor) -> Tensor:
    """[B, heads, T, n] @ [B, kv_heads, n, m], without repeating b."""
    B, H, T, n = a.shape
    G = b.shape[1]
    with without_autocast(a.device):
        return (a.reshape(B, G, H // G * T, n) @ b).view(B, H, T, b.shape[3])
