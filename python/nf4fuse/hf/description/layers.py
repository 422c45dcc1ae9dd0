"""Reads a linear layer, a norm or an activation as the kernels' arguments."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import bnb
from ...backends.projection import LoRA, Norm, Segment, whole_segment
from ...checks import FLOAT_DTYPES, check_storage
from ...nf4 import NF4Weight
from .. import reasons
from ..families.registry import FAMILIES
from ..reasons import UnsupportedError, class_name, refuse_if

HALVES = (torch.bfloat16, torch.float16)
_LINEAR = "torch.nn.modules.linear.Linear"
_DENSE = (_LINEAR, "transformers.models.falcon.modeling_falcon.FalconLinear")


_LAYER_NORM = "torch.nn.modules.normalization.LayerNorm"
_RMS_NORMS = {f"{family.home}.{family.norm_class}": family.norm for family in FAMILIES}
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.models.bloom.modeling_bloom.BloomGelu": "gelu_tanh",
}


def active_loras(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()  # as PEFT's forward does
    names = () if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters
    return [name for name in names if name in wrapper.lora_A]


def is_known_norm(module: Any) -> bool:
    name = class_name(module)
    if name in _RMS_NORMS and not has_weight(module):
        return True
    return (name == _LAYER_NORM or name in _RMS_NORMS) and module.weight is not None


def has_weight(norm: Any) -> bool:
    return bool(vars(norm).get("with_scale", True))


def read_norm(module: Any) -> Norm:
    name = class_name(module)
    if name == _LAYER_NORM:
        return Norm(module.weight, module.bias, module.eps, centers=True)
    kind = _RMS_NORMS[name]
    return Norm(module.weight, None, _eps_of(module), kind.offset, rounds_once=kind.rounds_once)


def _eps_of(norm: Any) -> float:
    eps: float = norm.variance_epsilon if "variance_epsilon" in vars(norm) else norm.eps
    return eps


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast computes in on that device, or None where it is off."""
    if device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)


class LayerReader:
    """Reads modules as the kernels' arguments, for input of one dtype on one device.

    What no op computes raises UnsupportedError. It gives the modules' own memory and never a copy,
    so an edit in place is not missed.

    Args:
        widest_head: the back end's limit, if it has one.
        widens: among float32, a layer that bitsandbytes computes in 16 bits may take float32.
        trains: it gives the parameters themselves, for their gradients, and LoRAs' dropout.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        widest_head: int | None = None,
        widens: bool = False,
        trains: bool = False,
    ) -> None:
        self.trains = trains
        self.dtype = dtype
        self.device = device
        self.widest_head = widest_head
        self.has_widened = False
        self._widens = widens and dtype is torch.float32

    def linear(self, module: Any) -> Segment:
        loras: tuple[LoRA, ...] = ()
        if bnb.is_adapter(module):
            refuse_if(module, reasons.why_not_plain_lora(module))
            loras = tuple(self.lora(module, name) for name in active_loras(module))
            if len({t.dtype for lora in loras for t in (lora.down, lora.up)}) > 1:
                raise UnsupportedError(module, "has LoRAs of several dtypes")
            module = module.base_layer
        if not isinstance(module, nn.Module):
            raise UnsupportedError(module, reasons.unknown(module))
        weight = self.weight(module) if class_name(module) in _DENSE else self._nf4(module)
        if any((len(lora.up), lora.down.shape[1]) != tuple(weight.shape) for lora in loras):
            raise UnsupportedError(module, "has a LoRA of another shape")
        return whole_segment(weight, self.bias(module, weight.shape[0]))._replace(loras=loras)

    def norm(self, module: Any, weight: Tensor | None = None, width: int = 0) -> Norm:
        """Reads a norm. One with no weight of its own takes the given one, or `width` ones."""
        if not is_known_norm(module):
            raise UnsupportedError(module, reasons.unknown(module))
        if not has_weight(module):
            return Norm(self._stand_in(module, weight, width), None, _eps_of(module))
        refuse_if(module, None if weight is None else "has a weight of its own")
        floats = self.floats(module, module.weight, 1)
        norm = read_norm(module)
        if not norm.rounds_once:  # or else its weight's dtype changes nothing
            self.in_own_dtype(module, floats)
        return norm._replace(bias=self.bias(module, len(norm.weight))) if norm.centers else norm

    def _stand_in(self, norm: Any, weight: Tensor | None, width: int) -> Tensor:
        if weight is not None:
            return self.in_own_dtype(norm, self.floats(norm, weight, 1))
        refuse_if(norm, None if width else "has no weight")
        with torch.inference_mode(False):  # a later call may be outside that mode
            return torch.ones(width, dtype=self.dtype, device=self.device)

    def vector(self, module: Any, tensor: Any, size: int) -> Tensor:
        """One of its parameters or buffers, in any dtype of floats."""
        floats = self.floats(module, tensor, 1)
        if len(floats) != size:
            raise UnsupportedError(module, f"has a tensor of {len(floats)} values, and not {size}")
        return floats

    def activation(self, module: Any) -> str:
        if type(module) is nn.GELU:
            return "gelu_tanh" if module.approximate == "tanh" else "gelu"
        if class_name(module) not in _ACTIVATIONS:
            raise UnsupportedError(module, reasons.unknown(module))
        return _ACTIVATIONS[class_name(module)]

    def weight(self, module: Any, ndim: int = 2) -> Tensor:
        return self.in_own_dtype(module, self.floats(module, module.weight, ndim))

    def in_own_dtype(self, module: Any, weight: Tensor) -> Tensor:
        if weight.dtype is not self.dtype:
            raise UnsupportedError(module, f"has a weight of {weight.dtype} among {self.dtype}")
        return weight

    def _nf4(self, module: Any) -> NF4Weight:
        refuse_if(module, reasons.why_not_plain_nf4(module))
        is_narrower = module.compute_dtype in HALVES and module.compute_dtype is not self.dtype
        if is_narrower and not self._widens:
            raise UnsupportedError(module, f"computes in {module.compute_dtype} among {self.dtype}")
        self.has_widened |= is_narrower
        return self.shared(module, module.weight, NF4Weight.from_bitsandbytes(module))

    def shared(self, module: Any, parameter: Any, weight: NF4Weight) -> NF4Weight:
        """The weight, if it is the parameter's own memory."""
        self._check_device(module, weight.packed)
        weight._check_intact()
        _, *scales = tensors = bnb.tensors_of(parameter)
        is_converted = weight._nested and scales[-1].dtype is not torch.float32
        if is_converted or not all(tensor.is_contiguous() for tensor in tensors):
            raise UnsupportedError(module, "has codes or scales in an unusual layout")
        return weight

    def lora(self, wrapper: Any, name: str) -> LoRA:
        down = wrapper.lora_A[name]
        up = wrapper.lora_B[name]
        for layer in (down, up):
            if class_name(layer) != _LINEAR or layer.bias is not None:
                raise UnsupportedError(layer, "is no plain matrix")
        if isinstance(wrapper.scaling[name], Tensor):  # which may be trained, or edited in place
            raise UnsupportedError(wrapper, "has a LoRA whose scaling is a tensor")
        matrices = (self.floats(layer, layer.weight, 2) for layer in (down, up))
        dropout = wrapper.lora_dropout[name]
        rate = float(getattr(dropout, "p", 0)) if self.trains and dropout.training else 0.0
        return LoRA(next(matrices), next(matrices), float(wrapper.scaling[name]), rate)

    def bias(self, module: Any, size: int) -> Tensor | None:
        bias = None if module.bias is None else self.floats(module, module.bias, 1)
        if bias is not None and len(bias) != size:
            raise UnsupportedError(module, f"has a bias of {len(bias)} for {size} outputs")
        return bias

    def floats(self, module: Any, tensor: Any, ndim: int) -> Tensor:
        is_plain = type(tensor) in (nn.Parameter, Tensor) and tensor.layout is torch.strided
        if not is_plain or tensor.dtype not in FLOAT_DTYPES or tensor.ndim != ndim:
            raise UnsupportedError(module, "has a tensor that is not plain floats of 16 or 32 bits")
        self._check_device(module, tensor)
        if not tensor.is_contiguous() or tensor.is_neg() or not tensor.numel():
            raise UnsupportedError(module, "has a tensor in an unusual layout")
        check_storage(f"a tensor of a {type(module).__name__}", tensor)
        floats: Tensor = tensor if self.trains else tensor.detach()
        return floats

    def _check_device(self, module: Any, tensor: Tensor) -> None:
        if tensor.device != self.device:
            raise UnsupportedError(module, f"is on {tensor.device}, and its input on {self.device}")
