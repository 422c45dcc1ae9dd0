"""The steps by which `load` gives each rank its share of a model."""

import copy
import json
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from ... import backends, bnb
from ...backends import ground, trust
from ...checks import positive_int
from ...distributed import world
from ...distributed.group import Group
from ...distributed.share import SHARE, Share
from .. import trial
from ..patching.api import patch
from ..patching.modules import FusedHead
from ..weights.digest import digest
from ..weights.synthetic import random_causal_lm
from .cuts import cuts_of
from .shares import Cut

_CUT = "_nf4fuse_cut"
_TRIAL_VOCABULARY = 256
_LOCAL_SETTINGS = ("_name_or_path", "transformers_version", "quantization_config")


class Splitter:
    """Joins the ranks that will hold one model with this one, and plans this one's share."""

    def __init__(self, size: Any, device_map: Any) -> None:
        count = world.rank_and_count()[1]
        try:
            size = positive_int("tensor_parallel", size)
            world.check_size("tensor_parallel", size)
            self.device = device = _device_of(device_map)
        except (TypeError, ValueError) as error:
            if count > 1:
                (everyone := Group(count)).refuse(error)
                everyone.close()
            raise
        everyone = Group(count)
        on_gpu = device.type == "cuda"
        everyone.agree({"tensor_parallel": size, "the device": device.type})
        own = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else socket.gethostname()
        places = everyone.gather(own)
        self.group = Group(size)
        self._neighbours = places.count(own)
        if on_gpu and len(set(places)) == len(places):  # NCCL refuses ranks that share a card
            self.group.use_nccl()
        everyone.close()

    def plan(self, model: Any, files: Sequence[str], settings: Any) -> dict[str, Cut]:
        """Marks a model that has no weights yet as split. Gives the cuts by their layers' names."""
        group = self.group
        found = model.config.to_dict() | settings.to_dict()
        found = {key: value for key, value in found.items() if key not in _LOCAL_SETTINGS}
        group.agree(json.loads(json.dumps(found | {"dtype": model.dtype}, default=str)))
        if settings.bnb_4bit_quant_type != "nf4":
            raise ValueError(f"tensor_parallel needs NF4, got {settings.bnb_4bit_quant_type}")
        blocks = cuts_of(model, group.rank, group.size)
        agree_on_files(group, "the model's files", list(map(Path, files)))

        share = Share(group, blocks[0].heads.queries, self._neighbours)
        cuts = {layer: cut for block in blocks for layer, cut in block.layers.items()}
        setattr(model, SHARE, share)
        for block, attention, heads, _ in blocks:
            attention.num_key_value_groups = len(heads.queries) // len(heads.kv)
            setattr(block, SHARE, share)
            setattr(attention, SHARE, share)
        return {name: cuts[layer] for name, layer in model.named_modules() if layer in cuts}


def shrink(model: Any, cuts: dict[str, Cut]) -> None:
    """Gives the layers that `cuts` names empty parameters of their shares' shapes.

    `in_features` and `out_features` stay the whole's, so that PEFT can load an adapter.
    """
    for name, cut in cuts.items():
        layer = model.get_submodule(name)
        vars(layer).update({SHARE: getattr(model, SHARE), _CUT: cut})
        for key, shape in (("weight", cut.shape), ("bias", cut.shape[:1])):
            if getattr(layer, key) is not None:
                empty = torch.empty(shape, dtype=model.dtype, device="meta")
                setattr(layer, key, nn.Parameter(empty))


def finish(model: Any) -> None:
    """Cuts the LoRAs that have been loaded whole, and makes the share refuse to pass for all."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            module.save_pretrained = _refuse_to_save
        if type(module) is nn.Linear and _CUT in vars(module):  # `patch` leaves it as it is
            module.__class__ = FusedHead
        if not bnb.is_adapter(module) or _CUT not in vars(base := module.get_base_layer()):
            continue
        cut: Cut = getattr(base, _CUT)
        for down, up in zip(module.lora_A.values(), module.lora_B.values(), strict=True):
            if down.weight.shape[1] != len(cut.columns):
                down.weight.data = down.weight.data[:, cut.columns].contiguous()
            if len(up.weight) != cut.shape[0]:
                up.weight.data = cut.of_rows(up.weight.data)


def try_family(model: Any) -> None:
    """Stock cannot run a share. So on untested ground, a random block is tried in its place."""
    weight = model.get_input_embeddings().weight
    if not trial.is_needed(weight) or isinstance(backends.find(None, weight), str):
        return
    config = copy.deepcopy(model.config.get_text_config(decoder=True))
    config.vocab_size = _TRIAL_VOCABULARY
    whole = random_causal_lm(config, 1, weight.dtype, weight.device)
    try:
        patch(whole, strict=True)
    except ValueError as error:
        # The reference stands in for a GPU's kernels, but reads a family's code as they do.
        reason = str(error).partition(": ")[2].removesuffix(f"; {trust.HOW_TO_REPORT}")
        if ground.untested_libraries() or not trust.withdraw(weight.device, weight.dtype, reason):
            raise ValueError(f"the model cannot be split: {reason}") from error


def _device_of(device_map: Any) -> torch.device:
    if device_map is None:
        device_map = world.gpu_of_this_rank() or "cpu"
    try:
        device = torch.device(device_map[""] if isinstance(device_map, dict) else device_map)
    except (KeyError, RuntimeError, TypeError):
        raise ValueError(f"tensor_parallel needs one device a rank, got {device_map!r}") from None
    return (world.gpu_of_this_rank() or device) if device == torch.device("cuda") else device


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "save_pretrained would write one rank's share of a model that tensor_parallel has split; "
        "load it without, or use `nf4fuse quantize`"
    )


def agree_on_files(group: Group, name: str, paths: Sequence[Path]) -> None:
    """Refuses files that differ between ranks.

    Hashing reads them whole, so ranks that have opened the very same files skip it.
    """
    stats = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns) for s in map(os.stat, paths)]
    if len(set(group.gather(f"{socket.gethostname()} {stats}"))) > 1:
        group.agree({name: digest(paths)})
