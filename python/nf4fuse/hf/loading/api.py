"""From a checkpoint to a patched NF4 model."""

import contextlib
import copy
import json
import os
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...backends import ground
from ...checks import require_extra
from ...errors import FallbackWarning
from ..experts import dense_bytes
from ..multimodal import is_multimodal, mark_absent
from ..patching.api import DENSE_EXPERTS, Report, patch
from ..weights.fitting import format_size
from ..weights.mapped import copy_from_files
from .adapters import Adapter
from .faults import check_report, reporting
from .sources import HUB_OPTIONS, REPOSITORY_OPTIONS, Source, locate, without_adapter

_CODE_OPTIONS = ("trust_remote_code", "code_revision")  # only the Auto classes take them
_ROUNDED_TWICE = (
    "the checkpoint's experts are in MXFP4, and making them NF4 rounds them a second time; "
    "quantize=False (--no-quantize) keeps their values, on stock code"
)


def load(
    name_or_path: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    quantize: bool = True,
    quantize_experts: bool = False,
    tensor_parallel: int | None = None,
    **from_pretrained_kwargs: Any,
) -> Any:
    """A causal language model in NF4, patched and in eval mode.

    A float checkpoint is quantized on the way in, with plain scales. The model keeps the
    checkpoint's dtype and computes in it, unless `dtype` or `quantization_config` says otherwise.
    Weights that hold a merged QLoRA are rounded without bias, since the nearest levels lack it.
    gpt-oss's MXFP4 experts become NF4 experts, with a warning that this rounds them again.
    If the files lack a tensor that text needs, or an adapter's has no place, it raises ValueError.

    Args:
        name_or_path: a hub name or a folder, of a model or of a LoRA adapter.
        adapter: a PEFT adapter to put on the model.
        quantize: False leaves a float checkpoint as it is, and so unpatched.
        quantize_experts: float experts become NF4 too. Saved, such a model needs nf4fuse.
        tensor_parallel: this many ranks of torchrun hold the model between them. All ranks must
            call `load`, and then make the same calls of `generate` and `score`.
    """
    require_extra("hf", "transformers", "accelerate", "bitsandbytes")
    options = from_pretrained_kwargs
    # The ranks meet first, so that all hear of an error on any one.
    splitter = _splitter(tensor_parallel, options)
    with splitter.group.in_step() if splitter else contextlib.nullcontext():
        if options.pop("output_loading_info", False):
            raise ValueError("load returns a model alone, got output_loading_info=True")
        if quantize_experts and not quantize:
            raise ValueError("quantize_experts=True needs quantize=True, got False")
        base, tuned = locate(name_or_path, adapter, **options)
        options = {k: v for k, v in options.items() if k not in HUB_OPTIONS + REPOSITORY_OPTIONS}
        if splitter:
            from .split_adapters import check_any_adapter

            check_any_adapter(tuned or base, splitter.group)
        tuning = Adapter(tuned) if tuned else None
        as_text = bool(tuning and tuning.is_for_text_class)
        model = _load_base(base, options, quantize, quantize_experts, as_text, splitter)
        if tuning:
            model = tuning.wrap(model)
        if splitter:
            from ..splitting.splitter import finish, try_family

            finish(model)
            try_family(model)
    if quantize or getattr(model, "is_quantized", False):
        _warn_of_stock_code(model, patch(model.eval()))
    return model.eval()


def _splitter(size: Any, options: dict[str, Any]) -> Any:
    """Joins the other ranks, unless the model stays whole."""
    if size is None or (size == 1 and size is not True):
        return None
    with _needing_transformers():
        from ..splitting.splitter import Splitter

    splitter = Splitter(size, options.get("device_map"))
    options["device_map"] = {"": splitter.device}
    return splitter


def _load_base(
    source: Source,
    options: dict[str, Any],
    quantize: bool,
    experts: bool,
    as_text: bool,
    splitter: Any,
) -> Any:
    asked = options.pop("quantization_config", None)
    dtype = options.pop("dtype", None), options.pop("torch_dtype", None), "auto"
    config, options = _config(source, options)
    options["dtype"] = next(each for each in dtype if each is not None)
    from_mxfp4 = quantize and _converts_mxfp4(config, asked)
    if from_mxfp4:
        del config.quantization_config
        experts = True  # as floats they would be four times as large
    settings = _quantization(config, asked, quantize, experts, options, splitter, from_mxfp4)
    if settings is not None:
        options["quantization_config"] = settings
    kind = _model_class(config, as_text)
    if not kind.__name__.startswith("Auto"):
        options = {key: value for key, value in options.items() if key not in _CODE_OPTIONS}
    if options.get("generation_config") is None:
        _check_generation_config(source)
    with reporting(), without_adapter(source) as name:
        model, report = kind.from_pretrained(
            name, config=config, output_loading_info=True, **source.options, **options
        )
        is_lenient = options.get("ignore_mismatched_sizes")
        check_report(model, report | {"mismatched_keys": ()} if is_lenient else report)
    if name != source.name:
        model.name_or_path = model.config.name_or_path = source.name
        Adapter(source).load_in_place(model, options.get("adapter_name"))
    copy_from_files(model)
    mark_absent(model, report["missing_keys"])
    if asked is None:
        compute_in_own_dtype(model)
    if from_mxfp4:
        warnings.warn(_ROUNDED_TWICE, stacklevel=3)
    return model


def _config(source: Source, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A config that we may change, and the options that were not meant for it."""
    from transformers import AutoConfig

    given = options.pop("config", None) or source.name
    if not isinstance(given, (str, os.PathLike)):
        return copy.deepcopy(given), options
    config, rest = AutoConfig.from_pretrained(
        given, return_unused_kwargs=True, **source.options, **options
    )
    return config, {k: v for k, v in options.items() if k in rest or k in _CODE_OPTIONS}


def _converts_mxfp4(config: Any, asked: Any) -> bool:
    """Whether the checkpoint is in MXFP4, and the caller has asked for nothing but 4 bits."""
    stored = getattr(config, "quantization_config", None)
    if _setting(stored, "quant_method") != "mxfp4":
        return False
    return asked is None or bool(_setting(asked, "load_in_4bit"))


def _setting(settings: Any, name: str) -> Any:
    """One setting of a `quantization_config`, which may be a dict or an object."""
    return settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)


def _quantization(
    config: Any,
    asked: Any,
    quantize: bool,
    experts: bool,
    options: dict[str, Any],
    splitter: Any,
    from_mxfp4: bool,
) -> Any:
    """The `quantization_config` to load with. One for 4 bits moves there from `config`."""
    from transformers import BitsAndBytesConfig

    holders = config, config.get_text_config(decoder=True)
    stored = next(
        filter(None, (getattr(each, "quantization_config", None) for each in holders)), None
    )
    settings = stored or asked
    if settings is None and quantize:
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    if isinstance(settings, dict) and settings.get("load_in_4bit"):
        settings = BitsAndBytesConfig.from_dict(settings)
    if not isinstance(settings, BitsAndBytesConfig) or not settings.load_in_4bit:
        if experts or splitter:
            name = "quantize_experts" if experts else "tensor_parallel"
            raise ValueError(
                f"{name} needs floats to quantize, or bitsandbytes' 4 bits, got "
                f"{settings or 'quantize=False'}"
            )
        return asked
    if stored and asked:
        warnings.warn("the checkpoint's own quantization_config is used", stacklevel=4)
    for holder in holders:
        vars(holder).pop("quantization_config", None)
    with _needing_transformers():
        from .quantizer import request

    return request(
        settings, bool(stored), experts, options.get("key_mapping"), splitter, from_mxfp4
    )


@contextlib.contextmanager
def _needing_transformers() -> Iterator[None]:
    """Guards the import of a module of ours that builds on transformers' internals."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        newest = ".".join(map(str, ground.TESTED["transformers"][1]))
        raise ImportError(
            f"nf4fuse.load needs a name that this transformers lacks ({error}); load the model "
            f"with from_pretrained and call nf4fuse.patch, or install transformers {newest}"
        ) from error


def _model_class(config: Any, as_text: bool) -> Any:
    import transformers

    if config.is_encoder_decoder:  # its class for causal models would be the decoder alone
        raise _not_causal(config)
    is_remote = type(config).__module__.startswith("transformers_modules")
    if config.model_type == "falcon" and not is_remote:
        return _falcon_class()
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if is_multimodal(config) and not is_remote and not (as_text and has_text_class):
        named = getattr(transformers, str((config.architectures or [None])[0]), None)
        if getattr(named, "config_class", None) is type(config) and named.can_generate():  # type: ignore[union-attr]
            return named
    if not has_text_class and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if not has_text_class and not hasattr(config, "auto_map"):
        raise _not_causal(config)
    return transformers.AutoModelForCausalLM


def _not_causal(config: Any) -> ValueError:
    return ValueError(
        f"a model of type {config.model_type!r} is no causal language model; load it in NF4 with "
        "its own class of transformers, and call nf4fuse.patch on that"
    )


def _falcon_class() -> Any:
    """Falcon with plain nn.Linear layers, which are the only ones that transformers quantizes."""
    from transformers.models.falcon import modeling_falcon as falcon

    def with_plain_linears(model: Any, *args: Any, **kwargs: Any) -> None:
        model.__class__ = falcon.FalconForCausalLM  # this subclass has done its job
        model.__init__(*args, **kwargs)
        for layer in model.modules():
            if type(layer) is falcon.FalconLinear:
                layer.__class__ = nn.Linear  # type: ignore[assignment]

    members = {"__init__": with_plain_linears, "__module__": falcon.__name__}
    return type("FalconForCausalLM", (falcon.FalconForCausalLM,), members)


def _check_generation_config(source: Source) -> None:
    """Refuses a damaged generation_config.json.

    transformers takes a file that it cannot read for none, and so loses the end tokens.
    """
    if path := source.file("generation_config.json"):
        try:
            json.loads(path.read_text("utf-8")).items()
        except (AttributeError, ValueError) as error:
            raise ValueError(f"{path} must be a JSON object in plain UTF-8: {error}") from error


def compute_in_own_dtype(model: Any) -> None:
    """Has the NF4 layers compute in the model's dtype, which is certain only once it is loaded."""
    from bitsandbytes.nn import Linear4bit

    dtype = model.get_input_embeddings().weight.dtype
    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.compute_dtype = model.config.quantization_config.bnb_4bit_compute_dtype = dtype


def _warn_of_stock_code(model: Any, report: Report) -> None:
    if size := sum(map(dense_bytes, model.modules())):
        message = (
            f"the experts stay dense, and take {format_size(size)}; quantize_experts=True "
            "(--quantize-experts) makes them NF4"
        )
        warnings.warn(message, FallbackWarning, stacklevel=3)
    report.skipped = {name: why for name, why in report.skipped.items() if why != DENSE_EXPERTS}
    if report.skipped and report.linears:
        warnings.warn(f"part of the model runs stock code: {report}", FallbackWarning, stacklevel=3)
