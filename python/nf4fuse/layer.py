"""`FusedAttention`: a whole attention layer that needs only torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import backends
from . import positions as position_codes
from .backends.projection import Norm, Rotary, Segment
from .cache import Cached, KVCache, project_through
from .checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, real
from .ops.attention import describe_options
from .ops.autograd import attend
from .ops.projection import (
    describe_rotary,
    describe_segments,
    extend_epilogue,
    linear,
    to_kernel_dtype,
)
from .quantized import NF4Linear

_MASK_DTYPES = (torch.bool, torch.uint8, *INDEX_DTYPES)


class FusedAttention(nn.Module):
    """Self-attention from NF4 projections: Q, K and V, positions, the cache, softmax and output.

    Args:
        qkv: one projection or a (q, k, v) triple. Each, and `out`, is an nn.Linear (which is
            quantized), a bitsandbytes Linear4bit or an NF4Weight (whose bytes are shared).
        num_heads, num_kv_heads, layout, rotary_dim, interleaved: as in `fused_qkv`.
        positions: "rotary", "alibi" or None.
        rope_theta: the base of the rotary frequencies.
        inv_freq: [rotary_dim / 2] frequencies of your own, for a scaled rotary.
        alibi_slopes: [num_heads] slopes of your own, as in one shard of a split layer.
        causal, window, softcap, scale, backend: as in `attention`.
        clip: q, k and v are clamped to [-clip, clip].
        q_norm, k_norm: an nn.RMSNorm or nn.LayerNorm over a head, applied before rotary.
    """

    def __init__(
        self,
        qkv: Any,
        out: Any,
        *,
        num_heads: int,
        num_kv_heads: int | None = None,
        positions: str | None = "rotary",
        layout: str = "concat",
        rotary_dim: int | None = None,
        interleaved: bool = False,
        rope_theta: float = 10_000.0,
        inv_freq: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        causal: bool = True,
        window: int | None = None,
        softcap: float | None = None,
        scale: float | None = None,
        clip: float | None = None,
        q_norm: nn.Module | None = None,
        k_norm: nn.Module | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(qkv, (tuple, list, nn.ModuleList)):
            self.qkv: Any = NF4Linear("qkv", qkv)
        elif len(qkv) == 3:
            self.qkv = nn.ModuleList(NF4Linear(f"qkv[{i}]", part) for i, part in enumerate(qkv))
        else:
            raise ValueError(f"qkv must be one projection or a triple, got {len(qkv)} items")
        self.out = NF4Linear("out", out)
        self.q_norm = q_norm
        self.k_norm = k_norm
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.layout = layout
        self.positions = positions
        self.interleaved = interleaved
        self.clip = clip
        self.causal = causal
        self.window = window
        self.softcap = softcap
        self.scale = scale
        self.backend = backend

        # An empty input goes through the checks of a real one, so that mistakes show here.
        first = self._projections()[0]
        x = torch.empty(0, 0, first.shape[1], dtype=torch.float32, device=first.packed.device)
        q, k, _ = self._segments(x)
        backends.check_name(backend)
        self.num_heads = q.heads
        self.num_kv_heads = k.heads
        self.head_dim = q.head_dim
        if self.out.shape[1] != q.heads * q.head_dim:
            raise ValueError(
                f"out must take {q.heads * q.head_dim} features ({q.heads} heads of {q.head_dim}), "
                f"got a weight of shape {self.out.shape}"
            )
        # No buffer, which `to` would round and `to_empty` would lose.
        with torch.device("cpu"):
            table = self._position_table(rotary_dim, rope_theta, inv_freq, alibi_slopes)
        self._table = None if table is None else table.detach().to("cpu", torch.float32, copy=True)
        self._moved_table = self._table
        heads = x.new_empty(0, q.heads, 0, q.head_dim)
        describe_options(heads, heads, heads, None, None, causal, None, window, softcap, scale, 0)

    def new_cache(self, max_length: int | None = None) -> KVCache:
        """An empty cache for this layer. It grows as needed, unless it has a `max_length`."""
        return KVCache._with_limit(max_length)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """From [B, T, hidden] to [B, T, out_features], in x's dtype.

        Args:
            mask: [B, S], zero or False at padding; or bool, 4-D, as in `attention`. S counts the
                cached tokens and the new ones, or else is the cache's capacity.
            position_ids: [B or 1, T], for rotary. By default they go on from the cache's length.
            cache: it gets the new keys and values. A call that fails leaves its length alone.
        """
        if cache is not None and not isinstance(cache, KVCache):
            raise TypeError(
                f"cache must be a KVCache, as from new_cache(), got {type(cache).__name__}"
            )
        segments = self._segments(x)
        start = 0 if cache is None else cache._start()
        rotary = self._rotary(x, position_ids, start)
        mask = None if mask is None else self._mask(mask, x, start, cache)
        q, cached = project_through(cache, x, segments, rotary, self.backend)
        try:
            return self._attend(q, cached, mask)
        except BaseException:
            if cache is not None:
                cache.length -= x.shape[1]
            raise

    def extra_repr(self) -> str:
        heads = f"num_heads={self.num_heads}, num_kv_heads={self.num_kv_heads}"
        return f"{heads}, head_dim={self.head_dim}, positions={self.positions!r}"

    def _attend(self, q: Tensor, cached: Cached, mask: Tensor | None) -> Tensor:
        k, v, length = cached
        if mask is not None and mask.shape[3] < k.shape[2]:
            k = k[:, :, : mask.shape[3]]
            v = v[:, :, : mask.shape[3]]
        slopes = self._table_on(q.device) if self.positions == "alibi" else None
        settings = self.causal, slopes, self.window, self.softcap, self.scale, length
        heads = attend(q, k, v, describe_options(q, k, v, mask, None, *settings), self.backend)
        merged = heads.transpose(1, 2).flatten(2)
        return linear(
            merged, self.out.nf4(), to_kernel_dtype(q, self.out.bias), backend=self.backend
        )

    def _table_on(self, device: torch.device) -> Tensor:
        assert self._table is not None and self._moved_table is not None
        if self._moved_table.device != device:
            with torch.inference_mode(False):  # a later call may save it for its backward pass
                self._moved_table = self._table.to(device)
        return self._moved_table

    def _projections(self) -> Sequence[Any]:
        return [self.qkv] if isinstance(self.qkv, NF4Linear) else list(self.qkv)

    def _segments(self, x: Tensor) -> list[Segment]:
        check_tensor("x", x, FLOAT_DTYPES)
        parts = self._projections()
        weights = [part.nf4() for part in parts]
        biases = [to_kernel_dtype(x, part.bias) for part in parts]
        weight, bias = (weights[0], biases[0]) if len(parts) == 1 else (weights, biases)
        heads = self.num_heads, self.num_kv_heads, self.layout, self.positions == "rotary"
        segments = describe_segments(x, weight, bias, *heads)
        norms = _norm("q_norm", self.q_norm, x), _norm("k_norm", self.k_norm, x), None
        pairs = zip(segments, norms, strict=True)
        return [extend_epilogue(x, segment, self.clip, norm) for segment, norm in pairs]

    def _position_table(
        self, rotary_dim: int | None, theta: float, inv_freq: Tensor | None, slopes: Tensor | None
    ) -> Tensor | None:
        """The frequencies, or the slopes."""
        if self.positions not in ("rotary", "alibi", None):
            raise ValueError(f"positions must be 'rotary', 'alibi' or None, got {self.positions!r}")
        if self.positions != "rotary" and (rotary_dim is not None or inv_freq is not None):
            raise ValueError(
                f"rotary_dim and inv_freq need positions='rotary', got {self.positions!r}"
            )
        if self.positions == "alibi":
            slopes = position_codes.alibi_slopes(self.num_heads) if slopes is None else slopes
            return _floats("alibi_slopes", slopes, self.num_heads)
        if slopes is not None:
            raise ValueError(f"alibi_slopes needs positions='alibi', got {self.positions!r}")
        if self.positions is None:
            return None
        width = position_codes.rotary_width(rotary_dim, self.head_dim)
        if inv_freq is None:
            return position_codes.rotary_frequencies(width, real("rope_theta", theta, True))
        return _floats("inv_freq", inv_freq, width // 2)

    def _rotary(self, x: Tensor, position_ids: Tensor | None, start: int | Tensor) -> Rotary | None:
        if self.positions != "rotary":
            return None
        B, T, _ = x.shape
        if position_ids is None:
            position_ids = torch.arange(T, device=x.device)[None] + start
        check_tensor("position_ids", position_ids, INDEX_DTYPES, x.device)
        if position_ids.shape not in ((B, T), (1, T)):
            found = tuple(position_ids.shape)
            raise ValueError(f"position_ids must have shape [{B} or 1, {T}], got {found}")
        cos, sin = position_codes.rotary_tables(position_ids, self._table_on(x.device))
        return describe_rotary(x, self.head_dim, cos, sin, 2 * cos.shape[2], self.interleaved)

    def _mask(self, mask: Tensor, x: Tensor, start: int | Tensor, cache: KVCache | None) -> Tensor:
        """The mask as 4-D and bool. It is checked before the cache moves on."""
        check_tensor("mask", mask, _MASK_DTYPES, x.device)
        B, T, _ = x.shape
        widths = [] if isinstance(start, Tensor) else [start + T]
        if cache is not None and (capacity := cache._capacity()) is not None:
            widths.append(capacity)
        full = mask[:, None, None] if mask.ndim == 2 else mask
        sizes = (1, B), (1, self.num_heads), (1, T), widths
        if full.ndim != 4 or any(n not in fit for n, fit in zip(full.shape, sizes, strict=True)):
            S = " or ".join(map(str, widths))
            raise ValueError(
                f"mask must have shape [{B}, {S}] (batch, cached and new tokens), or "
                f"[{B} or 1, {self.num_heads} or 1, {T} or 1, {S}], got {tuple(mask.shape)}"
            )
        return full.bool()


def _floats(name: str, values: Tensor, count: int) -> Tensor:
    check_tensor(name, values, (*FLOAT_DTYPES, torch.float64))
    if values.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), got {tuple(values.shape)}")
    return values


def _norm(name: str, module: Any, x: Tensor) -> Norm | None:
    """Reads a q/k norm by its exact class: the kernels compute it, and it is never called."""
    if module is None:
        return None
    if type(module) not in (nn.RMSNorm, nn.LayerNorm):
        raise TypeError(
            f"{name} must be an nn.RMSNorm or nn.LayerNorm, got {type(module).__name__}"
        )
    weight = x.new_ones(module.normalized_shape) if module.weight is None else module.weight
    eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
    return Norm(weight, getattr(module, "bias", None), eps, 0.0, type(module) is nn.LayerNorm)
