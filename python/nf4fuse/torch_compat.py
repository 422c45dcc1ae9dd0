"""Every private name of torch's that we use, so that a new torch can break this file alone."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module


def _private(name: str) -> Any:
    """That attribute of torch._C. If it is gone, only the calls that need it fail."""

    def missing(*_: object) -> NoReturn:
        raise ImportError(
            f"nf4fuse needs torch._C.{name}, which torch {torch.__version__} lacks; upgrade "
            "nf4fuse, or install an older torch"
        )

    return getattr(torch._C, name, missing)


LIBRARY = torch._C.__file__

_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)  # torch 2.16 has dropped torch.jit.trace
is_any_autocast_on: Callable[[], bool] = _private("_is_any_autocast_enabled")
# Params4bit's __torch_function__ would cost more than a small product does.
without_subclasses = _private("DisableTorchFunctionSubclass")
without_view_tracking = _private("_AutoDispatchBelowADInplaceOrView")


def active_transform() -> str | None:
    """The name of one that needs to see every operation, as no tracer can follow the kernels.

    torch.compile gets registered ops.
    """
    if torch.compiler.is_compiling():
        return None
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if _is_jit_tracing():
        return "tracing"
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:  # make_fx
        return "tracing"
    return None


def is_traced() -> bool:
    """Whether torch.compile or a transform is following the call."""
    return torch.compiler.is_compiling() or active_transform() is not None


def needs_grad(tensors: Iterable[Tensor | None]) -> bool:
    """Whether autograd would record an operation on these."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The kernels compute in x's dtype whatever autocast says, so their torch twins must too."""
    # torch 2.11 cannot compile the question.
    if device.type in ("cpu", "cuda") or torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def children_of(module: nn.Module) -> dict[str, Any]:
    """A module's children by name. nn.Module's own look-up is slow."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def modules_of(root: nn.Module, outside: nn.Module | None = None) -> list[nn.Module]:
    """The modules of `root.modules()`, a level at a time. It is several times as fast.

    It leaves out the module `outside`, and what lies in that.
    """
    found: list[Any] = [] if root is outside else [root]
    seen = {id(root), id(outside), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that see a module's output."""
    return list(module._forward_hooks.values())


def has_other_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(_module._has_any_global_hook())


def tables_of(module: nn.Module) -> list[dict[Any, Any]]:
    """The dicts in which a module keeps its children, its tensors and its forward hooks."""
    hooks = module._forward_hooks, module._forward_pre_hooks
    return [module._modules, module._parameters, module._buffers, *hooks]


def backward_hook_tables(modules: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    """The dicts of the modules' backward hooks, and of the global ones."""
    own = [table for m in modules for table in (m._backward_hooks, m._backward_pre_hooks)]
    return [*own, _module._global_backward_hooks, _module._global_backward_pre_hooks]


def global_hook_tables() -> list[dict[Any, Any]]:
    return [_module._global_forward_hooks, _module._global_forward_pre_hooks]


def is_compiled(module: nn.Module) -> bool:
    replaced = hasattr(module.forward, "_torchdynamo_orig_callable")
    return replaced or module._compiled_call_impl is not None


class SeesMoves:
    """Put before nn.Module among a class's bases, it is told of `to`, `cuda` and their like."""

    def _before_move(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._before_move()
        return super()._apply(*args, **kwargs)  # type: ignore[misc]


class SavesEntries:
    """Put before nn.Module among a class's bases, it adds entries to the state dict."""

    def _entries(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        destination.update({prefix + name: tensor for name, tensor in self._entries().items()})


class ModuleWithEntries(SavesEntries, nn.Module):
    """A module that also loads such entries, which have the names ENTRIES."""

    ENTRIES: tuple[str, ...]

    def _load_entries(self, entries: dict[str, Tensor], prefix: str, assigns: bool) -> list[str]:
        """Gives the names that are missing, or raises ValueError."""
        raise NotImplementedError

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        own = {
            name: state_dict[prefix + name] for name in self.ENTRIES if prefix + name in state_dict
        }
        rest = {key: value for key, value in state_dict.items() if key[len(prefix) :] not in own}
        lists = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, *lists)
        assigns = bool(local_metadata.get("assign_to_params_buffers"))
        try:
            missing_keys += [prefix + name for name in self._load_entries(own, prefix, assigns)]
        except ValueError as error:
            error_msgs.append(str(error))
