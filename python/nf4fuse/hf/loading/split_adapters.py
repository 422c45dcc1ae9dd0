"""Checks an adapter before it is loaded onto a model that tensor parallelism has split."""

from ...distributed.group import Group
from ..splitting.splitter import agree_on_files
from .adapters import FILES, Adapter, why_not_plain
from .faults import some_of
from .sources import Source

# Of a LoRA. The engine runs none of them.
_EXTRAS = "use_dora", "lora_bias", "target_parameters", "modules_to_save", "trainable_token_indices"


def check_any_adapter(source: Source, group: Group) -> None:
    has_adapter = bool(source.file("adapter_config.json"))
    group.agree({"having an adapter": has_adapter})
    if has_adapter:
        check_adapter(source, group)


def check_adapter(source: Source, group: Group) -> None:
    """Refuses an adapter that differs between the ranks, or that a split model cannot run."""
    from peft import LoraConfig, PeftConfig

    agree_on_files(group, "the adapter's files", list(filter(None, map(source.file, FILES))))
    config = PeftConfig.from_pretrained(source.name, **source.options)
    reason = why_not_plain(config)
    if isinstance(config, LoraConfig):
        reason = next((f"it sets {name}" for name in _EXTRAS if getattr(config, name)), reason)
        keys = Adapter(source).shapes
        if trained := [key for key in keys if key.endswith(".bias") or "lora_embedding" in key]:
            reason = reason or f"it trains biases or the embedding: {some_of(trained)}"
    if reason:
        raise ValueError(f"the adapter {source.name} cannot be split: {reason}")
