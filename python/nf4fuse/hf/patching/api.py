"""Swaps the classes of a model's modules. Values, state-dict keys and hooks stay as they are."""

import functools
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ... import backends, bnb
from ...backends import ground, trust
from ...checks import require_extra
from ...distributed.share import share_of
from ...errors import FallbackWarning
from ...torch_compat import children_of
from ...training import trainers
from .. import trial
from ..description.layers import HALVES
from ..experts import NF4Experts, dense_bytes
from ..forwards import remove_our_loss
from ..multimodal import text_uses
from ..reasons import class_forward_runs, stock_class, why_not_nf4, why_not_plain_lora
from ..snapshot import SLOT
from ..weights.floats import float_layers
from ..weights.mapped import copy_if_room
from .prepared import forget

CPU_KERNEL = "support_avx512bf16_for_cpu"  # bitsandbytes' own, which repacks a weight in place
DENSE_EXPERTS = "its experts are dense; load the model with quantize_experts=True"
_HOW_TO_LOAD = (
    "Load it with nf4fuse.load, or with "
    "BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4')."
)


@dataclass
class Report:
    """What `patch` did, by module name."""

    fused: list[str] = field(default_factory=list)  # attention modules
    linears: list[str] = field(default_factory=list)  # NF4 layers that our kernels compute
    skipped: dict[str, str] = field(default_factory=dict)  # what runs stock code, and why
    blocks: list[str] = field(default_factory=list)  # decoder blocks that are fused as a whole
    losses: tuple[str, ...] = ()  # a trainer's models whose loss needs no logits

    def include(self, other: "Report", prefix: str) -> None:
        self.fused += [prefix + name for name in other.fused]
        self.linears += [prefix + name for name in other.linears]
        self.skipped |= {prefix + name: reason for name, reason in other.skipped.items()}
        self.blocks += [prefix + name for name in other.blocks]

    def __str__(self) -> str:
        text = f"{len(self.fused)} attention modules fused, {len(self.linears)} NF4 layers patched"
        if self.losses:
            text += f", and the loss of {' and '.join(self.losses)}"
        if not self.skipped:
            return text
        name, reason = next(iter(self.skipped.items()))
        return f"{text}; {len(self.skipped)} modules skipped, such as {name}: {reason}"


def patch(model: Any, strict: bool = False) -> Report:
    """Makes the model's NF4 layers and attention modules run on our kernels, in place.

    On a GPU, or with a library newer than our tests, it first checks them against stock. If that
    fails, or the device has no kernels, the model stays stock, with a FallbackWarning.

    Args:
        model: or a trainer of transformers or TRL. Its models are patched, and its loss is then
            computed as by `token_logprobs`.
        strict: if anything would be skipped, raise ValueError and change nothing.
    """
    if trainers.is_trainer(model):
        return _patch_trainer(model, strict)
    _check_model(model)
    try:
        from . import generation, modules  # noqa: F401, which import the other libraries' names
    except (AttributeError, ImportError) as error:
        reason = f"a library has changed ({trust.summary(error)}); {trust.HOW_TO_REPORT}"
        return _leave_stock(model, ["the model"], reason, strict)

    report = _survey(model)
    if not report.linears:
        message = f"the model has no NF4 layer ({report}). {_HOW_TO_LOAD}"
        if strict:
            raise ValueError(f"strict=True, but {message}")
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return report
    if strict and report.skipped:
        raise ValueError(
            f"strict=True, but the model cannot be fully patched: {report}. Remove the cause, or "
            "pass strict=False to run stock code there; report.skipped then lists every reason."
        )

    copy_if_room(model)
    _swap_classes(model, report)
    is_split = any(map(share_of, model.modules()))  # then stock code cannot run it
    if not is_split and (reason := _why_distrusted(model, report)):
        stock = _leave_stock(model, [*report.fused, *report.linears], reason, strict)
        return Report(skipped=stock.skipped | report.skipped)
    return report


def _patch_trainer(trainer: Any, strict: bool) -> Report:
    models = trainers.models_of(trainer)
    scored = [name for name in ("model", "ref_model") if name in models]
    reasons = {name: trainers.why_stock_loss(trainer, models[name]) for name in scored}
    stock_models = [each for each in models.values() if not _is_patched(each)]
    report = Report()
    try:
        for name, model in models.items():
            report.include(patch(model, strict), "" if name == "model" else f"{name}.")
        for name, reason in reasons.items():
            if reason := reason or trainers.why_not_flat(trainer, models[name]):
                report.skipped = {f"the loss of {name}": reason} | report.skipped
            else:
                report.losses += (name,)
        if strict and report.skipped:
            raise ValueError(f"strict=True, but the trainer cannot be fully patched: {report}")
    except ValueError:
        for model in stock_models:
            unpatch(model)
        raise
    for name in report.losses:
        trainers.fuse_loss(trainer, models[name])
    return report


def _is_patched(model: nn.Module) -> bool:
    return any(type(module) is not stock_class(type(module)) for module in model.modules())


def unpatch(model: Any) -> None:
    """Undoes `patch`, for a model or a trainer. One that is not patched stays as it is."""
    if trainers.is_trainer(model):
        trainers.restore_methods(model)
        for each in trainers.models_of(model).values():
            unpatch(each)
        return
    _check_model(model)
    if any(map(share_of, model.modules())):
        raise ValueError("a model that tensor_parallel has split cannot be unpatched")
    for name, module in model.named_modules():
        state = vars(module)
        stock = stock_class(type(module))
        has_our_forward = type(module).forward is not stock.forward  # type: ignore[attr-defined]
        if has_our_forward and not class_forward_runs(module):
            message = f"{name} stays patched: it was given a forward that may call the patched one"
            warnings.warn(message, stacklevel=2)
            continue
        if "_nf4fuse_cpu_kernel" in state:
            state[CPU_KERNEL] = state.pop("_nf4fuse_cpu_kernel")
        if type(module) is not stock:
            _set_class(module, stock)
            state.pop("_nf4fuse_skipped", None)
            forget(module)
        state.pop(SLOT, None)
        remove_our_loss(module)


def _swap_classes(model: nn.Module, report: Report) -> None:
    from .generation import generating_class
    from .modules import FusedBlock, FusedHead, fused_class

    for name, module in model.named_modules():
        state = vars(module)
        state.pop("uses_reference", None)
        if CPU_KERNEL in state and why_not_nf4(module) is None:
            bnb.read(module)  # undoes a repack
            state.setdefault("_nf4fuse_cpu_kernel", state[CPU_KERNEL])
            state[CPU_KERNEL] = False
        kind: type = type(module)
        if generating := generating_class(kind):
            module.__class__ = generating
        if (fused := fused_class(kind)) and class_forward_runs(module):
            _set_class(module, fused)
            state["_nf4fuse_skipped"] = report.skipped.get(name)
    for name, module in model.named_modules():
        head = children_of(module).get("lm_head") or children_of(module).get("embed_out")
        if type(head) is nn.Linear and class_forward_runs(head):
            _set_class(head, FusedHead)
        if isinstance(module, FusedBlock) and module.is_fusable():
            report.blocks.append(name)


def _why_distrusted(model: nn.Module, report: Report) -> str:
    """Why the patched model may not run here, or "". On tested ground, nothing is run for that."""
    inputs = _inputs_of(model, report)
    for like in inputs:
        if isinstance(reason := backends.find(None, like), str):
            return reason
    if not any(map(trial.is_needed, inputs)):
        return ""
    try:
        inner = trial.text_model_in(model)
        ours = functools.partial(trial.own_outputs, inner)
        return trial.why_unlike_stock(inner, "the patched model", ours)
    except trial.NoYardstickError as error:
        # The ops have passed. Only attention and blocks stand in for code that may have changed.
        if report.fused and (version := ground.untested_libraries().get("transformers")):
            return f"it cannot be compared with the stock code of transformers {version} ({error})"
    return ""


def _inputs_of(model: nn.Module, report: Report) -> list[Tensor]:
    """An empty tensor of each device and dtype that the NF4 layers are known to compute in."""
    # That of its first floats, which are the embedding's if it has one.
    floats = (p for p in model.parameters() if p.is_floating_point() and bnb.why_not_nf4(p))
    own = next((parameter.dtype for parameter in floats), None)
    kinds: set[tuple[torch.device, torch.dtype]] = set()
    for name in report.linears:
        layer: Any = model.get_submodule(name)
        dtype = layer.compute_dtype if layer.compute_dtype in HALVES else own
        if dtype and not layer.weight.is_meta:
            kinds.add((layer.weight.device, dtype))
    return [torch.empty(0, dtype=dtype, device=device) for device, dtype in kinds]


def _leave_stock(model: nn.Module, names: list[str], reason: str, strict: bool) -> Report:
    unpatch(model)
    if strict:
        raise ValueError(f"strict=True, but the model must run stock code: {reason}")
    for module in model.modules():
        if isinstance(module, NF4Experts):
            module.uses_reference = True
    trust.warn(reason)
    return Report(skipped=dict.fromkeys(names, reason))


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module or a trainer, got {type(model).__name__}")
    require_extra("hf", "transformers", "bitsandbytes")


def _survey(model: nn.Module) -> Report:
    from bitsandbytes.nn import Linear4bit

    from .modules import FusedAttentionModule, fused_class

    report = Report()
    normally_dense = _normally_dense(model)
    for name, module in model.named_modules():
        kind = stock_class(type(module))
        fused = fused_class(kind)
        is_attention = fused is not None and issubclass(fused, FusedAttentionModule)
        if is_attention or (fused and isinstance(module, Linear4bit)):
            own_forward = not class_forward_runs(module)
            reason = "it has a forward of its own" if own_forward else fused.why_stock(module)
            if not reason:
                (report.fused if is_attention else report.linears).append(name)
        elif bnb.is_adapter(module):
            quantized = isinstance(module.get_base_layer(), Linear4bit)
            reason = (cause := quantized and why_not_plain_lora(module)) and f"it {cause}"
        elif isinstance(module, Linear4bit) or kind.__name__.endswith("Attention"):
            reason = f"{kind.__name__} is not supported"
        elif isinstance(module, nn.Linear) and module not in normally_dense:
            reason = f"it {why_not_nf4(module)}"
        elif dense_bytes(module):
            reason = DENSE_EXPERTS
        else:
            continue
        if reason and text_uses(model, name):
            report.skipped[name] = reason
    return report


def _normally_dense(model: nn.Module) -> set[nn.Module]:
    """Routers and their like, adapters' own matrices, and heads, which lie outside a base."""
    found = set(map(model.get_submodule, float_layers(model)))
    for module in model.modules():
        if bnb.is_adapter(module):
            base = module.get_base_layer()  # type: ignore[operator]
            found |= set(module.modules()) - {base}
        elif hasattr(type(module), "base_model_prefix"):
            found |= set(module.modules()) - set(module.base_model.modules())  # type: ignore[union-attr]
    return found


def _set_class(module: nn.Module, kind: Any) -> None:
    state = vars(module)
    for name in ("forward", "_old_forward"):  # accelerate's, still bound to the old class
        if getattr(state.get(name), "__func__", None) is type(module).forward:
            state[name] = kind.forward.__get__(module)
    module.__class__ = kind
