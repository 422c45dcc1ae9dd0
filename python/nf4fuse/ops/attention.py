"""`attention`."""

import torch
from torch import Tensor

from ..backends.attention import AttentionOptions, checked_length
from ..checks import FLOAT_DTYPES, INDEX_DTYPES, check_tensor, integer, positive_int, real
from .autograd import attend


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = True,
    alibi_slopes: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    kv_length: int | Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """softmax(cap(scale * q @ k.T) + alibi + bias) @ v, over the keys that each query sees.

    Args:
        q: [B, num_heads, T, D], in float32, bfloat16 or float16, with any strides.
        k, v: [B, num_kv_heads, S, D], in q's dtype. num_kv_heads divides num_heads.
        mask: bool, True where a query attends. It broadcasts to [B, num_heads, T, S].
        bias: float, added to the scores. It broadcasts likewise.
        causal: a query sees no later key.
        alibi_slopes: [num_heads]. Adds slope * (key position - query position).
        window: a query sees no key that is `window` or more positions before it.
        softcap: scores become softcap * tanh(score / softcap).
        scale: by default 1 / sqrt(D).
        kv_length: the queries are the last T of this many positions, by default S. Later keys are
            never read. It may be a 0-d tensor.
        backend: "triton", "cpu" or "reference". By default q's device decides.

    Returns:
        [B, num_heads, T, D], in q's dtype. A query that sees no key gives zeros.
    """
    if mask is not None:
        check_tensor("mask", mask, (torch.bool,))
    settings = mask, bias, causal, alibi_slopes, window, softcap, scale, kv_length
    out = attend(q, k, v, describe_options(q, k, v, *settings), backend)
    return out.clone() if out.requires_grad else out  # SDPA's result may not be changed in place


def describe_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    slopes: Tensor | None,
    window: int | None,
    softcap: float | None,
    scale: float | None,
    kv_length: int | Tensor | None,
) -> AttentionOptions:
    """Validates the arguments of `attention`. The mask may also be a float one."""
    shape = _scores_shape(q, k, v)
    device = q.device
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    if mask is not None:
        mask = _broadcast("mask", mask, (torch.bool, *FLOAT_DTYPES), shape, device)
    if bias is not None:
        bias = _broadcast("bias", bias, FLOAT_DTYPES, shape, device)
    if slopes is not None:
        check_tensor("alibi_slopes", slopes, (*FLOAT_DTYPES, torch.float64))
        if slopes.shape != shape[1:2]:
            raise ValueError(
                f"alibi_slopes must have shape {shape[1:2]}, got {tuple(slopes.shape)}"
            )
        slopes = slopes.to(device, torch.float32).resolve_neg().contiguous()
    if window is not None:
        window = min(positive_int("window", window), 2**31 - 1)
    if softcap is not None:
        softcap = real("softcap", softcap, positive=True)
    scale = q.shape[3] ** -0.5 if scale is None else real("scale", scale)
    length = shape[3] if kv_length is None else _length(kv_length, shape[3], device)
    return AttentionOptions(scale, length, causal, mask, bias, slopes, window, softcap)


def _scores_shape(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int, int]:
    check_tensor("q", q, FLOAT_DTYPES)
    dtypes = (q.dtype,)
    device = q.device
    check_tensor("k", k, dtypes, device)
    check_tensor("v", v, dtypes, device)
    queries = tuple(q.shape)
    keys = tuple(k.shape)
    if len(queries) != 4 or not queries[1] or not queries[3]:
        raise ValueError(f"q must have shape [batch, heads, tokens, head_dim], got {queries}")
    B, H, T, D = queries
    if len(keys) != 4 or keys[0] != B or keys[3] != D or not keys[1] or H % keys[1]:
        raise ValueError(
            f"k must have shape [{B}, a divisor of {H}, keys, {D}] to match q of shape {queries}, "
            f"got {keys}"
        )
    if v.shape != keys:
        raise ValueError(f"v must have the shape of k, {keys}, got {tuple(v.shape)}")
    if keys[2] >= 2**30 or H * T >= 2**30:  # so that kernels can count in int32
        raise ValueError(
            f"keys, and heads times tokens, must be under 2^30, got {keys[2]}, {H * T}"
        )
    return B, H, T, keys[2]


def _broadcast(
    name: str,
    tensor: Tensor,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int, ...],
    device: torch.device,
) -> Tensor:
    check_tensor(name, tensor, dtypes, device)
    sizes = (1,) * (4 - tensor.ndim) + tuple(tensor.shape)
    if len(sizes) > 4 or any(n != 1 and n != full for n, full in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"{name} must broadcast to {shape} (batch, heads, queries, keys), "
            f"got shape {tuple(tensor.shape)}"
        )
    return tensor if tensor.ndim == 4 else tensor.view(sizes)


def _length(kv_length: int | Tensor, keys: int, device: torch.device) -> int | Tensor:
    if not isinstance(kv_length, Tensor):
        return checked_length(integer("kv_length", kv_length), keys)
    check_tensor("kv_length", kv_length, INDEX_DTYPES, None if kv_length.is_cpu else device)
    if kv_length.ndim:
        raise ValueError(f"kv_length must be 0-d, got shape {tuple(kv_length.shape)}")
    if kv_length.is_cpu and not torch.compiler.is_compiling():
        return checked_length(kv_length, keys)
    return kv_length.to(device)  # reading it would stall the GPU, or break the graph
