"""Why a module must run its own code. A `why_` function gives the reason, or else None."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from .. import bnb
from ..torch_compat import (
    children_of,
    forward_hooks,
    has_global_hooks,
    has_other_hooks,
    parameters_of,
)
from .forwards import wraps_class_forward

_NF4_LORA = "peft.tuners.lora.bnb.Linear4bit"
_DENSE_LORA = "peft.tuners.lora.layer.Linear"
_NF4_LINEARS = ("bitsandbytes.nn.modules.Linear4bit", "bitsandbytes.nn.modules.LinearNF4")

OTHER_CODE = "this version of transformers has other code for it than 5.25 to 5.27 have"

# Of transformers and PEFT, for gradient checkpointing. They change no value.
_MARKS_FOR_GRADIENTS = ("make_inputs_require_grads", "make_inputs_require_grad")


class UnsupportedError(ValueError):
    """No op computes what the module does. The reason follows the module's name in a sentence."""

    def __init__(self, module: object, reason: str) -> None:
        super().__init__(module, reason)
        self.module = module
        self.reason = reason

    def __str__(self) -> str:
        return f"a {type(self.module).__name__} {self.reason}"

    def explain(self, root: nn.Module) -> str:
        names = (name for name, module in root.named_modules() if module is self.module)
        return f"{next(names, '') or 'the model'} {self.reason}"


def refuse_if(module: object, reason: str | None) -> None:
    if reason:
        raise UnsupportedError(module, reason)


def child(module: nn.Module, name: str) -> Any:
    if (found := children_of(module).get(name)) is None:
        raise UnsupportedError(module, f"has no module {name}")
    return found


@contextlib.contextmanager
def reading(module: nn.Module) -> Iterator[None]:
    """Guards a family's function, which takes it for granted that the module has its parts."""
    try:
        yield
    except AttributeError as error:
        owner = error.obj if isinstance(error.obj, nn.Module) else module
        reason = f"is a {type(owner).__name__} with no {error.name}"
        raise UnsupportedError(owner, reason) from error


def stock_class(kind: type) -> type:
    """The class that `patch` made `kind` from, or `kind` itself."""
    found: type = getattr(kind, "stock_class", kind)
    # Someone else's subclass inherits the attribute. torch.compile cannot follow `vars(kind)`.
    return found if kind.__bases__[-1] is found else kind


def class_name(module: nn.Module) -> str:
    """Modules are known by their exact class: a subclass or a look-alike may compute otherwise."""
    kind = stock_class(type(module))
    return f"{kind.__module__}.{kind.__name__}"


def unknown(module: object) -> str:
    return f"is a {type(module).__name__}, which may compute something else"


def stock_forward(module: nn.Module) -> list[tuple[Any, str]]:
    """Its class and the name of its forward, if that is transformers' code."""
    kind = stock_class(type(module))
    return [(kind, "forward")] if kind.__module__.startswith("transformers.") else []


def why_replaced(functions: Sequence[tuple[Any, str]]) -> str | None:
    """Libraries such as Unsloth replace code at run time. A function is an owner and a name."""
    for owner, name in functions:
        if not _is_stock(getattr(owner, name)):
            return f"{owner.__name__.rpartition('.')[2]}.{name} was replaced"
    return None


@functools.lru_cache(256)
def _is_stock(function: Any) -> bool:
    # functools.wraps copies a function's __module__, but not its globals.
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    if home.partition(".")[0] not in ("transformers", "kernels", "torch"):
        return False
    return not hasattr(function, "__wrapped__") or _is_stock(function.__wrapped__)


def why_not_nf4(module: nn.Module) -> str | None:
    if not bnb.why_not_nf4(parameters_of(module).get("weight")):  # the usual case, and quick
        return None
    if bnb.is_adapter(module):
        return "has an adapter"
    if isinstance(module, nn.Linear) and not hasattr(module, "compute_dtype"):
        return "is dense"
    return f"is not NF4: {bnb.why_unreadable(module) or 'its weight is no parameter'}"


def why_not_plain_nf4(module: nn.Module) -> str | None:
    return why_not_nf4(module) or (None if class_name(module) in _NF4_LINEARS else unknown(module))


def why_not_plain_lora(wrapper: Any) -> str | None:
    if class_name(wrapper) not in (_NF4_LORA, _DENSE_LORA):
        return f"has an adapter that is no plain LoRA ({class_name(wrapper)})"
    for name in wrapper.active_adapters:
        if name in wrapper.lora_variant and not wrapper.disable_adapters and not wrapper.merged:
            variant = type(wrapper.lora_variant[name]).__name__
            return f"has an adapter that is no plain LoRA ({variant})"
    return None


def why_projection_is_called(child: Any) -> str | None:
    """None if it is an NF4 layer, with any plain LoRAs, that nothing watches."""
    if bnb.is_adapter(child):
        if reason := why_not_plain_lora(child) or why_watched(child):
            return reason
        child = child.base_layer
    return why_not_nf4(child) or why_watched(child) or why_not_plain_nf4(child)


def has_live_hook(module: nn.Module) -> bool:
    """Whether it has a forward hook that does anything.

    transformers leaves forward hooks behind, which are idle unless a call asks for outputs.
    """
    hooks = forward_hooks(module)
    return any([getattr(hook, "__name__", None) != "output_capturing_hook" for hook in hooks])


def _only_marks_for_gradients(hook: Any) -> bool:
    library = getattr(hook, "__module__", "").partition(".")[0]
    is_named_so = getattr(hook, "__name__", None) in _MARKS_FOR_GRADIENTS
    return is_named_so and library in ("transformers", "peft", "trl")


def why_watched(module: nn.Module, ignore_idle: bool = False) -> str | None:
    """None if calling the module would run its class's forward, and nothing else that matters."""
    hooks = forward_hooks(module)
    if isinstance(module, nn.Embedding):
        hooks = [hook for hook in hooks if not _only_marks_for_gradients(hook)]
    is_hooked = hooks and (not ignore_idle or has_live_hook(module))
    if is_hooked or has_other_hooks(module):
        return "has a hook"
    if has_global_hooks():
        return "is watched by a global hook"
    if "forward" not in module.__dict__:
        return None
    is_plain = class_forward_runs(module) or wraps_class_forward(module)
    return None if is_plain and not is_offloaded(module) else "has a forward of its own"


def why_random(module: nn.Module) -> str | None:
    """Whether it applies dropout or noise, by a setting of its own or as a module for that."""
    if not module.training:
        return None
    settings = list(vars(module).items())  # another thread may add to them
    rates = [value for name, value in settings if "dropout" in name or "jitter" in name]
    rates += [module.p] if isinstance(module, nn.Dropout) else []
    is_random = any(isinstance(rate, (int, float)) and rate > 0 for rate in rates)
    return "is training with dropout" if is_random else None


def class_forward_runs(module: nn.Module) -> bool:
    """A forward on the instance hides the class's, unless it is bound to it.

    accelerate installs one that calls `_old_forward`, and leaves that behind with its hook gone.
    """
    state = vars(module)
    if "forward" not in state:
        return True
    forward = state["_old_forward" if "_hf_hook" in state else "forward"]
    return getattr(forward, "__func__", None) is type(module).forward


def is_offloaded(module: nn.Module) -> bool:
    """Whether accelerate's hook does more than move inputs, as it does with several GPUs."""
    hook = vars(module).get("_hf_hook")
    return hook is not None and (type(hook).__name__ != "AlignDevicesHook" or hook.offload)
