"""Reads a router and its experts as the kernels' arguments."""

from typing import Any

from ... import bnb
from ...backends.experts import Mixture, Stack
from ...backends.projection import Segment, whole_segment
from ...nf4 import NF4Weight
from ..experts import NF4Experts, read_stack
from ..families.record import Family
from ..reasons import UnsupportedError, child, class_name, refuse_if, unknown
from .layers import LayerReader


def read_router(router: Any, family: Family, layers: LayerReader) -> tuple[Segment, Any]:
    """The product that gives a TopKRouter's logits, and the module that has its settings."""
    _check_class(router, family, "TopKRouter")
    return whole_segment(layers.weight(router), None), router


def read_experts(
    experts: Any,
    family: Family,
    layers: LayerReader,
    routing: Segment,
    top_k: int,
    renormalizes: bool,
) -> Mixture:
    """The op, which names no values yet. `routing` is the product that gives its logits."""
    _check_class(experts, family, "Experts")
    gate_up = _read_stack(experts, "gate_up_proj", layers)
    down = _read_stack(experts, "down_proj", layers)
    E, K = routing.weight.shape
    width = down.weight.shape[1]
    if not (
        tuple(gate_up.weight.shape) == (E * 2 * width, K)
        and tuple(down.weight.shape) == (E * K, width)
        and gate_up.experts == down.experts == E
        and 0 < top_k <= E
    ):
        raise UnsupportedError(experts, "do not match their router")
    activation = layers.activation(child(experts, "act_fn"))
    return Mixture("", "", None, "", gate_up, down, activation, top_k, renormalizes)


def _read_stack(experts: Any, name: str, layers: LayerReader) -> Stack:
    parameter = getattr(experts, name)
    if not isinstance(experts, NF4Experts):
        refuse_if(experts, "are dense, and have no backward pass" if layers.trains else None)
        floats = layers.in_own_dtype(experts, layers.floats(experts, parameter, 3))
        return Stack(floats.flatten(0, 1), len(floats))
    refuse_if(experts, bnb.why_not_nf4(parameter) and f"has a {name} that is not NF4")
    weight, count = read_stack(experts, name)
    assert isinstance(weight, NF4Weight)
    return Stack(layers.shared(experts, parameter, weight), count)


def _check_class(module: Any, family: Family, suffix: str) -> None:
    floats = vars(type(module)).get("float_class")  # of NF4 experts
    found = f"{floats.__module__}.{floats.__name__}" if floats else class_name(module)
    if found != f"{family.home}.{family.prefix}{suffix}":
        raise UnsupportedError(module, unknown(module))
