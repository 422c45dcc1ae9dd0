"""Several LoRA adapters on one base, of which one or none is active at a time."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ...distributed.share import share_of
from ...engine.model import activate_adapter
from ..patching.api import patch
from ..splitting.splitter import finish
from .adapters import Adapter, why_not_plain
from .faults import some_of
from .sources import Source
from .split_adapters import check_adapter


def add_named(model: Any, sources: Mapping[str, Source]) -> Any:
    """The model with each adapter under its key, and none active."""
    if hasattr(model, "peft_config"):
        raise ValueError("named adapters need a plain base, and this model has an adapter already")
    base = dict(model.named_parameters(remove_duplicate=False))
    tuned = model
    for key, source in sources.items():
        adapter = Adapter(source)
        if share := share_of(model):
            check_adapter(source, share.group)
        if reason := _why_it_cannot_share(source, base):
            raise ValueError(f"the adapter {source.name} cannot share its base: {reason}")
        tuned = adapter.wrap(model, key) if tuned is model else _add(adapter, tuned, key, source)
        if share:
            finish(tuned)
    if getattr(model, "is_quantized", False):
        patch(tuned.eval())
    activate_adapter(tuned, None)
    return tuned.eval()


def _add(adapter: Adapter, tuned: Any, key: str, source: Source) -> Any:
    try:
        return adapter.add_to(tuned, key)
    except ValueError as error:  # such as where one copies a layer that another has a LoRA on
        raise ValueError(f"{source.name} cannot join the adapters before it: {error}") from error


def _why_it_cannot_share(source: Source, base: Mapping[str, torch.Tensor]) -> str | None:
    """Why loading the adapter would change the base's own answers, or None."""
    from peft import PeftConfig, load_peft_weights

    config: Any = PeftConfig.from_pretrained(source.name, **source.options)
    if reason := why_not_plain(config):
        return reason
    changed = []
    copies = [f".{name}." for name in config.modules_to_save or ()]
    for key, tensor in load_peft_weights(source.name, "cpu", **source.options).items():
        own = base.get(re.sub(r"^base_model\.model\.|\.base_layer|\.original_module", "", key))
        is_copy = ".original_module." not in key and any(name in key for name in copies)
        if own is None or (own.shape == tensor.shape and is_copy):
            continue
        if not torch.equal(own.cpu(), tensor.to(own.dtype)):
            changed.append(key)
    return f"it changes the base's {some_of(changed)}" if changed else None
