"""Saves a float model that is never in memory whole."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_SHARD_BYTES = 2**30
_WEIGHTS = "model.safetensors"
_BLOCK = re.compile(r".*?\.\d+\.")  # as in "model.layers.7."


def save_floats(model: Any, read: Callable[[str], Tensor], folder: Path) -> None:
    """Saves the float model of a quantized model's class and config, a shard at a time.

    `read` gives the tensor of each name in that float model's state dict.
    """
    from safetensors import safe_open

    skeleton = _skeleton(model)
    shards = _plan_shards(skeleton)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, names in enumerate(shards, start=1):
        total_size += _save_shard(skeleton, names, read, folder)
        if len(shards) == 1:
            return
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        # save_pretrained deletes the shards that it finds beside its own.
        (folder / _WEIGHTS).rename(hidden := path.with_name(f".{path.name}"))
        with safe_open(hidden, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
    for name in set(weight_map.values()):
        (folder / f".{name}").rename(folder / name)
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / f"{_WEIGHTS}.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))


def _skeleton(model: Any) -> Any:
    """The float model without weights. Its save_pretrained knows a checkpoint's names."""
    config = copy.deepcopy(model.config)
    for holder in (config, config.get_text_config(decoder=True)):
        vars(holder).pop("quantization_config", None)
    with torch.device("meta"):
        skeleton = type(model)._from_config(config, dtype=config.dtype)
    skeleton.generation_config = model.generation_config
    skeleton._keys_to_ignore_on_save = model._keys_to_ignore_on_save
    return skeleton


def _plan_shards(skeleton: Any) -> list[list[str]]:
    """The names in each shard. A block stays whole, since saving may join its tensors."""
    state = skeleton.state_dict()
    blocks = defaultdict(list)
    for name in state:
        if name not in skeleton.all_tied_weights_keys:
            block = _BLOCK.match(name)
            blocks[block[0] if block else name.rpartition(".")[0]].append(name)
    shards: list[list[str]] = []
    room = 0
    for names in blocks.values():
        size = sum(state[name].nbytes for name in names)
        if size > room or not shards:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1] += names
        room -= size
    return shards


def _save_shard(
    skeleton: Any, names: list[str], read: Callable[[str], Tensor], folder: Path
) -> int:
    """Writes the config too, and gives the tensors' size."""
    tensors = {name: read(name).cpu() for name in names}
    size = sum(tensor.nbytes for tensor in tensors.values())
    skeleton.save_pretrained(folder, state_dict=tensors, max_shard_size=size + 1)
    return size
