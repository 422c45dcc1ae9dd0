"""Prepared ops: a block, or a model's whole step, as a list of ops over named values.

A value is [B, T, width], in the model's dtype. Writing to a name makes a new value, so an op may
write the name that it reads. Weights are tensors, and a prepared program keeps them alive.

Ops with a paged cache take a flat batch: B is 1, and each of n sequences has a run of the T tokens.
They read these int32 values, whose first dimension counts the cache's page tables:

    starts   [n + 1]             where each sequence's run begins, and where the last one ends
    lengths  [n]                 its tokens so far, with that run
    tables   [tables, n, pages]  the page of its key i is at i // PAGE_TOKENS
    slots    [tables, T]         page * PAGE_TOKENS + place, where a token's key goes; -1 is nowhere

The ops of experts.py and delta_net.py are among them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from .delta_net import DeltaNet
from .experts import Mixture as Mixture
from .projection import Norm, Rotary, Segment

PAGE_TOKENS = 128  # the CPU kernel's tile of keys, so that paging changes no bit

# The values at a description's edges. A block reads HIDDEN and writes it anew.
HIDDEN = "hidden"
LOGITS = "logits"
# Where a model has a second input for each block: those of all side by side, and a block's own.
LAYER_INPUTS = "inputs of all layers"
LAYER_INPUT = "input of the layer"


class PagedState(NamedTuple):
    """The keys and values that ops declare. Before they run, the engine binds Pages to it."""

    name: str  # ops with the same one share it
    heads: int
    head_dim: int
    window: int | None  # the most recent tokens that are read


class Pages(NamedTuple):
    """One state's part of a paged cache."""

    keys: Tensor  # [pages, kv_heads, PAGE_TOKENS, head_dim]; a page is contiguous, and on 16 bytes
    values: Tensor
    table: int  # its row of `tables` and `slots`


class Angles(NamedTuple):
    """The names of a Rotary's tables."""

    cos: str
    sin: str
    interleaved: bool
    doubled: bool = False  # they hold every angle twice, and only the first half is read

    def read(self, values: Mapping[str, Tensor]) -> Rotary:
        cos = values[self.cos]
        sin = values[self.sin]
        if self.doubled:
            cos = cos[..., : cos.shape[-1] // 2]
            sin = sin[..., : sin.shape[-1] // 2]
        return Rotary(cos, sin, self.interleaved)


class Projection(NamedTuple):
    """The op of projection.py. `norm`, `activation` and `gate` are its Prologue."""

    x: str
    segments: tuple[Segment, ...]
    outs: tuple[str, ...]  # one for each segment that does not go to the cache
    norm: Norm | None = None
    activation: str | None = None
    gate: str | None = None
    residual: str | None = None  # the first segment's addend
    rotary: Angles | None = None
    cache: PagedState | Pages | None = None  # takes the last two segments, as keys and values
    is_partial: bool = False  # its output is one rank's term of an AllReduce, and so float32


class Attention(NamedTuple):
    """Causal attention of a flat batch. A window and ALiBi are arithmetic on positions."""

    q: str
    out: str
    heads: int
    cache: PagedState | Pages
    scale: float
    window: int | None = None
    softcap: float | None = None
    slopes: Tensor | None = None  # [heads], float32: adds slope * (key position - query position)
    bias: Tensor | None = None  # [heads, positions]: added by the key's position
    sinks: Tensor | None = None  # [heads]: see attention.py
    starts: str = "starts"  # others, if only some of each sequence's tokens are its queries
    lengths: str = "lengths"

    @property
    def pages(self) -> Pages:
        assert isinstance(self.cache, Pages), "its state was never bound"
        return self.cache


class Normalize(NamedTuple):
    """out = norm(x) + residual. A norm that is shorter than x takes each run of its length."""

    x: str
    out: str
    norm: Norm
    residual: str | None = None


class Gather(NamedTuple):
    """out[t] = x[rows[t]] * scale"""

    x: str | Tensor  # or a table, [any, width], such as an embedding
    out: str
    rows: str  # int32
    scale: float = 1.0
    padding_row: int | None = None  # of a table. It gets no gradient.


class Softcap(NamedTuple):
    """out = tanh(x / cap) * cap"""

    x: str
    out: str
    cap: float


class Scale(NamedTuple):
    """out = x * scale * factors + residual"""

    x: str
    out: str
    scale: float = 1.0
    factors: str | Tensor | None = None  # [B, T, 1]; or a tensor of one, for all tokens
    residual: str | None = None
    takes_sigmoid: bool = False  # of the factors


class Slice(NamedTuple):
    """out = x[..., first : first + width]"""

    x: str
    out: str
    first: int
    width: int


class AllReduce(NamedTuple):
    """out = the sum of x over the ranks + residual, in float32 and then rounded once"""

    x: str  # from a partial Projection
    out: str
    like: str  # a value with the dtype of `out`
    all_reduce: Callable[[Tensor], None]  # replaces a contiguous tensor with its sum over the ranks
    residual: str | None = None


Op = (
    Projection
    | Attention
    | DeltaNet
    | Normalize
    | Gather
    | Softcap
    | Scale
    | Slice
    | Mixture
    | AllReduce
)


# The fields of ops that name a value which they read.
_READ_FIELDS = "x", "q", "gate", "residual", "rows", "factors", "logits", "like"


def inputs_of(ops: Sequence[Op]) -> list[str]:
    """The values that these ops read and have not written themselves."""
    inputs: dict[str, None] = {}
    written: set[str] = set()
    for op in ops:
        read = [getattr(op, field, None) for field in _READ_FIELDS]
        if isinstance(op, Projection) and op.rotary:
            read += [op.rotary.cos, op.rotary.sin]
        if isinstance(op, DeltaNet):
            read += op.inputs
        inputs |= {name: None for name in read if isinstance(name, str) and name not in written}
        written.update(outputs_of(op))
    return list(inputs)


def outputs_of(op: Op) -> tuple[str, ...]:
    return op.outs if isinstance(op, Projection) else (op.out,)


class FlatBatch(NamedTuple):
    """What one Attention op reads of a flat batch."""

    starts: Tensor
    lengths: Tensor
    table: Tensor  # [n, pages]


class Program(Protocol):
    """Prepared ops. They know no gradients, and many threads may run them at once."""

    def run(self, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        """Fills the outputs.

        That of a segment may also be [B, heads, T, head_dim]. Any but the first may then be a cache
        with more tokens, whose last T are filled.
        """
