"""Whether a kernel may read a child's weight in place of calling the child."""

import torch
from torch import nn

from .. import bnb


def why_not_nf4(module: nn.Module) -> str | None:
    if not bnb.why_not_nf4(module._parameters.get("weight")):  # the usual case, and quick
        return None
    if bnb.is_adapter(module):
        return "has an adapter"
    if isinstance(module, nn.Linear) and not hasattr(module, "compute_dtype"):
        return "is dense"
    return f"is not NF4: {bnb.why_unreadable(module) or 'its weight is no parameter'}"


def has_live_hook(module: nn.Module) -> bool:
    """transformers leaves forward hooks behind, which are idle unless a call asks for outputs."""
    hooks = module._forward_hooks.values()
    return any([getattr(hook, "__name__", None) != "output_capturing_hook" for hook in hooks])


def why_watched(module: nn.Module, ignore_idle: bool = False) -> str | None:
    """None if calling the module would run its class's forward, and nothing else that matters."""
    if (
        (module._forward_hooks and (not ignore_idle or has_live_hook(module)))
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    ):
        return "has a hook"
    if torch.nn.modules.module._has_any_global_hook():
        return "is watched by a global hook"
    if "forward" in module.__dict__ and not (
        class_forward_runs(module) and _only_moves_inputs(module)
    ):
        return "has a forward of its own"
    return None


def class_forward_runs(module: nn.Module) -> bool:
    """A forward on the instance hides the class's, unless it is bound to it.

    accelerate installs one that calls `_old_forward`, and leaves that behind with its hook gone.
    """
    state = vars(module)
    if "forward" not in state:
        return True
    forward = state["_old_forward" if "_hf_hook" in state else "forward"]
    return getattr(forward, "__func__", None) is type(module).forward


def _only_moves_inputs(module: nn.Module) -> bool:
    """With several GPUs, accelerate hooks every layer to move inputs that are already there."""
    hook = vars(module).get("_hf_hook")
    return hook is None or (type(hook).__name__ == "AlignDevicesHook" and not hook.offload)
