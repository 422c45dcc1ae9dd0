"""Gated DeltaNet: linear attention whose keys and values are one matrix a head.

q, k and v first pass a causal convolution and SiLU. Then k gets the length 1, and q the length
1 / sqrt(key_dim). Each token changes the matrix S, [key_dim, value_dim], in float32:

    S *= exp(-exp(log_rates) * softplus(a + step_bias))
    S += outer(k, sigmoid(b) * (v - k @ S))
    out = q @ S

A state is S, and a log of inputs: the few that the convolution still reads, and then up to
LOGGED_TOKENS that S has not taken in. So it can go on from any of those tokens, as after a draft
that was partly wrong. A run reads one state and writes another, so to repeat it changes nothing.

In a flat batch it reads `starts`, and one more int32 value:

    states  [state tables, 4, n]  for each sequence, the four fields of a Transition
"""

from typing import NamedTuple

from torch import Tensor

LOGGED_TOKENS = 8


class DeltaRule(NamedTuple):
    """The weights and the sizes of a Gated DeltaNet. The weights may be floats of any dtype."""

    filters: Tensor  # [the channels of q, k and v, 1, taps]
    log_rates: Tensor  # [heads]
    step_bias: Tensor  # [heads]
    key_heads: int  # each serves a run of the heads
    key_dim: int
    value_dim: int

    @property
    def heads(self) -> int:
        return len(self.log_rates)

    @property
    def history(self) -> int:
        """The count of earlier tokens that the convolution reads."""
        return self.filters.shape[2] - 1

    @property
    def widths(self) -> tuple[int, int, int, int, int]:
        """The widths of q, k, v, b and a."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.heads * self.value_dim, self.heads, self.heads

    def state(self, name: str) -> "RecurrentState":
        matrices = self.heads, self.key_dim, self.value_dim
        return RecurrentState(name, matrices, (self.history + LOGGED_TOKENS, sum(self.widths)))


class RecurrentState(NamedTuple):
    """The shapes of a state that an op declares. The engine binds StatePages to it."""

    name: str
    matrices: tuple[int, int, int]  # in float32
    log: tuple[int, int]  # in the model's dtype, with the five inputs side by side


class StatePages(NamedTuple):
    """Room for one such state in each page of a cache."""

    matrices: Tensor  # [pages, heads, key_dim, value_dim]; a page's are contiguous
    log: Tensor  # [pages, history + LOGGED_TOKENS, width]; likewise
    table: int  # its row of `states`


class Transition(NamedTuple):
    """Where a sequence's run finds its state, and where it leaves the next."""

    source: int = -1  # a page, or -1 at the sequence's start
    target: int = -1  # another page, or -1 for nowhere
    replayed: int = 0  # the source's logged tokens that come before the run
    logged: int = 0  # the run's last tokens, and never all, that go to the log and not into S


class DeltaNet(NamedTuple):
    """The op that runs a Gated DeltaNet on a flat batch."""

    inputs: tuple[str, ...]  # q, k, v, b and a
    out: str
    rule: DeltaRule
    state: RecurrentState | StatePages | None  # with None, sequences start anew and leave nothing

    @property
    def pages(self) -> StatePages | None:
        assert not isinstance(self.state, RecurrentState), "its state was never bound"
        return self.state
