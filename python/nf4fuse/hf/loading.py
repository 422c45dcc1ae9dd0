"""From a checkpoint to a patched NF4 model."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import FallbackWarning, require_extra
from .patching import patch

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
_REPOSITORY_OPTIONS = ("revision", "subfolder")


def load(
    name_or_path: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    quantize: bool = True,
    **from_pretrained_kwargs: Any,
) -> Any:
    """A causal language model in NF4, patched and in eval mode.

    A float checkpoint is quantized on the way in, with plain scales. The model keeps the
    checkpoint's dtype and computes in it, unless `dtype` or `quantization_config` says otherwise.

    Args:
        name_or_path: a hub name or a folder, of a model or of a LoRA adapter.
        adapter: a PEFT adapter to put on the model.
        quantize: False leaves a float checkpoint as it is, and so unpatched.
    """
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    import transformers

    name, options = os.fspath(name_or_path), from_pretrained_kwargs
    if options.get("output_loading_info"):
        raise ValueError("load returns a model alone, got output_loading_info=True")
    adapter_options = _some(options, _HUB_OPTIONS)
    if base := adapter_base(name, **_some(options, _HUB_OPTIONS + _REPOSITORY_OPTIONS)):
        if adapter is not None:
            raise ValueError(f"{name} is an adapter itself, so adapter must be None, got {adapter}")
        name, adapter = base, name
        adapter_options |= {key: options.pop(key) for key in _some(options, _REPOSITORY_OPTIONS)}

    config = _config(name, options)
    asked_for_format = options.get("quantization_config") is not None
    if not asked_for_format:
        options.pop("quantization_config", None)
        if quantize and getattr(config, "quantization_config", None) is None:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4"
            )
    if "torch_dtype" not in options and options.get("dtype") is None:
        options["dtype"] = "auto"
    if config.model_type == "falcon" and not type(config).__module__.startswith(
        "transformers_modules"
    ):
        model = _load_falcon(name, options)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    if not asked_for_format:
        _compute_in_own_dtype(model)
    if adapter is not None:
        require_extra("hf", "peft")
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, os.fspath(adapter), **adapter_options)

    if not quantize and not getattr(model, "is_quantized", False):
        return model.eval()
    report = patch(model.eval())
    if report.skipped and report.linears:
        warnings.warn(f"part of the model runs stock code: {report}", FallbackWarning, stacklevel=2)
    return model


def adapter_base(name: str, **hub_options: Any) -> str | None:
    """The name of the base model, if `name` holds nothing but an adapter."""
    from transformers.utils.peft_utils import find_adapter_config_file

    is_local = Path(name).is_absolute() or name.startswith(".") or Path(name).exists()
    if is_local and not Path(name).is_dir():  # transformers would blame a malformed hub name
        raise FileNotFoundError(f"a model must be a hub name or a folder, got {name!r}")
    if Path(name, hub_options.get("subfolder", ""), "config.json").exists():
        return None
    path = find_adapter_config_file(name, **hub_options)
    if path is None:
        return None
    try:
        base = json.loads(Path(path).read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is no adapter configuration: {error!r}") from error
    if not isinstance(base, str) or not base:
        raise ValueError(f"{path} names no base model; load that one, with adapter={name!r}")
    return base


def _some(options: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: options[key] for key in keys if key in options}


def _config(name: str, options: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    config = options.get("config") or name
    if isinstance(config, (str, os.PathLike)):
        keys = (*_HUB_OPTIONS, *_REPOSITORY_OPTIONS, "trust_remote_code")
        return AutoConfig.from_pretrained(config, **_some(options, keys))
    return config


def _load_falcon(name: str, options: dict[str, Any]) -> Any:
    """transformers quantizes only layers whose class is exactly nn.Linear, and Falcon's is not."""
    from transformers.models.falcon import modeling_falcon as falcon

    def with_plain_linears(model: Any, *args: Any, **kwargs: Any) -> None:
        model.__class__ = falcon.FalconForCausalLM  # this subclass has done its job
        model.__init__(*args, **kwargs)
        for layer in model.modules():
            if type(layer) is falcon.FalconLinear:
                layer.__class__ = nn.Linear  # type: ignore[assignment]

    members = {"__init__": with_plain_linears, "__module__": falcon.__name__}
    kind: Any = type("FalconForCausalLM", (falcon.FalconForCausalLM,), members)
    for only_for_auto in ("trust_remote_code", "code_revision"):
        options.pop(only_for_auto, None)
    return kind.from_pretrained(name, **options)


def _compute_in_own_dtype(model: Any) -> None:
    """The dtype of a checkpoint is certain only once it is loaded."""
    from bitsandbytes.nn import Linear4bit

    dtype = model.get_input_embeddings().weight.dtype
    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.compute_dtype = model.config.quantization_config.bnb_4bit_compute_dtype = dtype
