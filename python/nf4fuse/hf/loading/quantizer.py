"""transformers' 4-bit quantizer, extended to experts, and to let the files say what is NF4."""

import copy
import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.integrations.bitsandbytes import Bnb4bitQuantize, replace_with_bnb_linear
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ...checks import FLOAT_DTYPES
from ...nf4 import NF4Weight
from ..experts import NF4Experts, as_parameter, nf4_class, quantize_parameter, stack_names
from ..splitting.splitter import Splitter, shrink
from ..weights.fitting import check_model
from ..weights.floats import float_layers
from ..weights.mapped import give_back
from ..weights.rounding import keep_fine_tune
from . import mxfp4
from .faults import some_of, wrong_shape
from .stored import Stored

_METHOD = "nf4fuse"


def request(
    settings: Any,
    is_quantized: bool,
    experts: bool,
    key_mapping: Any,
    splitter: Splitter | None,
    from_mxfp4: bool,
) -> Any:
    """A `quantization_config` that gets our quantizer, for a config that has none of its own.

    `settings` is a BitsAndBytesConfig, and `is_quantized` says that it came with the checkpoint.
    """
    own = copy.deepcopy(settings)
    # transformers may copy the settings, and it leaves a function as it is.
    arguments = own.quant_method, from_mxfp4, is_quantized, experts, key_mapping, splitter
    own.quant_method = _METHOD
    own._nf4fuse = lambda: arguments
    return own


@register_quantizer(_METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    """To transformers every checkpoint looks like one of floats, which it casts to the model's
    dtype and reads one at a time. It never sees the tensors that `Stored` takes.
    """

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        method, self._from_mxfp4, *arguments = vars(quantization_config).pop("_nf4fuse")()
        self._is_quantized, self._quantizes_experts, self._key_mapping, self._splitter = arguments
        quantization_config.quant_method = method
        super().__init__(quantization_config, **kwargs)
        self._weights_only = True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        self._weights_only = kwargs.get("weights_only", self._weights_only)
        super().validate_environment(*args, **kwargs)

    def _process_model_before_weight_loading(  # type: ignore[override]
        self, model: Any, device_map: Any, checkpoint_files: list[str], **kwargs: Any
    ) -> None:
        settings = self.quantization_config
        splitter = self._splitter
        cuts = splitter.plan(model, checkpoint_files, settings) if splitter else {}
        transforms = get_model_conversion_mapping(model, self._key_mapping)
        stored = self._stored = Stored(model, checkpoint_files, transforms, self._weights_only)
        self._is_quantized |= bool(stored.sources)
        if self._is_quantized:
            weights = [name.removesuffix(".weight") for name in stored.sources]
            dense = {name for name, _ in model.named_modules()}.difference(weights)
            replace_with_bnb_linear(model, _exactly(model, dense), settings, pre_quantized=True)
        else:
            self.quantization_config = own = copy.copy(settings)
            # A list replaces transformers' own, which has the head and the tied layers.
            skipped = own.llm_int8_skip_modules
            if skipped is None:
                skipped = self.get_modules_to_not_convert(model)
            pairs = model.all_tied_weights_keys.items()
            tied = {name.rpartition(".")[0] for pair in pairs for name in pair}
            own.llm_int8_skip_modules = [*skipped, *_exactly(model, tied | float_layers(model))]
            super()._process_model_before_weight_loading(model, device_map, **kwargs)
            self.quantization_config = settings
        for path, module in model.named_modules():
            stacks = [f"{path}.{name}" for name in stack_names(module)]
            if stacks and (self._quantizes_experts or all(map(stored.is_nf4, stacks))):
                module.__class__ = nf4_class(module.__class__)
        if cuts:
            shrink(model, cuts)
            stored.cut(model, cuts, settings.bnb_4bit_use_double_quant, device_map[""])
        if isinstance(device_map, dict) and set(device_map) == {""} and device_map[""] != "disk":
            nested = settings.bnb_4bit_use_double_quant
            check_model(model, torch.device(device_map[""]), nested, not self._is_quantized)
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return _experts_of(model, param_name) is not None or super().param_needs_quantization(
            model, param_name
        )

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        decoders = mxfp4.converters() if self._from_mxfp4 else []
        return [self._stored, *decoders, *conversions]

    def get_quantize_ops(self) -> Any:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        self._check_shapes(model)
        self._correct_skip_list(model)
        options = {"pre_quantized": self._is_quantized}
        model.hf_quantizer = Bnb4BitHfQuantizer(self.quantization_config, **options)
        if _saving_would_reshape_nf4(model):
            model._weight_conversions = []  # so it saves under the modules' own names
        return super()._process_model_after_weight_loading(model, **kwargs)

    def _correct_skip_list(self, model: Any) -> None:
        """Makes the config list the layers that are dense: transformers loads by that list."""
        settings = self.quantization_config
        skipped = self.get_modules_to_not_convert(
            model, settings.llm_int8_skip_modules, model._keep_in_fp32_modules
        )
        layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
        dense = [name for name, layer in layers.items() if type(layer) is nn.Linear]
        quantized = [name for name, layer in layers.items() if hasattr(layer, "quant_state")]
        converts = functools.partial(should_convert_module, patterns=skipped)
        if any(map(converts, dense)) or not all(map(converts, quantized)):
            settings.llm_int8_skip_modules = dense

    def _check_shapes(self, model: Any) -> None:
        """Refuses tensors of a wrong shape.

        transformers checks none that it quantizes, and before 5.27 none at all beside those.
        """
        wrong = []
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            shape = (getattr(tensor, "quant_state", None) or tensor).shape
            if self._shapes.get(name, shape) != shape and not _experts_of(model, name):
                wrong.append(wrong_shape(name, shape, self._shapes[name]))
        if wrong:
            raise ValueError(some_of(wrong))


class _Quantize(Bnb4bitQuantize):
    def convert(self, input_dict: dict[str, Any], model: Any = None, **kwargs: Any) -> Any:  # type: ignore[override]
        found: dict[str, Tensor] = {}
        for name, value in input_dict.items():
            floats = value[0] if isinstance(value, list) else value
            if (module := _experts_of(model, name)) is not None:
                if floats.shape != (needed := model.get_parameter(name).shape):
                    raise ValueError(wrong_shape(name, floats.shape, needed))
                nested = self.hf_quantizer.quantization_config.bnb_4bit_use_double_quant
                weight = floats.mT if module.is_transposed else floats
                found[name] = quantize_parameter(weight, nested)
            else:
                layer = model.get_submodule(name.rpartition(".")[0])
                weight = floats.T if issubclass(layer.source_cls, Conv1D) else floats
                if _is_for_our_quantizer(layer, weight):
                    found[name] = _quantize_layer(layer, weight)
                else:
                    kwargs["full_layer_name"] = name
                    found |= super().convert({name: value}, model=model, **kwargs)
            keep_fine_tune(found[name], weight)
            if found[name].data_ptr() != floats.data_ptr():
                give_back(floats)
        return found


def _is_for_our_quantizer(layer: Any, floats: Tensor) -> bool:
    """Ours is for NF4 on a CPU. All else stays with bitsandbytes."""
    is_matrix = floats.ndim == 2 and floats.numel() > 0 and floats.dtype in FLOAT_DTYPES
    return is_matrix and floats.is_cpu and layer.weight.quant_type == "nf4"


def _quantize_layer(layer: Any, floats: Tensor) -> Any:
    """The Params4bit that bitsandbytes would make, with the settings of the layer's empty one."""
    empty = layer.weight
    weight = NF4Weight.quantize(floats, empty.blocksize)
    state = as_parameter(weight, floats.shape, floats.dtype, empty.compress_statistics).quant_state
    layer.quant_state = state
    layer._is_hf_initialized = True
    settings = vars(empty) | {"quant_state": state, "bnb_quantized": True}
    return type(empty)(weight.packed.view(empty.quant_storage)[:, None], False, **settings)


def _saving_would_reshape_nf4(model: Any) -> bool:
    """Whether save_pretrained would break an NF4 tensor.

    Saving undoes what loading did to the tensors, and takes any of them for floats.
    """
    if any(isinstance(module, NF4Experts) for module in model.modules()):
        return True
    done = [each for each in model._weight_conversions if isinstance(each, WeightConverter)]
    names = [name for name, each in model.named_parameters() if hasattr(each, "quant_state")]
    undone = [each.reverse_transform() for each in done]
    return any(each.rename_source_key(name)[1] for each in undone for name in names)


def _experts_of(model: Any, parameter: str) -> Any:
    """The module, if that is one of its NF4 stacks."""
    path, _, name = parameter.rpartition(".")
    module = model.get_submodule(path)
    return module if isinstance(module, NF4Experts) and name in stack_names(module) else None


def _exactly(model: nn.Module, names: set[str]) -> list[str]:
    """A skip list of the layers among them. Its entries are patterns, which match any start."""
    layers = [re.escape(name) for name in names if hasattr(model.get_submodule(name), "weight")]
    return [f"({'|'.join(layers)})$"]
