"""PEFT's LoRA on a stack of experts, for experts in NF4.

PEFT's own wrapper adds B @ A to the weight for each call. This one hands the factors to the
experts, which add a low-rank term to each product. Its parameters, keys and settings are PEFT's.
"""

from typing import Any

import torch
from peft.tuners.lora import layer
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from .. import bnb
from ..backends.projection import LoRA


class ParamWrapper(layer.ParamWrapper):
    """PEFT finds its wrappers by this name, and pickles name this class."""

    def get_param(self: Any) -> Tensor:
        """Zeros that take no memory, of the shape and dtype that the weight has as floats."""
        experts = self.get_base_layer()
        parameter = getattr(experts, self.parameter_name)
        if bnb.why_not_nf4(parameter):
            raise ValueError(
                f"NF4 experts take a LoRA only on their weights, got {self.parameter_name!r} in "
                "target_parameters"
            )
        state = parameter.quant_state
        zeros = torch.zeros((), dtype=state.dtype, device=parameter.device).expand(state.shape)
        return zeros.mT if experts.is_transposed else zeros

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        names = () if self.disable_adapters else self.active_adapters
        own = [
            LoRA(self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name])
            for name in names
            if name in self.lora_A
        ]
        loras = kwargs.pop("loras", {}) | {self.parameter_name: tuple(own)}
        return self.base_layer(x, *args, loras=loras, **kwargs)

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if any(name in self.lora_A for name in check_adapters_to_merge(self, adapter_names)):
            raise ValueError(
                f"a LoRA on {self.parameter_name} cannot be merged into NF4 experts in place, as "
                "rounding would undo most of it. Save the adapter, and run "
                "`nf4fuse merge ADAPTER FOLDER --quantize-experts`."
            )
