"""Merges a LoRA into the NF4 model that it was trained on, one weight at a time.

PEFT merges into the layers that are floats. It would round an NF4 layer's sum to the nearest
levels, so those layers' LoRAs are only taken off, and added when their weight is asked for.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ... import bnb
from ..experts import as_weight
from ..patching.api import unpatch
from ..weights.rounding import store_unbiased
from .adapters import why_not_plain
from .sources import Source

_ADAPTER = "default"  # the name that `load` gives it
# Variants of LoRA that do more than add B @ A to the weight.
_VARIANTS = ("alora_invocation_tokens", "arrow_config", "kasa_config", "use_bdlora", "use_qalora")


def check_mergeable(adapter: Source) -> None:
    """Refuses an adapter that cannot be merged. It reads only its config, and loads no model."""
    from peft import PeftConfig

    config: Any = PeftConfig.from_pretrained(adapter.name, **adapter.options)
    if config.peft_type != "LORA":
        raise _refusal(f"its peft_type is {config.peft_type.value}, not LORA")
    for setting in _VARIANTS:
        if getattr(config, setting, None):
            raise _refusal(f"it has {setting}")
    if reason := why_not_plain(config):
        raise _refusal(reason)


class Merge:
    """Takes apart a PeftModel that `load` gave in float32.

    `model` is then its base, with the adapter in all but the NF4 weights.
    """

    def __init__(self, tuned: Any) -> None:
        from peft.tuners.lora import LoraLayer

        unpatch(tuned)
        tuned.requires_grad_(False)
        model = tuned.get_base_model()
        _check_values(model)
        layers = {path: m for path, m in model.named_modules() if isinstance(m, LoraLayer)}
        self._loras: dict[str, Any] = {}  # by their weight's name
        self.float_layers: list[str] = []  # those that had a LoRA
        for path, layer in layers.items():
            _check_bias(path, layer)
            name = getattr(layer, "parameter_name", "weight")
            if _is_quantized(getattr(layer.get_base_layer(), name, None)):
                _merge_bias(layer)
                path = path.replace(".base_layer", "")  # the wrappers of experts are nested
                model.set_submodule(path, layer.get_base_layer())
                self._loras[f"{path}.{name}"] = layer
            else:
                self.float_layers.append(path)
        with one_thread(), _untied(model):
            self.model = tuned.merge_and_unload()

    def floats(self, name: str) -> Tensor:
        """A tensor of the merged model's state dict, as the float model holds it."""
        tensor: Tensor = self.model.get_parameter_or_buffer(name)
        if not _is_quantized(tensor):
            return tensor.data
        weight = _decode(tensor)
        if name in self._loras:
            weight = _merge_weight(name, self._loras[name], weight)
        module = self.model.get_submodule(name.rpartition(".")[0])
        return weight.mT if _is_transposed(module) else weight

    def in_nf4(self, dtype: torch.dtype) -> Any:
        """Ends the merge: gives `model`, with its NF4 weights overwritten and the rest cast."""
        for name, layer in self._loras.items():
            parameter = self.model.get_parameter(name)
            base = _decode(parameter)
            merged = _merge_weight(name, layer, base)
            if not torch.equal(merged, base):
                store_unbiased(parameter, merged)
        self._loras.clear()
        for name, parameter in self.model.named_parameters():
            if _is_quantized(parameter):
                parameter.quant_state.dtype = dtype
            else:
                parameter.data = self.cast(name, parameter.data, dtype)
        self.set_config_dtype(dtype)
        return self.model

    def cast(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Casts a tensor for saving, unless transformers would load it in float32 anyway."""
        kept = set(self.model._keep_in_fp32_modules_strict or ())
        if dtype is torch.float16:
            kept.update(self.model._keep_in_fp32_modules or ())
        if not tensor.is_floating_point() or any(part in name for part in kept):
            return tensor
        rounded = tensor.to(dtype)
        if dtype is torch.float16 and (rounded.isinf() & tensor.isfinite()).any():
            raise ValueError(f"{name} reaches {tensor.abs().max():g}, which overflows float16")
        return rounded

    def set_config_dtype(self, dtype: torch.dtype) -> None:
        config = self.model.config
        parts = [getattr(config, name, None) for name in config.sub_configs]
        for each in filter(None, (config, *parts)):
            each.dtype = dtype


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Has torch use one thread, since the last bits of a sum depend on their count."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


def _merge_weight(name: str, layer: Any, base: Tensor) -> Tensor:
    with one_thread():
        delta: Tensor = layer.get_delta_weight(_ADAPTER)
        is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)  # as its floats
        weight = base + (delta.mT if is_transposed else delta)
        if layer.use_dora[_ADAPTER]:
            magnitude = layer.lora_magnitude_vector[_ADAPTER].weight
            weight *= (magnitude / weight.norm(dim=1))[:, None]
    if not weight.isfinite().all():
        raise _refusal(f"{name} would not be finite")
    return weight


def _merge_bias(layer: Any) -> None:
    if layer.lora_bias[_ADAPTER]:
        layer.get_base_layer().bias += layer.lora_B[_ADAPTER].bias * layer.scaling[_ADAPTER]


@contextlib.contextmanager
def _untied(model: Any) -> Iterator[None]:
    """Keeps a change to a tied embedding out of the head, and one to the head out of it.

    Afterwards they are tied only if they are still equal.
    """
    configs = model.config, model.config.get_text_config(decoder=True)
    tying = [each for each in configs if getattr(each, "tie_word_embeddings", False)]
    if not tying:
        yield
        return
    for config in tying:
        config.tie_word_embeddings = False
    for module in model.get_output_embeddings().modules():
        if type(module) is nn.Linear:
            module.weight = nn.Parameter(module.weight.clone(), requires_grad=False)
    yield
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
        for config in tying:
            config.tie_word_embeddings = True


def _check_values(model: Any) -> None:
    for name, parameter in model.named_parameters():
        if not _is_quantized(parameter):
            if not parameter.isfinite().all():
                raise _refusal(f"{name} is not finite")
        elif reason := bnb.why_not_nf4(parameter):
            raise _refusal(f"the base's {name} is not NF4: {reason}")


def _check_bias(path: str, layer: Any) -> None:
    if layer.lora_bias[_ADAPTER] and getattr(layer.get_base_layer(), "bias", None) is None:
        raise _refusal(f"it has lora_bias, and {path} has no bias to add that to")


def _is_quantized(tensor: Tensor | None) -> bool:
    return getattr(tensor, "quant_state", None) is not None


def _is_transposed(module: Any) -> bool:
    """Whether its floats are [in, out], as GPT-2's layers and gpt-oss's experts are."""
    from transformers.pytorch_utils import Conv1D

    is_conv1d = issubclass(getattr(module, "source_cls", object), Conv1D)
    return is_conv1d or getattr(module, "is_transposed", False)


def _decode(parameter: Any) -> Tensor:
    return as_weight(parameter).dequantize().view(parameter.quant_state.shape)


def _refusal(reason: str) -> ValueError:
    return ValueError(f"the adapter cannot be merged: {reason}")
