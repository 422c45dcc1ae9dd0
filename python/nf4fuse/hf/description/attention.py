"""Reads an attention module: its Q, K and V, and the function that it attends with."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...backends.projection import Norm, Segment, qkv_segments
from ...torch_compat import children_of
from ..families.record import AttentionModule
from ..reasons import UnsupportedError, child

_MISMATCH = "has layers that do not match its heads"


class Reader(Protocol):
    def linear(self, module: Any) -> Segment: ...

    def norm(self, module: Any, *, width: int = 0) -> Norm: ...


class AttentionFunction(NamedTuple):
    """What stock would attend with."""

    function: Any  # None if the module's forward has the code itself
    is_eager: bool  # it is the family's own eager code

    @property
    def is_sdpa(self) -> bool:
        return self.function is sdpa_attention_forward


def read_qkv(module: Any, reader: Reader, rotates: bool) -> list[Segment]:
    """A patched attention module's segments: q, any gate, and k and v unless it shares them."""
    parts: AttentionModule = module.family.attention
    linears = [reader.linear(child(module, name)) for name in parts.layers(module)]
    if len(linears) == 2:
        linears.append(linears[1])
    found = children_of(module)
    clip = getattr(module, parts.clip) if parts.clip else None
    segments = []
    for index, segment in enumerate(_heads_in(module, linears, rotates)):
        linear = linears[index % len(linears)]
        D = segment.head_dim
        norm = None
        if index < len(parts.norms) and parts.norms[index] in found:
            norm = reader.norm(found[parts.norms[index]], width=D)
        if norm and norm.weight.shape not in ((D,), (segment.heads * D,)):
            raise UnsupportedError(module, "has a norm that does not match its heads")
        segments.append(
            segment._replace(
                addend=linear.addend,
                loras=linear.loras,
                clip=min(clip, 1e30) if clip else None,
                norm=norm,
            )
        )
    if parts.has_gate:
        q = segments[0]
        segments.insert(1, q._replace(first_row=q.head_dim, rotates=False, norm=None))
    return segments


def _heads_in(module: Any, linears: Sequence[Segment], rotates: bool) -> list[Segment]:
    """Where q lies in its weight, and k and v if the module has them."""
    parts: AttentionModule = module.family.attention
    weights = [linear.weight for linear in linears]
    biases = [linear.bias for linear in linears]
    rows = [weight.shape[0] for weight in weights]
    if parts.reads_shared_keys(module):
        H, rest = divmod(rows[0], D := getattr(module, parts.head_dim))
        if rest or H % module.num_key_value_groups:
            raise UnsupportedError(module, _MISMATCH)
        return [Segment(weights[0], biases[0], H, D, 0, H, 0, rotates)]
    halves = 2 if parts.has_gate else 1
    H, G, D = count_heads(module, parts, [rows[0] // halves, *rows[1:]])
    if G == 0 or H % G or sum(rows) != (halves * H + 2 * G) * D or len(set(rows[1:])) > 1:
        raise UnsupportedError(module, _MISMATCH)
    q, k, v = qkv_segments(weights, biases, H, G, D, parts.layout, rotates)
    return [q._replace(run=1, run_stride=2 * D) if parts.has_gate else q, k, v]


def count_heads(module: Any, parts: AttentionModule, rows: Sequence[int]) -> tuple[int, int, int]:
    """The query heads, the kv heads and their size, from the rows of one weight or of three."""
    D = getattr(module, parts.head_dim)
    if len(rows) == 3:
        return rows[0] // D, rows[1] // D, D
    group = module.__dict__.get("num_key_value_groups", 1)
    G = rows[0] // (D * (group + 2))
    return G * group, G, D


def function_of(module: Any, name: str | None = None) -> AttentionFunction:
    """`name` is the config's name for it, if the caller knows that. A config is slow to read."""
    if module.family.attention.is_always_eager:
        return AttentionFunction(None, True)
    eager = module.home.eager_attention_forward
    name = name or module.config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)
    is_replaced = hasattr(eager, "__wrapped__") or eager.__module__ != module.home.__name__
    return AttentionFunction(function, function is eager and not is_replaced)


def has_kernel(module: Any, function: AttentionFunction) -> bool:
    """Whether our kernel stands in for the module's function, as it does for eager and sdpa."""
    if not function.is_sdpa:
        return function.is_eager
    softcap = module.family.attention.softcap
    return not (_SDPA_REFUSES_SOFTCAP and softcap and getattr(module, softcap))


def softcap_of(module: Any, function: AttentionFunction) -> float | None:
    """The softcap that stock would apply. The sdpa of older transformers drops it."""
    name = module.family.attention.softcap
    return getattr(module, name) if name and function.is_eager else None


def _sdpa_refuses_softcap() -> bool:
    one = torch.ones(1, 1, 1, 1, device="cpu")
    try:
        sdpa_attention_forward(torch.nn.Module(), one, one, one, None, softcap=1.0)
    except ValueError:
        return True
    return False


_SDPA_REFUSES_SOFTCAP = _sdpa_refuses_softcap()
