"""Ops stand in for modules, which are then never called. So nothing may depend on those calls."""

from collections.abc import Iterable

from torch import nn

from ...torch_compat import children_of, is_compiled, modules_of
from .. import reasons
from ..reasons import UnsupportedError, class_name, refuse_if, stock_forward

_PEFT_WRAPPERS = (
    "peft.peft_model.PeftModel",
    "peft.peft_model.PeftModelForCausalLM",
    "peft.tuners.lora.model.LoraModel",
)


def check_unwatched(modules: Iterable[nn.Module], trains: bool = False) -> None:
    """Raises UnsupportedError if anything depends on those modules being called.

    Parents come before their children. Ops that train apply LoRAs' dropout, and no other.
    """
    of_loras: set[nn.Module] = set()
    for module in modules:
        kind = type(module)
        # transformers leaves hooks on blocks, attention and routers.
        is_captured = hasattr(kind, "why_code_differs") or kind.__name__.endswith("TopKRouter")
        refuse_if(module, "is compiled" if is_compiled(module) else None)
        refuse_if(module, reasons.why_watched(module, is_captured))
        refuse_if(module, None if module in of_loras else reasons.why_random(module))
        if reason := reasons.why_replaced(stock_forward(module)):
            raise UnsupportedError(module, f"runs other code: {reason}")
        for name, part in children_of(module).items():
            if "drop" not in name:
                continue
            parts = part.values() if isinstance(part, nn.ModuleDict) else [part]
            if trains and name == "lora_dropout":
                of_loras.update(parts)
            if any(type(each) not in (nn.Dropout, nn.Identity) for each in parts):
                raise UnsupportedError(part, reasons.unknown(part))


def check_wrappers(module: nn.Module, inner: nn.Module) -> None:
    """Checks what lies around the transformers model `inner`, in the module that a caller gave."""
    wrappers = modules_of(module, outside=inner)
    check_unwatched(wrappers)
    for wrapper in wrappers:
        if class_name(wrapper) not in _PEFT_WRAPPERS:
            raise UnsupportedError(wrapper, reasons.unknown(wrapper))
