"""transformers' standard experts module, with its weights in NF4.

Each weight stays one parameter, a Params4bit of [experts, out, in]. So the state dict has the keys
that `bitsandbytes.nn.parametrize` gives a bare parameter, and the module needs none of its hooks.
"""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import bnb
from ..backends.experts import Stack
from ..backends.projection import LoRA
from ..backends.reference.experts import add_terms
from ..nf4 import NF4Weight
from ..ops.experts import project_experts
from ..torch_compat import SavesEntries
from .gate import has_kernels
from .reasons import class_name

PARAMETER_LORA = "peft.tuners.lora.layer.ParamWrapper"
NF4_PARAMETER_LORA = "nf4fuse.hf.expert_loras.ParamWrapper"
_SETTINGS = ("has_gate", "has_bias", "is_transposed")  # from `use_experts_implementation`


def stack_names(module: Any) -> tuple[str, ...]:
    """The names of a standard experts module's two weights. Any other module has none."""
    state = vars(module)
    if not all(name in state for name in _SETTINGS):
        return ()
    names = "gate_up_proj" if state["has_gate"] else "up_proj", "down_proj"
    return names if all(isinstance(getattr(module, name, None), Tensor) for name in names) else ()


def dense_bytes(module: nn.Module) -> int:
    """The size of a module's experts, if they are floats."""
    names = () if isinstance(module, NF4Experts) else stack_names(module)
    return sum(getattr(module, name).nbytes for name in names)


def read_stack(module: Any, name: str) -> Stack:
    """One of the module's NF4 weights, on the parameter's own bytes."""
    parameter = getattr(module, name)
    if reason := bnb.why_not_nf4(parameter):
        raise ValueError(
            f"{name} of this {type(module).__name__} was replaced by something that is not NF4: "
            f"{reason}"
        )
    experts, N, K = parameter.quant_state.shape
    return Stack(NF4Weight._of_parameter(parameter, (experts * N, K)), experts)


def quantize_parameter(floats: Tensor, nested: bool) -> Any:
    """The Params4bit for floats of [out, in], or of [experts, out, in]."""
    weight = NF4Weight.quantize(floats.flatten(0, -2))
    return as_parameter(weight, floats.shape, floats.dtype, nested)


def as_weight(parameter: Any) -> NF4Weight:
    """The matrix on a Params4bit's bytes. A stack's experts are ranges of its rows."""
    shape = parameter.quant_state.shape
    return NF4Weight._of_parameter(parameter, (shape[:-1].numel(), shape[-1]))


def as_parameter(
    weight: NF4Weight, shape: tuple[int, ...], dtype: torch.dtype, nests: bool = False
) -> Any:
    """A Params4bit on the bytes of a weight with plain scales, which it may go on to nest."""
    from bitsandbytes import functional
    from bitsandbytes.nn import Params4bit

    absmax = weight.absmax
    offset = None
    groups = None
    if nests:
        offset = absmax.mean()
        absmax, groups = functional.quantize_blockwise(absmax - offset, blocksize=256)
    code = functional.get_4bit_type("nf4", device=weight.device)
    facts = torch.Size(shape), code, weight.blocksize, "nf4", dtype, offset, groups
    state = functional.QuantState(absmax, *facts)
    options = {"quant_type": "nf4", "compress_statistics": nests, "bnb_quantized": True}
    return Params4bit(weight.packed[:, None], False, state, weight.blocksize, **options)


class NF4Experts(SavesEntries):
    """A module's experts in NF4. The second base is a class of transformers'.

    No stock code can run it, so `unpatch` leaves it as it is.
    """

    float_class: ClassVar[type]
    uses_reference = False  # where the rest of its model runs stock code

    def forward(
        self: Any,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        loras: Mapping[str, tuple[LoRA, ...]] | None = None,
    ) -> Any:
        """The wrappers of expert_loras.py pass their `loras`, by the name of a weight."""
        loras = loras or {}
        up, down = stack_names(self)
        x = hidden_states.float() if hidden_states.dtype is torch.float64 else hidden_states
        y = self._product(up, x, top_k_index, loras.get(up, ()))
        y = self._apply_gate(y) if self.has_gate else self.act_fn(y)
        y = self._product(down, y, top_k_index.reshape(-1, 1), loras.get(down, ()))
        if getattr(self, "has_post_expert_norm", False):
            y = self._apply_post_expert_norm(y, top_k_index.flatten())
        y = y.unflatten(0, top_k_index.shape).float() * top_k_weights[..., None]
        return y.sum(1).to(hidden_states.dtype)

    def _product(
        self: Any, name: str, x: Tensor, choices: Tensor, loras: tuple[LoRA, ...]
    ) -> Tensor:
        """Multiplies each token by its chosen experts, and gives [pairs, out]."""
        backend = "reference" if self.uses_reference or not has_kernels(x.device, x.dtype) else None
        y = project_experts(x, stack := read_stack(self, name), choices, backend)
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return add_terms(y, x, stack._replace(bias=bias, loras=loras), choices).flatten(0, 1)

    def _entries(self: Any) -> dict[str, Tensor]:
        states = {
            name: getattr(getattr(self, name), "quant_state", None) for name in stack_names(self)
        }
        return {
            f"{name}.{key}": tensor
            for name, state in states.items()
            if state is not None  # as it is while the model loads
            for key, tensor in state.as_dict(packed=True).items()
        }

    def __reduce_ex__(self: Any, _: object) -> tuple[Any, ...]:
        return _new, (self.float_class,), self.__getstate__()


@functools.cache
def nf4_class(kind: Any) -> Any:
    """The NF4 subclass of an experts module.

    It keeps the name, by which accelerate and FSDP look for a class.
    """
    _watch_for_wrappers()
    return type(kind.__name__, (NF4Experts, kind), {"__module__": __name__, "float_class": kind})


@functools.cache
def _watch_for_wrappers() -> None:
    """Has torch report each new child of a module, from the first NF4 experts on.

    PEFT tells a module nothing of its wrapper, and sizes the factors before anyone else sees that.
    """
    nn.modules.module.register_module_module_registration_hook(_adopt_wrapper)


def _adopt_wrapper(parent: nn.Module, name: str, child: Any) -> None:
    """Gives our class to a wrapper that PEFT is building around NF4 experts."""
    if name != "base_layer" or class_name(parent) != PARAMETER_LORA:
        return
    if isinstance(child.get_base_layer() if bnb.is_adapter(child) else child, NF4Experts):
        from .expert_loras import ParamWrapper  # which imports PEFT

        parent.__class__ = ParamWrapper


def _new(kind: type) -> Any:
    """Pickles name this function."""
    return object.__new__(nf4_class(kind))
