"""Seeded ops with gradients, and their check against autograd on the float64 oracle."""

import itertools
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

import contract
from expert_problems import SMALLEST_BACKWARD
from nf4fuse import alibi_slopes, backends
from nf4fuse.backends import program
from nf4fuse.backends.projection import LoRA, Norm, qkv_segments, whole_segment
from nf4fuse.ops.stepwise import FlatKeys, Stepwise
from nf4fuse.ops.stepwise.run import key_names
from problems import ACTIVATIONS, DTYPES, Named, random_weight

SEED = 2**31 - 5


def kept(tokens, K, rate):
    """The mask of backends/dropout.py for SEED, in NumPy's own wrapping integers."""

    def scramble(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    rows, columns = (np.arange(n, dtype=np.uint32) * np.uint32(0x9E3779B9) for n in (tokens, K))
    draws = scramble(scramble(rows + np.uint32(SEED))[:, None] + columns)
    return torch.from_numpy((draws >> 8) >= round(rate * 2**24))


class _Case(Named):
    """`make` gives the leaves by name. `ours` and `oracle` compute the outputs from them."""

    def run(self, backend, device="cpu", create_graph=False):
        """The outputs, and then the gradients of all leaves."""
        torch.manual_seed(0)
        leaves, constants = self.make()
        leaves = {name: leaf.to(device).requires_grad_() for name, leaf in leaves.items()}
        seed = torch.tensor([SEED], dtype=torch.int32, device=device)
        with mock.patch("torch.randint", return_value=seed):
            outs = self.ours(leaves, constants, backends.choose(backend, leaves["x"]))
        return [*outs, *contract.gradients(outs, list(leaves.values()), create_graph)]

    def unfused(self, dtype):
        torch.manual_seed(0)
        leaves, constants = self.make()
        leaves = {name: leaf.to(dtype).requires_grad_() for name, leaf in leaves.items()}
        outs = self.oracle(leaves, constants, dtype)
        return [*outs, *contract.gradients(outs, list(leaves.values()))]

    def check(self, backend, device="cpu", create_graph=False):
        unfused = {dtype: self.unfused(dtype) for dtype in {self.dtype, torch.float64}}
        for i, actual in enumerate(self.run(backend, device, create_graph)):
            actual = self.rows_of(actual.detach().to(self.dtype))
            contract.assert_accurate(actual, lambda dtype, i=i: self.rows_of(unfused[dtype][i]))

    def rows_of(self, values):
        """A row of a few numbers, as a LoRA's gradient has, may cancel to nothing."""
        return values if values.ndim == 3 and values.shape[2] > 1 else values.flatten()


@dataclass(frozen=True)
class Projected(_Case):
    tokens: int = 5
    K: int = 64
    dtype: torch.dtype = torch.float32
    N: int = 40  # or with a layout, the size of a head
    blocksize: int = 64
    nested: bool = False
    batch: int = 1
    prologue: str | None = None  # "rms", "gemma", "layer", or an activation
    gated: bool = False
    residual: bool = False
    ranks: tuple[int, ...] = ()
    dropout: float = 0.0
    bias: bool = False
    dense: bool = False
    layout: str | None = None  # of Q, K and V: "triple", "concat" or "grouped"
    rotary: str | None = None  # "halves", "interleaved" or "partial"
    head_norm: str | None = None  # "rms", "layer" or "all"
    clip: float | None = None
    trains_norm: bool = False

    def make(self):
        def floats(*shape):
            return torch.randn(shape).to(self.dtype)

        B, T, K, N = self.batch, self.tokens, self.K, self.N
        rows = {None: [N], "triple": [4 * N, 2 * N, 2 * N]}.get(self.layout, [8 * N])
        leaves = {"x": floats(B, T, K) + 0.5}
        leaves |= {"gate": 2 * floats(B, T, K)} if self.gated else {}
        leaves |= {"residual": floats(B, T, N)} if self.residual else {}
        constants = {"weights": [random_weight(n, K, self.blocksize, self.nested) for n in rows]}
        for w, n in enumerate(rows):
            leaves |= {f"bias {w}": floats(n)} if self.bias else {}
            leaves |= {f"dense {w}": floats(n, K) / K**0.5} if self.dense else {}
            for j, rank in enumerate(self.ranks):
                leaves[f"down {w} {j}"] = floats(rank, K) / K**0.5
                leaves[f"up {w} {j}"] = floats(n, rank) / rank**0.5
        (leaves if self.trains_norm else constants)["norm"] = 1 + floats(K) / 4
        widths = [4 * N, 2 * N] if self.head_norm == "all" else [N, N]
        constants["head norms"] = [1 + floats(width) / 4 for width in widths]
        angles = 7 * torch.randn(B, T, N // (4 if self.rotary == "partial" else 2))
        constants["tables"] = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        return leaves, constants

    def ours(self, leaves, constants, backend):
        x = leaves["x"]
        weights = [
            leaves.get(f"dense {w}", each.to(x.device))
            for w, each in enumerate(constants["weights"])
        ]
        biases = [leaves.get(f"bias {w}") for w in range(len(weights))]
        segments = self._segments(weights, biases)
        loras = [
            tuple(
                LoRA(leaves[f"down {w} {j}"], leaves[f"up {w} {j}"], 0.5, self.dropout)
                for j in range(len(self.ranks))
            )
            for w in range(len(weights))
        ]
        segments = tuple(
            segment._replace(
                loras=loras[i % len(loras)],
                clip=self.clip,
                norm=self._head_norm(constants, i, x.device),
            )
            for i, segment in enumerate(segments)
        )
        op = program.Projection(
            "x",
            segments,
            outs=tuple("qkv"[: len(segments)]),
            norm=_norm(self.prologue, (leaves | constants)["norm"].to(x.device)),
            activation=self.prologue if self.prologue in ACTIVATIONS else None,
            gate="gate" if self.gated else None,
            residual="residual" if self.residual else None,
            rotary=self.rotary and program.Angles("cos", "sin", self.rotary == "interleaved"),
        )
        cos, sin = (table.to(x.device) for table in constants["tables"])
        values = Stepwise(backend, x).run([op], leaves | {"cos": cos, "sin": sin})
        return [values[name] for name in op.outs]

    def oracle(self, leaves, constants, dtype):
        x = contract.normalise(leaves["x"], _norm(self.prologue, (leaves | constants)["norm"]))
        if activation := ACTIVATIONS.get(self.prologue):
            x = x * activation(leaves["gate"]) if self.gated else activation(x)
        mask = kept(self.batch * self.tokens, self.K, self.dropout).view(x.shape)
        products = []
        for w, weight in enumerate(constants["weights"]):
            y = x @ leaves.get(f"dense {w}", contract.decode(weight).to(dtype)).T
            for j in range(len(self.ranks)):
                low = (x * mask / (1 - self.dropout)) @ leaves[f"down {w} {j}"].T
                y = y + 0.5 * low @ leaves[f"up {w} {j}"].T
            products.append(y + leaves.get(f"bias {w}", 0))
        if self.layout is None:
            return [products[0] + leaves.get("residual", 0)]
        if self.layout == "grouped":  # each of the two groups has two queries, a key and a value
            parts = products[0].unflatten(2, (2, -1)).split([2 * self.N, self.N, self.N], 3)
            products = [part.flatten(2) for part in parts]
        outs = []
        for i, y in enumerate(
            torch.cat(products, 2).split([4 * self.N, 2 * self.N, 2 * self.N], 2)
        ):
            y = y.unflatten(2, (-1, self.N)).transpose(1, 2)
            y = y.clamp(-self.clip, self.clip) if self.clip else y
            y = contract.normalise(y, self._head_norm(constants, i, "cpu"))
            if self.rotary and i < 2:
                y = contract.rotate(y, *constants["tables"], self.rotary == "interleaved")
            outs.append(y.transpose(1, 2).flatten(2))
        return outs

    def _segments(self, weights, biases):
        if self.layout is None:
            return [whole_segment(weights[0], biases[0])]
        return qkv_segments(weights, biases, 4, 2, self.N, self.layout, bool(self.rotary))

    def _head_norm(self, constants, index, device):
        return (
            _norm(self.head_norm, constants["head norms"][index].to(device)) if index < 2 else None
        )


def _norm(kind, weight):
    if kind not in ("rms", "all", "gemma", "layer"):
        return None
    bias = weight.detach().flip(0) if kind == "layer" else None
    return Norm(weight, bias, 1e-5, float(kind == "gemma"), kind == "layer")


@dataclass(frozen=True)
class Normalized(_Case):
    K: int = 70
    dtype: torch.dtype = torch.float32
    kind: str = "rms"

    def make(self):
        x, residual = (1 + torch.randn(2, 2, 3, self.K)).to(self.dtype)
        return {"x": x, "residual": residual}, 1 + torch.randn(self.K).to(self.dtype) / 4

    def ours(self, leaves, weight, backend):
        op = program.Normalize(
            "x", "y", _norm(self.kind, weight.to(leaves["x"].device)), "residual"
        )
        return [Stepwise(backend, leaves["x"]).run([op], leaves)["y"]]

    def oracle(self, leaves, weight, dtype):
        return [contract.normalise(leaves["x"], _norm(self.kind, weight)) + leaves["residual"]]


@dataclass(frozen=True)
class FlatAttention(_Case):
    # Each sequence's own tokens, and how many it shares with the one before it.
    runs: tuple[tuple[int, int], ...] = ((5, 0),)
    dtype: torch.dtype = torch.float32
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    alibi: str | None = None  # "slopes" or "bias"
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False

    def make(self):
        starts = [0, *itertools.accumulate(own for own, _ in self.runs)]
        rows = [np.zeros(0, int)]
        for start, (own, shared) in zip(starts, self.runs, strict=False):
            rows.append(np.concatenate([rows[-1][:shared], start + np.arange(own)]))
        q = torch.randn(1, starts[-1], self.heads * self.head_dim).to(self.dtype)
        k, v = torch.randn(2, 1, starts[-1], self.kv_heads * self.head_dim).to(self.dtype)
        bias = torch.randn(self.heads, max(map(len, rows))) if self.alibi == "bias" else None
        slopes = alibi_slopes(self.heads) if self.alibi == "slopes" else None
        sinks = torch.linspace(3, -1, self.heads) if self.sinks else None
        return {"x": q, "k": k, "v": v}, (rows[1:], starts, slopes, bias, sinks)

    def ours(self, leaves, constants, backend):
        rows, starts, *terms = constants
        device = leaves["x"].device
        terms = [each if each is None else each.to(device) for each in terms]
        state = program.PagedState("keys", self.kv_heads, self.head_dim, self.window)
        settings = self.head_dim**-0.5, self.window, self.softcap, *terms
        op = program.Attention("x", "y", self.heads, state, *settings)
        stepwise = Stepwise(backend, leaves["x"], keys=FlatKeys(rows, starts, device))
        values = dict(zip(("x", *key_names(op)), leaves.values(), strict=True))
        return [stepwise.run([op], values)["y"]]

    def oracle(self, leaves, constants, dtype):
        rows, starts, slopes, bias, sinks = constants
        q, k, v = (x.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for x in leaves.values())
        options = {"alibi_slopes": slopes, "softcap": self.softcap, "window": self.window or 2**40}
        parts = []
        for keys, (start, end) in zip(rows, itertools.pairwise(starts), strict=True):
            own = None if bias is None else bias[:, None, : len(keys)]
            tensors = q[:, :, start:end], k[:, :, keys], v[:, :, keys]
            parts.append(contract.attention(*tensors, dtype, bias=own, sinks=sinks, **options))
        return [torch.cat(parts, 2).transpose(1, 2).flatten(2)]

    def rows_of(self, values):
        return values.flatten()  # the first query of a sequence has a gradient of exactly 0


_FP32, _BF16, _FP16 = DTYPES
_ATTENTION = {"paged_kernel", "query_grads_kernel", "key_grads_kernel"}
_PRODUCT = {"few_kernel", "dequantize_kernel"}
# Each backward kernel of Triton's in each of its tile sizes, with all that the case launches.
EVERY_BACKWARD_KERNEL = {
    Projected(3, 96, _BF16, prologue="layer", ranks=(4,), dropout=0.3): _PRODUCT
    | {"prepare_kernel", "drop_kernel", "norm_backward_kernel"},
    # A row with fewer values than threads, which several warps then hold.
    Projected(3, 64, _BF16, ranks=(4,), dropout=0.3): _PRODUCT | {"drop_kernel"},
    Projected(2, 128, _FP16, prologue="silu", gated=True): _PRODUCT
    | {"prepare_kernel", "activation_backward_kernel"},
    Projected(2, 64, _BF16, N=16, layout="triple", rotary="halves", head_norm="rms"): _PRODUCT
    | {"finish_kernel", "rotary_backward_kernel", "norm_backward_kernel"},
    FlatAttention(((40, 0), (35, 9)), _BF16, 2, 1, 128, window=50, softcap=3.0): _ATTENTION,
    FlatAttention(((70, 0), (3, 66)), _FP16, 1, 1, 40, alibi="bias", sinks=True): _ATTENTION,
    FlatAttention(((35, 0),), _BF16, 1, 1, 256): _ATTENTION,
    FlatAttention(((17, 0),), _FP16, 1, 1, 512): _ATTENTION,
    FlatAttention(((18, 0), (2, 0)), _FP32, 2, 1, 16, alibi="slopes"): _ATTENTION,
    SMALLEST_BACKWARD: {"few_kernel"}
    | {"route_kernel", "sort_kernel", "combine_kernel", "dense_kernel"}
    | {"transposed_kernel", "factor_kernel"},
}
