"""Seeded inputs for the ops, described by a few numbers, and their check against the contract."""

import functools
from dataclasses import dataclass, fields

import torch

import contract
from nf4fuse import NF4Weight, alibi_slopes, attention, backends, fused_qkv, linear
from nf4fuse.backends import program
from nf4fuse.backends.experts import Stack
from nf4fuse.backends.projection import LoRA, Norm, qkv_segments, whole_segment
from nf4fuse.nf4 import NestedScales
from nf4fuse.ops.autograd import project
from nf4fuse.ops.experts import project_experts
from nf4fuse.ops.projection import describe_rotary, describe_segments

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def random_weight(N, K, blocksize=64, nested=False, size=1.0):
    """Rows and blocks differ in size, so that a scale from the wrong place shows."""
    values = torch.randn(N, K) * (0.5 + torch.rand(N, 1)) * size / K**0.5
    weight = NF4Weight.quantize(values, blocksize)
    if not nested:
        return weight
    mean, blocks = weight.absmax.mean(), len(weight.absmax)
    groups = mean * (0.5 + torch.rand(-(-blocks // 256)))
    scales = NestedScales(groups, torch.rand(256) - 0.5, mean)
    codes = torch.randint(256, (blocks,), dtype=torch.uint8)
    return NF4Weight(weight.packed, codes, (N, K), blocksize, _nested=scales)


def to(device, value):
    if isinstance(value, (list, tuple)):
        return [to(device, item) for item in value]
    return value.to(device) if hasattr(value, "to") else value


class Named:
    def __str__(self):
        changed = [f for f in fields(self) if getattr(self, f.name) != f.default]
        return ",".join(f"{f.name}={getattr(self, f.name)}" for f in changed).replace("torch.", "")


@dataclass(frozen=True)
class Problem(Named):
    tokens: int = 3
    K: int = 128
    dtype: torch.dtype = torch.float32
    blocksize: int = 64
    nested: bool = False
    bias: bool = False

    def weight_and_bias(self, N):
        bias = torch.randn(N).to(self.dtype) if self.bias else None
        return random_weight(N, self.K, self.blocksize, self.nested), bias


@dataclass(frozen=True)
class Linear(Problem):
    N: int = 40

    def inputs(self):
        torch.manual_seed(0)
        return torch.randn(self.tokens, self.K).to(self.dtype), *self.weight_and_bias(self.N)

    def run(self, backend, device="cpu"):
        return linear(*to(device, self.inputs()), backend=backend)

    def check(self, backend, device="cpu"):
        x, weight, bias = self.inputs()
        y = self.run(backend, device)
        assert y.dtype is self.dtype
        contract.assert_accurate(y, lambda dtype: contract.linear(x, weight, bias, dtype))


def run_ops(ops, inputs, shapes, backend="cpu", device="cpu"):
    """Runs a program twice, so that Triton replays it. Gives its outputs, which start as NaN."""
    like = next(x for x in inputs.values() if x.is_floating_point()).to(device)
    prepared = backends.choose(backend, like).prepare(ops, list(inputs), list(shapes))
    for _ in range(1 if backend == "cpu" else 2):
        outputs = tuple(like.new_full(shape, torch.nan) for shape in shapes.values())
        prepared.run(tuple(x.to(device, copy=backend != "cpu") for x in inputs.values()), outputs)
    return outputs


def dense_linear(x, weight, bias=None):
    op = program.Projection("x", (whole_segment(weight, bias),), ("y",))
    return run_ops([op], {"x": x}, {"y": (*x.shape[:2], len(weight))})[0]


ACTIVATIONS = {
    "silu": torch.nn.SiLU(),
    "gelu": torch.nn.GELU(),
    "gelu_tanh": torch.nn.GELU("tanh"),
    "sigmoid": torch.nn.Sigmoid(),
}


@dataclass(frozen=True)
class Prepared(Linear):
    """A projection with the steps that only a program has."""

    norm: str | None = None  # "rms", "gemma" or "layer"
    activation: str | None = None
    gated: bool = False
    ranks: tuple[int, ...] = ()  # of its LoRAs
    dense: bool = False
    residual: bool = False

    def parts(self, device="cpu"):
        """The op, and its inputs by name."""
        x, weight, bias = to(device, self.inputs())
        scale, shift = torch.randn(2, 2 * self.K).to(device, self.dtype)[:, ::2]
        layer = self.norm == "layer"
        norm = self.norm and Norm(scale, shift if layer else None, 0.1, self.norm == "gemma", layer)
        matrices = [
            (torch.randn(r, self.K) / self.K**0.5, torch.randn(self.N, r)) for r in self.ranks
        ]
        loras = tuple(LoRA(*to(device, pair), 0.5) for pair in matrices)
        segment = whole_segment(weight.dequantize(self.dtype) if self.dense else weight, bias)
        inputs = {"x": x[None].cpu() + layer}
        if self.gated:
            inputs["gate"] = 3 * torch.randn(1, self.K, self.tokens).to(self.dtype).mT
            inputs["gate"][..., :3] = torch.tensor([-100.0, 0.0, -0.0])
        if self.residual:
            inputs["residual"] = torch.randn(1, self.tokens, self.N).to(self.dtype)
        names = [name if name in inputs else None for name in ("gate", "residual")]
        segments = (segment._replace(loras=loras),)
        return program.Projection("x", segments, ("y",), norm, self.activation, *names), inputs

    def run(self, backend, device="cpu", parts=None):
        op, inputs = parts or self.parts(device)
        return run_ops([op], inputs, {"y": (1, self.tokens, self.N)}, backend, device)[0]

    def check(self, backend, device="cpu"):
        op, inputs = self.parts()
        (segment,) = op.segments

        def unfused(dtype):
            x = contract.normalise(inputs["x"].to(dtype), op.norm)
            if self.activation:
                activated = ACTIVATIONS[self.activation](inputs.get("gate", x).to(dtype))
                x = x * activated if self.gated else activated
            if self.dense:
                y = x @ segment.weight.to(dtype).T + (segment.bias.to(dtype) if self.bias else 0)
            else:
                y = contract.linear(x, segment.weight, segment.bias, dtype)
            for down, up, scale, *_ in segment.loras:
                y = y + (x.double() @ down.double().T @ up.double().T * scale).to(dtype)
            return y + inputs["residual"].to(dtype) if self.residual else y

        contract.assert_accurate(self.run(backend, device), unfused)


@dataclass(frozen=True)
class Gated(Linear):
    """An MLP. Triton applies its gate in the epilogue of the first product."""

    activation: str = "silu"
    merged: bool = False  # one weight has the gate and the values
    rank: int = 0  # of a LoRA on the gate
    up_blocksize: int | None = None

    def check(self, backend, device="cpu"):
        x, gate, gate_bias = self.inputs()
        up, up_bias = (
            random_weight(self.N, self.K, self.up_blocksize or self.blocksize, self.nested),
            None,
        )
        norm = Norm(torch.randn(self.K).to(self.dtype), None, 0.1)
        down, lora = (
            torch.randn(8, self.N).to(self.dtype),
            torch.randn(self.rank, self.K + self.N) / 8,
        )
        matrices = lora[:, : self.K].contiguous(), lora[:, self.K :].T.contiguous()
        if self.merged:
            gate, gate_bias = self.weight_and_bias(2 * self.N)
        first = whole_segment(*to(device, (gate, gate_bias)))._replace(head_dim=self.N)
        first = first._replace(loras=(LoRA(*to(device, matrices), 1.0),) if self.rank else ())
        second = (
            first._replace(first_row=self.N)
            if self.merged
            else whole_segment(up.to(device), up_bias)
        )
        last = (whole_segment(down.to(device), None),)
        ops = [
            program.Projection("x", (first, second), ("gate", "up"), Norm(*to(device, norm))),
            program.Projection("up", last, ("y",), activation=self.activation, gate="gate"),
        ]

        def unfused(dtype):
            normed = contract.normalise(x.to(dtype), norm)
            y = contract.linear(normed, gate, gate_bias, dtype)
            if self.rank:
                y = y + (normed.double() @ matrices[0].double().T @ matrices[1].double().T).to(
                    dtype
                )
            gates, ups = (
                y.chunk(2, 1) if self.merged else (y, contract.linear(normed, up, None, dtype))
            )
            return ACTIVATIONS[self.activation](gates) * ups @ down.to(dtype).T

        (y,) = run_ops(ops, {"x": x[None]}, {"y": (1, self.tokens, 8)}, backend, device)
        contract.assert_accurate(y[0], unfused)


@dataclass(frozen=True)
class Grouped(Linear):
    """The grouped product. Expert 1 gets no token, and unless top_k is 1, expert 0 gets all."""

    experts: int = 5
    top_k: int = 2

    def inputs(self):
        torch.manual_seed(0)
        weight = random_weight(self.experts * self.N, self.K, self.blocksize, self.nested)
        choices = self.logits().topk(self.top_k).indices.flip(1)
        return torch.randn(self.tokens, self.K).to(self.dtype), weight, choices

    def logits(self):
        logits = torch.rand(self.tokens, self.experts).argsort(1) / 4  # no two are equal
        logits[:, 0], logits[:, 1:2] = (self.experts / 4 if self.top_k > 1 else 0.625), -1
        return logits.to(self.dtype)

    def run(self, backend, device="cpu", inputs=None):
        x, weight, choices = to(device, inputs or self.inputs())
        return project_experts(x, Stack(weight, self.experts), choices, backend)

    def unfused(self, x, weight, choices, dtype):
        weights = contract.decode(weight).to(dtype).unflatten(0, (self.experts, -1))[choices]
        return (weights @ x.cpu().to(dtype).view(len(x), -1, weight.shape[1], 1))[..., 0]

    def check(self, backend, device="cpu"):
        contract.assert_accurate(
            self.run(backend, device), functools.partial(self.unfused, *self.inputs())
        )


@dataclass(frozen=True)
class Mixed(Grouped):
    """A mixture of experts, each with N hidden values."""

    activation: str = "silu"
    renormalizes: bool = True
    dense: bool = False

    def parts(self, device="cpu"):
        """The op, its inputs by name, and its two weights."""
        torch.manual_seed(0)
        shapes = (self.experts * 2 * self.N, self.K), (self.experts * self.K, self.N)
        weights = [random_weight(*shape, self.blocksize, self.nested) for shape in shapes]
        held = [weight.dequantize(self.dtype) if self.dense else weight for weight in weights]
        stacks = [Stack(weight, self.experts) for weight in to(device, held)]
        x, residual = torch.randn(2, 1, self.tokens, self.K).to(self.dtype)
        inputs = {"x": x, "logits": self.logits()[None], "residual": residual / 8}
        settings = self.activation, self.top_k, self.renormalizes
        return program.Mixture(*inputs, "y", *stacks, *settings), inputs, weights

    def run(self, backend, device="cpu", parts=None):
        op, inputs, _ = parts or self.parts(device)
        return run_ops([op], inputs, {"y": inputs["x"].shape}, backend, device)[0]

    def check(self, backend, device="cpu"):
        _, inputs, (gate_up, down) = parts = self.parts(device)

        def unfused(dtype):
            x, logits, residual = (value[0].to(dtype) for value in inputs.values())
            weights, choices = logits.softmax(1).topk(self.top_k)
            weights = weights / weights.sum(1, keepdim=True) if self.renormalizes else weights
            gate, up = self.unfused(x, gate_up, choices, dtype).chunk(2, 2)
            results = self.unfused(ACTIVATIONS[self.activation](gate) * up, down, choices, dtype)
            return residual + (results * weights[..., None]).sum(1)

        contract.assert_accurate(self.run(backend, device, parts)[0], unfused)


@dataclass(frozen=True)
class Paged(Named):
    """A flat batch: keys and values go from a projection to their pages, and attention reads those.

    All that no query may see is NaN, and the pages behind a window have been given back.
    """

    runs: tuple[tuple[int, int], ...] = ((1, 130), (5, 5), (0, 0))  # (tokens, length)
    dtype: torch.dtype = torch.float32
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    window: int | None = None
    softcap: float | None = None
    alibi: str | None = None  # "slopes" or "bias"
    width: int = 3  # of the page table
    padding: int = 1  # tokens of no sequence
    sinks: bool = False

    def parts(self, device="cpu"):
        """The ops, their inputs by name, and each sequence's keys and values before the step."""
        torch.manual_seed(0)
        H, G, D, count = self.heads, self.kv_heads, self.head_dim, len(self.runs)
        table = torch.randperm(count * self.width, dtype=torch.int32).view(count, -1)
        pool = torch.full((table.numel(), 2, G, 128, D), torch.nan, dtype=self.dtype)
        slots, pasts = [], []
        for (tokens, length), pages in zip(self.runs, table, strict=True):
            first = max(0, length - tokens + 1 - (self.window or length + 1))
            at = torch.arange(length)
            old, new = at[first : length - tokens], at[length - tokens :]
            pasts.append(torch.randn(length - tokens, 2, G, D).to(self.dtype))
            pool[pages[old // 128], :, :, old % 128] = pasts[-1][old]
            slots += (pages[new // 128] * 128 + new % 128).tolist()
            pages[: first // 128] = pages[-(-length // 128) :] = -1
        cache = program.Pages(*pool.to(device).unbind(1), 1)
        weight = random_weight((H + 2 * G) * D, 64).to(device)
        segments = tuple(qkv_segments([weight], [None], H, G, D, "grouped", False))
        slopes = alibi_slopes(H).to(device) if self.alibi == "slopes" else None
        bias = (
            torch.randn(H, 128 * self.width).to(device, self.dtype)
            if self.alibi == "bias"
            else None
        )
        sinks = torch.linspace(6, -2, H).to(device, self.dtype) if self.sinks else None
        terms = self.window, self.softcap, slopes, bias, sinks
        ops = [
            program.Projection("x", segments, ("q",), cache=cache),
            program.Attention("q", "y", H, cache, 0.3, *terms),
        ]
        slots = torch.tensor(slots + [-1] * self.padding, dtype=torch.int32)
        tokens, lengths = torch.tensor([(0, 0), *self.runs], dtype=torch.int32).T
        inputs = {"x": torch.randn(1, len(slots), 64).to(self.dtype)}
        inputs |= {"starts": tokens.cumsum(0).int(), "lengths": lengths[1:].contiguous()}
        # The layer reads the second table.
        inputs |= {
            "tables": torch.stack([table * 0, table]),
            "slots": torch.stack([slots * 0, slots]),
        }
        return ops, inputs, pasts

    def run(self, backend, device="cpu", parts=None):
        ops, inputs, _ = parts or self.parts(device)
        shape = 1, inputs["x"].shape[1], self.heads * self.head_dim
        return run_ops(ops, inputs, {"y": shape}, backend, device)[0]

    def check(self, backend, device="cpu"):
        (projection, op), inputs, pasts = parts = self.parts(device)
        out, starts = self.run(backend, device, parts), inputs["starts"].tolist()
        heads = {"num_heads": self.heads, "num_kv_heads": self.kv_heads, "layout": "grouped"}
        weight = projection.segments[0].weight
        qkv = to("cpu", fused_qkv(inputs["x"].to(device), weight, backend=backend, **heads))
        for (tokens, length), start, past in zip(self.runs, starts, pasts, strict=False):
            if tokens:
                q, *new = (x[:, :, start : start + tokens] for x in qkv)
                k, v = (
                    torch.cat(pair, 2)
                    for pair in zip(past.permute(1, 2, 0, 3)[:, None], new, strict=True)
                )
                options = {"scale": 0.3, "window": self.window, "softcap": self.softcap}
                options["alibi_slopes"] = to("cpu", op.slopes)
                options["sinks"] = op.sinks
                options["bias"] = None if op.bias is None else op.bias[:, None, :length].cpu()
                found = (
                    out[:, start : start + tokens].unflatten(2, (self.heads, -1)).transpose(1, 2)
                )
                options = {name: value for name, value in options.items() if value is not None}
                expected = functools.partial(contract.attention, q, k, v, **options)
                contract.assert_accurate(found, expected)


@dataclass(frozen=True)
class QKV(Problem):
    batch: int = 1
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    layout: str = "triple"
    rotary: str | None = "half"  # or "interleaved"
    rotary_dim: int | None = None
    shared_tables: bool = False  # one row of cos and sin for the whole batch

    def inputs(self):
        """x, the weight, and the keyword arguments of fused_qkv."""
        torch.manual_seed(0)
        x = torch.randn(self.batch, self.tokens, self.K).to(self.dtype)
        rows = [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]
        options = {"num_heads": self.heads, "num_kv_heads": self.kv_heads}
        if self.layout == "triple":
            weight, options["bias"] = zip(*map(self.weight_and_bias, rows), strict=True)
        else:
            weight, options["bias"] = self.weight_and_bias(sum(rows))
            options["layout"] = self.layout
        if self.rotary:
            pairs = (self.rotary_dim or self.head_dim) // 2
            angles = 7 * torch.rand(1 if self.shared_tables else self.batch, self.tokens, pairs)
            options |= {"cos": angles.cos().to(self.dtype), "sin": angles.sin().to(self.dtype)}
            options |= {"rotary_dim": self.rotary_dim, "interleaved": self.rotary != "half"}
        return x, weight, options

    def run(self, backend, device="cpu"):
        return run_qkv(*self.inputs(), backend, device)

    def check(self, backend, device="cpu"):
        check_qkv(*self.inputs(), backend, device)


@dataclass(frozen=True)
class Epilogue(QKV):
    """With the steps that only the layers ask for."""

    addends: str = ""  # which of "qkv" have one; for a single weight, any letter
    clip: float | None = None
    norm: str | None = None  # "rms", "gemma", "layer", or "mixed": one kind for q, another for k
    all_heads: bool = False  # the norms are over those together

    def inputs(self):
        x, weight, options = super().inputs()
        weights = weight if self.layout == "triple" else [weight] * 3
        addends = [torch.randn(*x.shape[:2], w.shape[0]) for w in weights]
        if self.layout == "triple":
            addends = [
                a if n in self.addends else None for a, n in zip(addends, "qkv", strict=True)
            ]
        else:
            addends = [addends[0] if self.addends else None] * 3
        heads = (self.heads, self.kv_heads, 1) if self.all_heads else (1, 1, 1)
        norms = list(map(self._norm, ("rms", "layer", None), heads))
        return x, weight, options | {"addends": addends, "clip": self.clip, "norms": norms}

    def _norm(self, mixed, heads):
        kind = mixed if self.norm == "mixed" else mixed and self.norm
        weight, bias = torch.randn(2, heads * self.head_dim).to(self.dtype)
        layer, offset = kind == "layer", float(kind == "gemma")
        return kind and Norm(weight, bias if layer else None, 0.1, offset, layer)


def run_qkv(x, weight, options, backend, device="cpu", outs=()):
    options = {name: to(device, value) for name, value in options.items()}
    x, weight, get = x.to(device), to(device, weight), options.get
    if "addends" not in options:
        return fused_qkv(x, weight, backend=backend, **options)
    heads = options["num_heads"], options["num_kv_heads"], get("layout", "concat")
    segments = describe_segments(x, weight, options["bias"], *heads, "cos" in options)
    segments = [
        segment._replace(addend=addend, clip=options["clip"], norm=norm and Norm(*norm))
        for segment, addend, norm in zip(segments, get("addends"), get("norms"), strict=True)
    ]
    tables = get("cos"), get("sin"), get("rotary_dim"), get("interleaved")
    return project(x, segments, describe_rotary(x, segments[0].head_dim, *tables), backend, outs)


def check_qkv(x, weight, options, backend, device="cpu"):
    for i, out in enumerate(run_qkv(x, weight, options, backend, device)):
        assert out.dtype is x.dtype
        contract.assert_accurate(
            by_token(out), lambda dtype, i=i: by_token(unfused_qkv(x, weight, options, dtype)[i])
        )


def by_token(heads):
    return heads.transpose(1, 2).flatten(2)


def unfused_qkv(x, weight, options, dtype):
    H, G, bias = options["num_heads"], options["num_kv_heads"], options.get("bias")
    weights, biases = ([weight], [bias]) if isinstance(weight, NF4Weight) else (weight, bias)
    parts = [
        contract.linear(x, w, b, dtype) for w, b in zip(weights, biases or [None] * 3, strict=True)
    ]
    addends = zip(parts, options.get("addends", [None] * 3), strict=False)
    y = torch.cat([part if a is None else part + a.to(dtype) for part, a in addends], -1)
    if options.get("clip"):
        y = y.clamp(-options["clip"], options["clip"])
    y = y.unflatten(-1, (H + 2 * G, -1)).transpose(1, 2)
    if options.get("layout") == "grouped":
        groups = y.unflatten(1, (G, H // G + 2))
        q, k, v = groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]
    else:
        q, k, v = y.split([H, G, G], 1)
    if "norms" in options:
        q, k = map(contract.normalise, (q, k), options["norms"])
    if "cos" in options:
        tables = options["cos"], options["sin"], options.get("interleaved", False)
        q, k = contract.rotate(q, *tables), contract.rotate(k, *tables)
    return q, k, v


@dataclass(frozen=True)
class Attention(Named):
    tokens: int = 5
    keys: int | None = None  # by default, the tokens
    dtype: torch.dtype = torch.float32
    batch: int = 1
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    mask: str | None = None  # "padding" or "random"
    bias: str | None = None  # "keys" or "full"
    alibi: bool = False
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    garbage: bool = False  # the padding's values are NaN
    spare: int = 0  # keys past kv_length, which hold NaN

    def inputs(self):
        """q, k, v and the keyword arguments of attention."""
        torch.manual_seed(0)
        B, H, T, length = self.batch, self.heads, self.tokens, self.keys or self.tokens
        S = length + self.spare
        q = (2 * torch.randn(B, T, H, self.head_dim)).to(self.dtype).transpose(1, 2)
        k, v = torch.randn(2, B, self.kv_heads, S, self.head_dim).to(self.dtype)
        k[:, :, length:] = v[:, :, length:] = torch.nan
        options = {"causal": self.causal, "window": self.window, "softcap": self.softcap}
        if self.mask == "padding":
            options["mask"] = torch.arange(S) >= torch.randint(length, (B, 1, 1, 1))
            if self.garbage:
                v.masked_fill_(~options["mask"].mT, torch.nan)
        elif self.mask:
            options["mask"] = torch.rand(B, H, T, S) < 0.6
        if self.bias:
            options["bias"] = torch.randn((H, 1, S) if self.bias == "keys" else (B, H, T, S))
        options["alibi_slopes"] = alibi_slopes(H) if self.alibi else None
        options["kv_length"] = length if self.spare else None
        return q, k, v, {name: value for name, value in options.items() if value is not None}

    def run(self, backend, device="cpu"):
        return run_attention(*self.inputs(), backend, device)

    def check(self, backend, device="cpu"):
        check_attention(*self.inputs(), backend, device)


def run_attention(q, k, v, options, backend, device="cpu"):
    options = {name: to(device, value) for name, value in options.items()}
    return attention(*to(device, (q, k, v)), backend=backend, **options)


def check_attention(q, k, v, options, backend, device="cpu"):
    out = run_attention(q, k, v, options, backend, device)
    assert out.dtype is q.dtype
    contract.assert_accurate(out, lambda dtype: contract.attention(q, k, v, dtype, **options))


_FP32, _BF16, _FP16 = DTYPES
_FEW, _MANY, _RAGGED = {"few_kernel"}, {"many_kernel"}, {"ragged_kernel"}
_SCRATCH = {"dequantize_kernel", "finish_kernel"}
_FINISH, _ATTEND = {"finish_kernel"}, {"attention_kernel"}
_PREPARE, _PAGED, _MERGE = {"prepare_kernel"}, {"paged_kernel"}, {"merge_kernel"}
_DECODE, _SORT = _ATTEND | _MERGE, {"sort_kernel"}
_ROUTE = _SORT | {"route_kernel", "combine_kernel"}
# Each Triton kernel in each of its tile sizes, with the kernels that the problem launches.
EVERY_KERNEL = {
    QKV(1, 2048, _BF16): _FEW,
    QKV(1, 3072, _FP16, nested=True, batch=3, rotary="interleaved", layout="grouped"): _FEW,
    QKV(5, 576, _FP16, nested=True, bias=True, layout="concat"): _FEW,
    QKV(8, 1536, _BF16, nested=True, batch=2, heads=2, kv_heads=1, head_dim=32): _FEW,
    QKV(20, 288, _BF16, bias=True, head_dim=10, rotary_dim=4): _FEW,
    Linear(2, 1088, _BF16, blocksize=256, bias=True, N=17): _FEW | _FINISH,
    Linear(4, 1024, _FP16, blocksize=32): _FEW,
    QKV(3, 320, _FP32, nested=True, bias=True): _FEW,
    QKV(35, 384, _BF16, nested=True, bias=True, batch=2, heads=2, kv_heads=1): _MANY,
    Linear(33, 160, _FP16, N=70): _MANY,
    Linear(33, 1152, _BF16, bias=True, N=9): _MANY | _FINISH,
    Prepared(1, 1088, _FP16, N=64, norm="rms"): _FEW,
    Prepared(1, 2048, _BF16, N=16, norm="layer", residual=True): _FEW | _FINISH,
    Gated(1, 256, _BF16, nested=True, bias=True, N=21): _FEW,
    Gated(33, 128, _FP16, merged=True, activation="gelu_tanh"): _MANY | _PREPARE,
    QKV(17, 128, _FP32, rotary="interleaved", heads=2, kv_heads=1): _MANY,
    QKV(3, 35, _BF16, nested=True, bias=True, head_dim=7, rotary_dim=6): _RAGGED,
    QKV(257, 64, _FP16, nested=True, bias=True, heads=2, kv_heads=1, head_dim=8): _SCRATCH,
    Linear(257, 35, _BF16, N=7): {"dequantize_kernel"},
    Epilogue(2, 256, _BF16, addends="qv", clip=1.0, norm="layer", head_dim=20): _FEW | _FINISH,
    Epilogue(33, 64, _FP16, addends="q", norm="gemma", layout="grouped", heads=2): _MANY | _FINISH,
    Prepared(2, 2112, _BF16, N=16, norm="rms"): _FEW | _PREPARE | _FINISH,
    Prepared(2, 256, _FP16, N=16, activation="silu", gated=True): _FEW | _PREPARE,
    Prepared(3, 96, _BF16, N=16, norm="layer", ranks=(4,), residual=True): _FEW | _PREPARE,
    Prepared(2, 96, _FP16, N=16, activation="gelu", dense=True, bias=True): _FINISH | _PREPARE,
    Grouped(3, 35, _BF16, N=9, experts=3): _RAGGED | _SORT,
    Grouped(70, 128, _FP16, nested=True, N=16, experts=3): _MANY | _SORT,
    Mixed(2, 64, _BF16, nested=True, N=32): _FEW | _ROUTE,
    Mixed(3, 40, _FP16, N=16, experts=3, dense=True, renormalizes=False): {"dense_kernel"} | _ROUTE,
    Paged(((1, 130), (1, 7)), _BF16, kv_heads=1, alibi="bias", width=4): _FEW | _PAGED | _MERGE,
    Paged(((20, 140), (1, 300)), _FP16, kv_heads=1, window=100, softcap=3.0): _FEW | _PAGED,
    Paged(((5, 131), (0, 0)), _FP32, heads=2, kv_heads=1, alibi="slopes"): _FEW | _PAGED | _MERGE,
    Paged(((9, 140),), _BF16, kv_heads=1, window=100, sinks=True): _FEW | _PAGED | _MERGE,
    Attention(1, 530, _BF16, kv_heads=1, head_dim=64, alibi=True, spare=3): _DECODE,
    Attention(
        1, 512, _FP16, heads=2, kv_heads=1, head_dim=128, mask="padding", garbage=True
    ): _DECODE,
    Attention(70, 140, _FP16, heads=2, kv_heads=1, head_dim=32, softcap=3.0): _ATTEND,
    Attention(20, 70, _BF16, heads=1, kv_heads=1, head_dim=80, bias="full", window=30): _ATTEND,
    Attention(17, 40, _BF16, heads=1, kv_heads=1, head_dim=256): _ATTEND,
    Attention(2, 40, _FP16, heads=1, kv_heads=1, head_dim=512): _DECODE,
    Attention(1, 40, _FP32, alibi=True, softcap=50.0): _DECODE,
    Attention(9, 20, _FP32, batch=2, kv_heads=1, head_dim=10, mask="random"): _ATTEND,
}
