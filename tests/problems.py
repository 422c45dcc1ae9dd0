"""Seeded inputs for the ops, described by a few numbers, and their check against the contract."""

from dataclasses import dataclass, fields

import torch

import contract
from nf4fuse import NF4Weight, fused_qkv, linear
from nf4fuse.nf4 import NestedScales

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


@dataclass(frozen=True)
class Problem:
    tokens: int = 3
    K: int = 128
    dtype: torch.dtype = torch.float32
    blocksize: int = 64
    nested: bool = False
    bias: bool = False

    def __str__(self):
        changed = [f for f in fields(self) if getattr(self, f.name) != f.default]
        return ",".join(f"{f.name}={getattr(self, f.name)}" for f in changed).replace("torch.", "")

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


def run_qkv(x, weight, options, backend, device="cpu"):
    options = {name: to(device, value) for name, value in options.items()}
    return fused_qkv(x.to(device), to(device, weight), backend=backend, **options)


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
    if isinstance(weight, NF4Weight):
        y = contract.linear(x, weight, bias, dtype)
    else:
        pairs = zip(weight, bias or [None] * 3, strict=True)
        y = torch.cat([contract.linear(x, *pair, dtype) for pair in pairs], -1)
    y = y.unflatten(-1, (H + 2 * G, -1)).transpose(1, 2)
    if options.get("layout") == "grouped":
        groups = y.unflatten(1, (G, H // G + 2))
        q, k, v = groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]
    else:
        q, k, v = y.split([H, G, G], 1)
    if "cos" in options:
        tables = options["cos"], options["sin"], options.get("interleaved", False)
        q, k = contract.rotate(q, *tables), contract.rotate(k, *tables)
    return q, k, v


_FP32, _BF16, _FP16 = DTYPES
_FEW, _MANY, _RAGGED = {"few_kernel"}, {"many_kernel"}, {"ragged_kernel"}
_SCRATCH = {"dequantize_kernel", "finish_kernel"}
# Each Triton kernel in each of its tile sizes, with the kernels that the problem launches.
EVERY_KERNEL = {
    QKV(1, 2048, _BF16): _FEW,
    QKV(1, 3072, _FP16, nested=True, batch=3, rotary="interleaved", layout="grouped"): _FEW,
    QKV(5, 576, _FP16, nested=True, bias=True, layout="concat"): _FEW,
    QKV(8, 1536, _BF16, nested=True, batch=2, heads=2, kv_heads=1, head_dim=32): _FEW,
    QKV(20, 288, _BF16, bias=True, head_dim=10, rotary_dim=4): _FEW,
    Linear(2, 1088, _BF16, blocksize=256, bias=True, N=17): _FEW,
    Linear(4, 1024, _FP16, blocksize=32): _FEW,
    QKV(3, 320, _FP32, nested=True, bias=True): _FEW,
    QKV(35, 384, _BF16, nested=True, bias=True, batch=2, heads=2, kv_heads=1): _MANY,
    Linear(33, 160, _FP16, N=70): _MANY,
    QKV(17, 128, _FP32, rotary="interleaved", heads=2, kv_heads=1): _MANY,
    QKV(3, 35, _BF16, nested=True, bias=True, head_dim=7, rotary_dim=6): _RAGGED,
    QKV(257, 64, _FP16, nested=True, bias=True, heads=2, kv_heads=1, head_dim=8): _SCRATCH,
    Linear(257, 35, _BF16, N=7): {"dequantize_kernel"},
}
