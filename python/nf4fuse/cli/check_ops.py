"""Small calls of every op, chosen to reach each kernel, and their distance from the reference."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.experts import Stack
from ..backends.program import Mixture
from ..layer import FusedAttention
from ..nf4 import NestedScales, NF4Weight
from ..ops import attention, fused_qkv, linear
from ..positions import alibi_slopes

# RMS difference over the result's RMS. In 16 bits, each side has rounded a few times.
LIMITS = {torch.float32: 5e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Case(NamedTuple):
    name: str
    run: Callable[..., Any]  # takes `backend`


@torch.no_grad()
def difference(case: Case, backend: str | None) -> float:
    """NaN if a result has one."""
    results = case.run(backend=backend), case.run(backend="reference")
    ours, exact = (torch.cat(r, 1) if isinstance(r, tuple) else r for r in results)
    return float((ours.float() - exact.float()).norm() / exact.float().norm())


def cases(device: torch.device, dtype: torch.dtype) -> Iterator[Case]:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, device=device).to(dtype)

    def weight(N: int, K: int, nested: bool = False) -> NF4Weight:
        return _weight(N, K, nested).to(device)

    for tokens, K, nested in (
        (1, 1024, False),
        (16, 576, True),
        (64, 256, True),
        (300, 128, False),
        (3, 35, False),
    ):
        name = f"linear, {tokens} x {K}{', nested scales' if nested else ''}"
        yield Case(
            name, functools.partial(linear, random(tokens, K), weight(96, K, nested), random(96))
        )
    yield Case("dequantize", functools.partial(_dequantize, weight(96, 576, True), random(1)))

    for tokens in (1, 70):
        stacks = Stack(weight(6 * 2 * 64, 128, True), 6), Stack(weight(6 * 128, 64), 6)
        mixture = Mixture("x", "logits", "x", "y", *stacks, "silu", 2, True)
        inputs = 4 * random(1, tokens, 128), random(1, tokens, 6)
        yield Case(f"experts, {tokens} x 128", functools.partial(_mix, mixture, *inputs))

    angles = 7 * random(2, 3, 32)
    triple = [weight(heads * 64, 512) for heads in (4, 2, 2)]
    options: dict[str, Any] = {
        "num_heads": 4,
        "num_kv_heads": 2,
        "cos": angles.cos(),
        "sin": angles.sin(),
    }
    yield Case(
        "fused_qkv, rotary", functools.partial(fused_qkv, random(2, 3, 512), triple, **options)
    )

    extras: dict[str, Any] = {"mask": random(2, 1, 1, 150) > -1, "bias": random(8, 1, 150)}
    for name, T, S, D, options in (
        ("decode, ALiBi", 1, 1000, 128, {"alibi_slopes": alibi_slopes(8), "kv_length": 900}),
        ("prefill", 150, 150, 128, {}),
        ("mask, bias, window, softcap", 40, 150, 80, extras | {"window": 90, "softcap": 3.0}),
    ):
        q, (k, v) = random(2, 8, T, D), random(2, 2, 2, S, D)
        yield Case(f"attention, {name}", functools.partial(attention, q, k, v, **options))

    parts = weight(512, 512), weight(64, 256), random(1, 4, 512)
    yield Case("FusedAttention, clip, norms, cache", functools.partial(_layer, *parts))


def _weight(N: int, K: int, nested: bool) -> NF4Weight:
    plain = NF4Weight.quantize(torch.randn(N, K) / K**0.5)
    if not nested:
        return plain
    size, blocks = plain.absmax.mean(), len(plain.absmax)
    scales = NestedScales(size * torch.rand(-(-blocks // 256)), torch.rand(256), size / 2)
    codes = torch.randint(256, (blocks,), dtype=torch.uint8)
    return NF4Weight(plain.packed, codes, (N, K), _nested=scales)


def _dequantize(weight: NF4Weight, like: Tensor, backend: str | None) -> Tensor:
    return backends.choose(backend, like).dequantize(weight, like.dtype)


def _mix(op: Mixture, x: Tensor, logits: Tensor, backend: str | None) -> Tensor:
    program = backends.choose(backend, x).prepare([op], ["x", "logits"], ["y"])
    program.run((x, logits), (y := torch.empty_like(x),))
    return y


def _layer(qkv: NF4Weight, out: NF4Weight, x: Tensor, backend: str | None) -> Tensor:
    q_norm, k_norm = (nn.RMSNorm(64, device=x.device) for _ in range(2))
    layer = FusedAttention(
        qkv, out, num_heads=4, num_kv_heads=2, layout="grouped", clip=2.0, q_norm=q_norm,
        k_norm=k_norm, backend=backend,
    )  # fmt: skip
    cache = layer.new_cache()
    return torch.cat([layer(part, cache=cache) for part in x.split(3, 1)], 1)
