"""Reads a router and its experts as the kernels' arguments."""

from typing import Any

from ... import bnb
from ...backends.experts import ClampedGate, Mixture, Stack
from ...backends.projection import LoRA, Segment, whole_segment
from ...nf4 import NF4Weight
from ..experts import NF4_PARAMETER_LORA, PARAMETER_LORA, NF4Experts, read_stack
from ..families.record import Family
from ..reasons import UnsupportedError, child, class_name, refuse_if, unknown, why_replaced
from .layers import LayerReader, active_loras

_PLAIN_GATE = "_default_apply_gate"
_CLAMPED_GATE = "GptOssExperts._apply_gate"


def read_router(router: Any, family: Family, layers: LayerReader) -> tuple[Segment, Any]:
    """The product that gives a TopKRouter's logits, and the module that has its settings."""
    router, wrappers = _unwrap(router, ("weight",))
    _check_class(router, family, "TopKRouter")
    weight = layers.weight(router)
    E, K = weight.shape
    bias = layers.bias(router, E) if hasattr(router, "bias") else None
    loras = _read_loras(wrappers.get("weight"), layers, 1, E, K)
    return whole_segment(weight, bias)._replace(loras=loras), router


def read_experts(
    experts: Any,
    family: Family,
    layers: LayerReader,
    routing: Segment,
    top_k: int,
    renormalizes: bool,
) -> Mixture:
    """The op, which names no values yet. `routing` is the product that gives its logits."""
    names = "gate_up_proj", "down_proj"
    experts, wrappers = _unwrap(experts, names)
    _check_class(experts, family, "Experts")
    gate_up, down = [_read_stack(experts, name, wrappers.get(name), layers) for name in names]
    E, K = routing.weight.shape
    width = down.weight.shape[1]
    if not (
        tuple(gate_up.weight.shape) == (E * 2 * width, K)
        and tuple(down.weight.shape) == (E * K, width)
        and gate_up.experts == down.experts == E
        and 0 < top_k <= E
    ):
        raise UnsupportedError(experts, "do not match their router")
    activation, interleaved = _read_gate(experts, layers)
    op = Mixture("", "", None, "", gate_up, down, activation, top_k, renormalizes)
    return op._replace(interleaved=interleaved)


def _unwrap(module: Any, names: tuple[str, ...]) -> tuple[Any, dict[str, Any]]:
    """The module inside PEFT's wrappers, and those by the name of their parameter."""
    wrappers = {}
    while class_name(module) in (PARAMETER_LORA, NF4_PARAMETER_LORA):
        name = module.parameter_name
        if name not in names or name in wrappers:
            raise UnsupportedError(module, f"has a LoRA on {name} that no op computes")
        wrappers[name] = module
        module = module.base_layer
    return module, wrappers


def _read_gate(experts: Any, layers: LayerReader) -> tuple[str | ClampedGate, bool]:
    """What `_apply_gate` computes, and whether it takes gate and up as interleaved."""
    if reason := why_replaced([(type(experts), "_apply_gate")]):
        raise UnsupportedError(experts, f"run other code: {reason}")
    function = getattr(experts._apply_gate, "__qualname__", None)
    if function == _CLAMPED_GATE:
        return ClampedGate(float(experts.alpha), float(experts.limit)), True
    refuse_if(experts, None if function == _PLAIN_GATE else "have a gate of their own")
    return layers.activation(child(experts, "act_fn")), False


def _read_stack(experts: Any, name: str, wrapper: Any, layers: LayerReader) -> Stack:
    stack = _read_weight(experts, name, layers)
    bias = layers.floats(experts, getattr(experts, f"{name}_bias"), 2) if experts.has_bias else None
    if bias is not None and bias.shape != (stack.experts, stack.rows):
        raise UnsupportedError(experts, f"have a {name}_bias of shape {tuple(bias.shape)}")
    loras = _read_loras(wrapper, layers, stack.experts, stack.rows, stack.weight.shape[1])
    return stack._replace(bias=bias, loras=loras)


def _read_weight(experts: Any, name: str, layers: LayerReader) -> Stack:
    parameter = getattr(experts, name)
    if not isinstance(experts, NF4Experts):
        refuse_if(experts, "are dense, and have no backward pass" if layers.trains else None)
        if experts.is_transposed:
            reason = "are dense and transposed; load the model with quantize_experts=True"
            raise UnsupportedError(experts, reason)
        floats = layers.in_own_dtype(experts, layers.floats(experts, parameter, 3))
        return Stack(floats.flatten(0, 1), len(floats))
    refuse_if(experts, bnb.why_not_nf4(parameter) and f"has a {name} that is not NF4")
    stack = read_stack(experts, name)
    assert isinstance(stack.weight, NF4Weight)
    return stack._replace(weight=layers.shared(experts, parameter, stack.weight))


def _read_loras(wrapper: Any, layers: LayerReader, count: int, N: int, K: int) -> tuple[LoRA, ...]:
    """The active LoRAs of any wrapper of a parameter that holds `count` weights of [N, K]."""
    if wrapper is None:
        return ()
    loras = tuple(layers.lora(wrapper, name) for name in active_loras(wrapper))
    if len({factor.dtype for lora in loras for factor in (lora.down, lora.up)}) > 1:
        raise UnsupportedError(wrapper, "has LoRAs of several dtypes")
    for lora in loras:
        ranks = len(lora.down)
        if ranks % count or lora.down.shape != (ranks, K) or lora.up.shape != (N, ranks):
            raise UnsupportedError(wrapper, "has a LoRA of another shape")
    return loras


def _check_class(module: Any, family: Family, suffix: str) -> None:
    floats = vars(type(module)).get("float_class")  # of NF4 experts
    found = f"{floats.__module__}.{floats.__name__}" if floats else class_name(module)
    if found != f"{family.home}.{family.prefix}{suffix}":
        raise UnsupportedError(module, unknown(module))
