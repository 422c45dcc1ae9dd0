"""Reads a Gated DeltaNet module as the kernels' arguments."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn

from ...backends.delta_net import DeltaRule
from ...backends.projection import Norm, Segment
from ..reasons import OTHER_CODE, UnsupportedError, child, refuse_if, unknown
from .layers import LayerReader

_SILU = ("silu", "swish")
_PARAMETERS = ["self", "hidden_states", "cache", "attention_mask", "kwargs"]


def read_rule(module: Any, layers: LayerReader) -> DeltaRule:
    if list(inspect.signature(type(module).forward).parameters) != _PARAMETERS:
        raise UnsupportedError(module, f"runs stock code: {OTHER_CODE}")
    if module.activation not in _SILU:
        raise UnsupportedError(module, f"has the activation {module.activation}, and not SiLU")
    convolution = child(module, "conv1d")
    if type(convolution) is not nn.Conv1d:
        raise UnsupportedError(convolution, unknown(convolution))
    refuse_if(convolution, None if convolution.bias is None else "has a bias")
    rule = DeltaRule(
        layers.weight(convolution, ndim=3),
        layers.vector(module, module.A_log, module.num_v_heads),
        layers.vector(module, module.dt_bias, module.num_v_heads),
        module.num_k_heads,
        module.head_k_dim,
        module.head_v_dim,
    )
    if rule.heads % rule.key_heads or rule.filters.shape[:2] != (sum(rule.widths[:3]), 1):
        raise UnsupportedError(module, "has a convolution that does not match its heads")
    return rule


def read_inputs(
    module: Any, inputs: Sequence[nn.Module], rule: DeltaRule, layers: LayerReader
) -> list[Segment]:
    """The segments of q, k, v, z, b and a. Builder.delta_net describes `inputs`."""
    q = k = rule.key_heads, rule.key_dim
    v = z = rule.heads, rule.value_dim
    if len(inputs) == 4:
        b = a = 1, rule.heads
        contents = [[q, k, v], [z], [b], [a]]
        runs = 1
    else:
        b = a = rule.key_heads, rule.heads // rule.key_heads
        contents = [[q, k, v, z], [b, a]]
        runs = rule.key_heads
    segments = []
    for layer, shapes in zip(inputs, contents, strict=True):
        whole = layers.linear(layer)
        refuse_if(layer, None if whole.bias is None else "has a bias")  # padding would get it
        rows = whole.weight.shape[0]
        if rows != sum(heads * head_dim for heads, head_dim in shapes):
            raise UnsupportedError(module, "has layers that do not match its heads")
        first_row = 0
        for heads, head_dim in shapes:
            place = {"first_row": first_row, "run": heads // runs, "run_stride": rows // runs}
            segments.append(whole._replace(heads=heads, head_dim=head_dim, **place))  # type: ignore[arg-type]
            first_row += heads // runs * head_dim
    return segments


def read_gated_norm(norm: Any, rule: DeltaRule, layers: LayerReader) -> Norm:
    """Reads the norm after a DeltaNet, without its gate, which must be SiLU."""
    if norm.activation not in _SILU:
        raise UnsupportedError(norm, f"has the activation {norm.activation}, and not SiLU")
    return Norm(layers.vector(norm, norm.weight, rule.value_dim), None, norm.variance_epsilon)
