"""An attention module's queries, keys and values, on the prepared route or on the checked one."""

from typing import Any

import torch
from torch import Tensor

from .. import bnb
from ..backends import Backend
from ..backends.program import Projection
from ..backends.projection import new_outputs
from ..cache import project_through
from ..nf4 import NF4Weight
from ..ops.projection import beside, describe_rotary, describe_segments, extend_epilogue
from ..torch_compat import children_of
from . import layers
from .caches import ModelCache
from .describe import check_unwatched, clip_of, count_heads, describe_qkv

TABLES = "cos", "sin"
Tables = tuple[Tensor, Tensor] | None


class Prepared:
    def __init__(self, op: Projection, backend: Backend) -> None:
        self.backend = backend
        self._program = backend.prepare([op], ["x", *(TABLES if op.rotary else ())], op.outs)
        self.shapes = [(segment.heads, segment.head_dim) for segment in op.segments]

    def project(
        self, x: Tensor, tables: Tables, cache: ModelCache | None
    ) -> tuple[Tensor, Tensor, Tensor, bool]:
        """q; the keys and values of all tokens so far; and whether a cache's code made those."""
        (B, T, _), (G, D) = x.shape, self.shapes[1]
        places = () if cache is None else cache.extend((B, G, T, D), x)
        q, k, v = *new_outputs(x, self.shapes[: 1 if places else 3]), *places
        self._program.run((x, *(tables or ())), (q, k, v))
        if cache is None:
            return q, k, v, False
        k, v, _ = cache._advance(T) if places else cache._append(k, v)
        return q, k, v, not places


def prepare(module: Any, reader: layers.Layers, backend: Backend, rotates: bool) -> Prepared:
    found = children_of(module)
    for name in (*module.family.qkv, *module.family.norms):
        check_unwatched(found[name].modules() if name in found else ())
    return Prepared(describe_qkv(module, reader, TABLES if rotates else None), backend)


def project_checked(
    module: Any, hidden: Tensor, tables: Tables, cache: ModelCache | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Projects through the public ops' checks, so that autograd and torch.compile can follow."""
    family, found = module.family, children_of(module)
    weights, biases, addends = [], [], []
    casts: dict[torch.dtype, Tensor] = {}
    for name in family.qkv:
        layer, addend = _layer_and_term(found[name], hidden, casts)
        weights.append(NF4Weight.from_bitsandbytes(layer))
        biases.append(layer.bias)
        addends.append(addend)
    x = for_product(hidden, layer)
    H, G, D = count_heads(module, module.family, [weight.shape[0] for weight in weights])

    biases, rotary = [beside(x, bias) for bias in biases], None
    weight, bias = (weights[0], biases[0]) if len(weights) == 1 else (weights, biases)
    segments = describe_segments(x, weight, bias, H, G, family.layout, tables is not None)
    if tables is not None:
        pairs = tables[0].shape[-1] // (1 + family.doubled)
        cos, sin = beside(x, tables[0][..., :pairs]), beside(x, tables[1][..., :pairs])
        rotary = describe_rotary(x, D, cos, sin, 2 * pairs, family.interleaved)
    norms = [layers.read_norm(found[n]) if n in found else None for n in family.norms] + [None] * 3
    clip, over_all_heads = clip_of(module), family.normalises_all_heads
    segments = [
        extend_epilogue(x, segment, addends[i % len(addends)], clip, norms[i], over_all_heads)
        for i, segment in enumerate(segments)
    ]
    q, (k, v, _) = project_through(cache, x, segments, rotary, None)
    return layers.cast(q, hidden.dtype), layers.cast(k, hidden.dtype), layers.cast(v, hidden.dtype)


def for_product(x: Tensor, layer: Any) -> Tensor:
    return layers.cast(x, product_dtype(x, layer))


def product_dtype(x: Tensor, layer: Any) -> torch.dtype:
    """The dtype of an NF4 layer's product. One of 32 bits needs no cast: all sums are that wide.

    In training, float32 follows autocast as it does in bitsandbytes. Otherwise the backward pass,
    and on a GPU the forward pass too, would go without the 16-bit units.
    """
    if layer.compute_dtype in layers.HALVES:
        half: torch.dtype = layer.compute_dtype
        return half
    dtype = torch.float32 if x.dtype is torch.float64 else x.dtype
    if dtype is torch.float32 and (layer.training or torch.is_grad_enabled()):
        return layers.autocast_dtype(x.device) or dtype
    return dtype


def _layer_and_term(
    child: Any, x: Tensor, casts: dict[torch.dtype, Tensor]
) -> tuple[Any, Tensor | None]:
    """The NF4 layer, and what its active LoRAs add to its output.

    LoRAs keep their input for the backward pass, so those of Q, K and V share the `casts` of x.
    """
    if not bnb.is_adapter(child):
        return child, None
    total = None
    for name in layers.active_loras(child):
        down, up = child.lora_A[name], child.lora_B[name]
        if not torch.is_autocast_enabled():
            dtype = down.weight.dtype
            x = casts[dtype] = child._cast_input_dtype(casts.get(dtype, x), dtype)
        term = up(down(child.lora_dropout[name](x))) * child.scaling[name]
        total = term if total is None else total + term
    return child.base_layer, total
