"""Gated DeltaNet, a chunk of tokens at a time. Autograd can follow it."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...torch_compat import without_autocast
from ..backward import Sequences
from ..delta_net import DeltaNet, DeltaRule, Transition

_CHUNK = 64


def recur(
    inputs: Sequence[Tensor], op: DeltaNet, starts: Tensor, states: Tensor | None, out: Tensor
) -> None:
    """Fills the output of a flat batch. `states` is the op's own row of those."""
    rule = op.rule
    joined = torch.cat(list(inputs), 2)[0]
    for index, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if start == end:
            continue
        step = Transition() if states is None else Transition(*states[:, index].tolist())
        matrices, log = _zero_state(rule, joined)
        if op.pages and step.source >= 0:
            matrices = op.pages.matrices[step.source]
            log = op.pages.log[step.source, : rule.history + step.replayed]
        history = torch.cat([log, joined[start:end]])
        saved = len(history) - rule.history - step.logged
        y, matrices = advance(rule, matrices, history[: rule.history + saved])
        if op.pages and step.target >= 0:
            op.pages.matrices[step.target] = matrices
            op.pages.log[step.target, : rule.history + step.logged] = history[saved:]
        if step.logged:
            y = torch.cat([y, advance(rule, matrices, history[saved:])[0]])
        out[0, start:end] = y[step.replayed :]


def from_zeros(rule: DeltaRule, inputs: Sequence[Tensor], starts: Sequence[int]) -> Tensor:
    """The output of a flat batch whose sequences all begin in it."""
    joined = torch.cat(list(inputs), 2)[0]
    matrices, log = _zero_state(rule, joined)
    runs = joined.split([end - start for start, end in itertools.pairwise(starts)])
    outs = [advance(rule, matrices, torch.cat([log, run]))[0] for run in runs]
    return torch.cat(outs).to(joined.dtype)[None]


def recur_backward(
    grad: Tensor, rule: DeltaRule, inputs: Sequence[Tensor], sequences: Sequences
) -> list[Tensor]:
    parts = []
    for _, tokens in sequences.spans():  # one at a time, to spare memory
        leaves = [x[:, tokens].detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            out = from_zeros(rule, leaves, [0, tokens.stop - tokens.start])
        parts.append(torch.autograd.grad(out, leaves, grad[:, tokens]))
    return [torch.cat(each, 1) for each in zip(*parts, strict=True)]


def advance(rule: DeltaRule, matrices: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs of some tokens, and the matrices after them, both in float32.

    `history` has their inputs side by side, after the earlier ones that the convolution reads.
    """
    outs = []
    with without_autocast(history.device):
        by_head = _by_head(rule, history)
        for chunk in zip(*(x.split(_CHUNK, 1) for x in by_head), strict=True):
            out, matrices = _advance_chunk(matrices, *chunk)
            outs.append(out)
        return torch.cat(outs, 1).transpose(0, 1).flatten(1), matrices


def _zero_state(rule: DeltaRule, joined: Tensor) -> tuple[Tensor, Tensor]:
    matrices = joined.new_zeros(rule.heads, rule.key_dim, rule.value_dim, dtype=torch.float32)
    return matrices, joined.new_zeros(rule.history, joined.shape[1])


def _by_head(rule: DeltaRule, history: Tensor) -> list[Tensor]:
    """q, k, v, the strengths and the decays' logarithms, as [heads, tokens, any]."""
    dtype = history.dtype
    tokens = len(history) - rule.history
    x, b, a = history.float().split([len(rule.filters), rule.heads, rule.heads], 1)
    taps = rule.filters[:, 0].float().unbind(1)
    terms = (x[first : first + tokens] * tap for first, tap in enumerate(taps))
    x = functional.silu(sum(terms, x.new_zeros(())).to(dtype)).float()
    q, k, v = x.split(list(rule.widths[:3]), 1)
    q = _of_unit_length(q, rule) * rule.key_dim**-0.5
    k = _of_unit_length(k, rule)
    v = v.unflatten(1, (rule.heads, rule.value_dim))
    strengths = b[rule.history :].sigmoid().to(dtype).float()
    steps = functional.softplus(a[rule.history :] + rule.step_bias)
    log_decays = -rule.log_rates.float().exp() * steps
    return [x.transpose(0, 1) for x in (q, k, v, strengths[..., None], log_decays[..., None])]


def _of_unit_length(x: Tensor, rule: DeltaRule) -> Tensor:
    x = x.unflatten(1, (rule.key_heads, rule.key_dim))
    x = x * torch.rsqrt(x.square().sum(2, keepdim=True) + 1e-6)
    return x.repeat_interleave(rule.heads // rule.key_heads, 1)


def _advance_chunk(
    matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, log_decays: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs of one chunk of tokens, and the matrices after it.

    A token's update depends on those before it, which makes a triangular system.
    """
    count = q.shape[1]
    causal = torch.ones(count, count, dtype=torch.bool, device=q.device).tril()
    # From after token j to after token i. Differences of running sums would lose their digits.
    between = (log_decays * causal.tril(-1)).cumsum(1).masked_fill(~causal, -math.inf).exp()
    from_start = log_decays.cumsum(1).exp()
    system = strengths * (k @ k.mT) * between
    wanted = strengths * (v - from_start * (k @ matrices))
    updates = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    out = from_start * (q @ matrices) + (q @ k.mT * between) @ updates
    return out, from_start[:, -1:] * matrices + (k.mT * between[:, -1:]) @ updates
