"""`linear` and `fused_qkv`. Each describes one projection."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..backends.projection import Norm, Rotary, Segment, qkv_segments, whole_segment
from ..checks import FLOAT_DTYPES, check_tensor, positive_int, real
from ..nf4 import NF4Weight
from ..positions import rotary_width
from .autograd import project

_Operand = TypeVar("_Operand", Tensor, Tensor | None)


def linear(
    x: Tensor, weight: NF4Weight, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """x @ weight.T + bias.

    Args:
        x: [..., in_features], in float32, bfloat16 or float16, with any strides.
        bias: [out_features], in x's dtype or float32.
        backend: "triton", "cpu" or "reference". By default x's device decides.

    Returns:
        [..., out_features], in x's dtype.
    """
    check_tensor("x", x, FLOAT_DTYPES)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., in_features], got ()")
    check_projection(x, weight, bias, "")
    N, K = weight.shape
    segment = whole_segment(weight, bias)
    (out,) = project(x if x.ndim == 3 else x.reshape(1, -1, K), [segment], None, backend)
    return out.view(*x.shape[:-1], N)


def fused_qkv(
    x: Tensor,
    weight: NF4Weight | Sequence[NF4Weight],
    *,
    num_heads: int,
    num_kv_heads: int | None = None,
    layout: str = "concat",
    bias: Tensor | Sequence[Tensor | None] | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Projects x to queries, keys and values, and rotates the first two, in one launch.

    Args:
        x: [B, T, hidden], in float32, bfloat16 or float16, with any strides.
        weight: one weight, or a (q, k, v) triple. The head size D follows from the shapes.
        num_kv_heads: a divisor of num_heads, which is the default.
        layout: the rows of a single weight. "concat" is [Q | K | V]. "grouped" is, for each
            key/value head, its query heads, then its key, then its value.
        bias: one for a single weight; for a triple, a triple, in which any may be None.
        cos, sin: [B or 1, T, rotary_dim / 2], in x's dtype or float32. Without them, no rotary.
        rotary_dim: how many leading values of each head rotate; by default all D.
        interleaved: pair values 2j and 2j + 1, instead of j and j + rotary_dim / 2.
        backend: "triton", "cpu" or "reference". By default x's device decides.

    Returns:
        q: [B, num_heads, T, D], and k and v: [B, num_kv_heads, T, D], in x's dtype.
    """
    rotates = cos is not None or sin is not None
    segments = describe_segments(x, weight, bias, num_heads, num_kv_heads, layout, rotates)
    rotary = describe_rotary(x, segments[0].head_dim, cos, sin, rotary_dim, interleaved)
    q, k, v = project(x, segments, rotary, backend)
    return q, k, v


def describe_segments(
    x: Tensor,
    weight: NF4Weight | Sequence[NF4Weight],
    bias: Tensor | Sequence[Tensor | None] | None,
    num_heads: int,
    num_kv_heads: int | None,
    layout: str,
    rotates: bool,
) -> list[Segment]:
    """Validates these arguments of `fused_qkv`, and finds the rows of q, k and v."""
    check_tensor("x", x, FLOAT_DTYPES)
    if x.ndim != 3:
        raise ValueError(f"x must have shape [batch, tokens, hidden], got {tuple(x.shape)}")
    H = positive_int("num_heads", num_heads)
    G = H if num_kv_heads is None else positive_int("num_kv_heads", num_kv_heads)
    if H % G:
        raise ValueError(f"num_kv_heads must divide num_heads={H}, got {G}")
    if layout not in ("concat", "grouped"):
        raise ValueError(f"layout must be 'concat' or 'grouped', got {layout!r}")

    if isinstance(weight, NF4Weight):
        return _split_single(x, weight, bias, H, G, layout, rotates)
    if layout == "grouped":
        raise ValueError("layout='grouped' describes a single weight, got a (q, k, v) triple")
    return _split_triple(x, weight, bias, H, G, rotates)


def extend_epilogue(x: Tensor, segment: Segment, clip: float | None, norm: Norm | None) -> Segment:
    """Validates the steps that only FusedAttention asks for, and adds them to the segment."""
    if clip is None and norm is None:
        return segment
    if norm:
        check_operand("a norm's weight", norm.weight, (segment.head_dim,), x)
        check_operand("a norm's bias", norm.bias, (segment.head_dim,), x)
    clip = None if clip is None else real("clip", clip, positive=True)
    return segment._replace(clip=clip, norm=norm)


def to_kernel_dtype(x: Tensor, operand: _Operand) -> _Operand:
    """The ops take a bias or a table in x's dtype or in float32."""
    return operand if operand is None or operand.dtype is x.dtype else operand.float()


def check_operand(name: str, tensor: Tensor | None, shape: tuple[int, ...], x: Tensor) -> None:
    if tensor is not None:
        check_tensor(name, tensor, FLOAT_DTYPES, x.device)
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def check_projection(x: Tensor, weight: object, bias: object, index: str) -> None:
    if not isinstance(weight, NF4Weight):
        raise TypeError(
            f"weight{index} must be an NF4Weight, got {type(weight).__name__}; "
            "see NF4Weight.quantize and NF4Weight.from_bitsandbytes"
        )
    N, K = weight.shape
    if x.shape[-1] != K:
        raise ValueError(
            f"x must end in {K} features to match weight{index} of shape {weight.shape}, "
            f"got shape {tuple(x.shape)}"
        )
    weight._check_intact()
    device = x.device
    if weight.packed.device != device:
        raise ValueError(f"weight{index} must be on x's device {device}, got {weight.device}")
    if bias is not None:
        check_tensor(f"bias{index}", bias, (x.dtype, torch.float32), device)
        if isinstance(bias, Tensor) and bias.shape != (N,):
            raise ValueError(f"bias{index} must have shape ({N},), got {tuple(bias.shape)}")


def _split_single(
    x: Tensor, weight: NF4Weight, bias: Any, H: int, G: int, layout: str, rotates: bool
) -> list[Segment]:
    check_projection(x, weight, bias, "")
    D, extra = divmod(weight.shape[0], H + 2 * G)
    if extra:
        raise ValueError(
            f"weight must have a multiple of {H + 2 * G} rows for num_heads={H} and "
            f"num_kv_heads={G}, got shape {weight.shape}"
        )
    return qkv_segments([weight], [bias], H, G, D, layout, rotates)


def _split_triple(
    x: Tensor, weights: Any, biases: Any, H: int, G: int, rotates: bool
) -> list[Segment]:
    _check_triple("weight", weights, "an NF4Weight or a (q, k, v) triple of them")
    if biases is None:
        biases = (None, None, None)
    _check_triple("bias", biases, "a (q, k, v) triple, as weight is")
    for weight, bias, index in zip(weights, biases, ("[0]", "[1]", "[2]"), strict=True):
        check_projection(x, weight, bias, index)
    q, k, v = weights
    D, extra = divmod(q.shape[0], H)
    if extra:
        raise ValueError(f"num_heads must divide the {q.shape[0]} rows of weight[0], got {H}")
    if not k.shape[0] == v.shape[0] == G * D:
        raise ValueError(
            f"weight[1] and weight[2] must have {G * D} rows for num_kv_heads={G} and heads of "
            f"{D} (num_heads={H}), got {k.shape[0]} and {v.shape[0]}"
        )
    return qkv_segments(weights, biases, H, G, D, "concat", rotates)


def _check_triple(name: str, value: object, expected: str) -> None:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")
    if len(value) != 3:
        raise ValueError(f"{name} must be {expected}, got {len(value)} items")


def describe_rotary(
    x: Tensor,
    D: int,
    cos: Tensor | None,
    sin: Tensor | None,
    rotary_dim: int | None,
    interleaved: bool,
) -> Rotary | None:
    if cos is None and sin is None:
        if rotary_dim is not None:
            raise ValueError(f"rotary_dim={rotary_dim!r} needs cos and sin, got neither")
        return None
    if cos is None or sin is None:
        raise ValueError(f"cos and sin go together, got {'cos' if cos is None else 'sin'}=None")
    R = rotary_width(rotary_dim, D)
    B, T, _ = x.shape
    for name, table in (("cos", cos), ("sin", sin)):
        check_tensor(name, table, (x.dtype, torch.float32), x.device)
        if table.shape not in ((B, T, R // 2), (1, T, R // 2)):
            hint = f"; for a full-width table, pass {name}[..., :{R // 2}]"
            raise ValueError(
                f"{name} must have shape [{B} or 1, {T}, {R // 2}] (batch, tokens, rotary_dim / 2)"
                f", got {tuple(table.shape)}{hint if table.shape[-1:] == (R,) else ''}"
            )
    return Rotary(cos, sin, bool(interleaved))
