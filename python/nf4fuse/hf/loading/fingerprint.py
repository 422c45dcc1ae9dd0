"""Identifies a model by the contents of its files, wherever they lie."""

from collections.abc import Iterable
from pathlib import Path

from ..weights.digest import digest
from .sources import Source

# From each group, the first pattern that matches counts, as transformers reads no more. So one
# machine may have downloaded more of a repository than another.
_GROUPS = (
    ("config.json",),
    ("generation_config.json",),
    ("adapter_config.json",),
    ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin"),
    ("tokenizer.json", "*.model", "vocab.*"),
    ("merges.txt",),
    ("tokenizer_config.json",),
    ("added_tokens.json",),
    ("special_tokens_map.json",),
    ("chat_template.*",),
)


def fingerprint(sources: Iterable[Source]) -> str:
    """A digest of the files of a model and any adapter, which must have been loaded."""
    paths: list[Path] = []
    for folder in map(_folder, sources):
        for patterns in _GROUPS:
            matches = (sorted(folder.glob(pattern)) for pattern in patterns)
            paths += next(filter(None, matches), [])
    return digest(paths)


def _folder(source: Source) -> Path:
    from huggingface_hub import try_to_load_from_cache

    name = source.name
    revision = source.options.get("revision")
    if Path(name).is_dir():
        return Path(name)
    for file in ("config.json", "adapter_config.json"):
        if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(path).parent
    raise FileNotFoundError(f"cannot find the files of {name}, to tell if they change")
