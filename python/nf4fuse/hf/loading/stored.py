"""Reads what a checkpoint stores in 4 bits, in place of transformers.

transformers goes by the config, and knows 4 bits only in a linear layer. But a skip list may be
stale, and what was a linear layer in transformers 4 may now be a router, or one expert of a stack.
"""

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from bitsandbytes import functional
from bitsandbytes.nn import Linear4bit, Params4bit
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.modeling_utils import load_state_dict

from ... import bnb
from ...nf4 import NF4Weight
from ..experts import NF4Experts, as_parameter, as_weight, quantize_parameter, stack_names
from ..splitting.shares import Cut
from ..weights.rounding import holds_fine_tune, keep_fine_tune
from .faults import wrong_shape

_PARTS = re.compile(r"\.(quant_state\.bitsandbytes__\w+|(nested_)?(absmax|quant_map))$")
_EXPERT = re.compile(r"\.(\d+)\.[^.]+\.weight$")
_STACKING = ("MergeModulelist",), ("MergeModulelist", "Concatenate")


class Stored(loading.WeightConverter):
    """Takes the checkpoint's 4-bit tensors out of transformers' hands, and any others of the same
    experts. `sources` has their keys, in order, by the parameter that they make.
    """

    def __init__(
        self, model: Any, files: Sequence[str], transforms: Sequence[Any], weights_only: bool
    ) -> None:
        super().__init__("nf4fuse", "nf4fuse", [loading.MergeModulelist()], force_cpu=True)
        self._read = functools.partial(load_state_dict, weights_only=weights_only)
        self._files = {key: file for file in files for key in self._read(file, map_location="meta")}
        self._parts: dict[str, list[str]] = defaultdict(list)  # the keys beside a 4-bit tensor's
        for key in self._files:
            if found := _PARTS.search(key):
                self._parts[key[: found.start()]].append(key)
        self._mapped: dict[str, dict[str, Tensor]] = {}
        self._targets: dict[str, str] = {}  # by key, as transformers will have renamed that
        self.sources: dict[str, list[str]] = {}
        self._transforms = transforms
        self._cuts: dict[str, Cut] = {}
        self._nests = False
        if self._parts:
            self._find_sources(model)

    def cut(self, model: Any, cuts: dict[str, Cut], nests: bool, device: torch.device) -> None:
        """Takes all of those layers' tensors too, to read only a share of each.

        `nests` says whether floats would get nested scales, which round them. They are quantized
        on the `device`.
        """
        self._cuts = cuts
        self._nests = nests
        self._device = device
        self._find_sources(model)

    def is_nf4(self, target: str) -> bool:
        keys = self.sources.get(target, [""])
        return all(f"{key}.quant_state.bitsandbytes__nf4" in self._files for key in keys)

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self._targets.get(source_key)
        return (source_key, None) if target is None else (target, self.source_patterns[0])

    def add_tensor(self, *_: object) -> None:
        """Ignores the tensor, which transformers would cast."""

    def __deepcopy__(self, _: object) -> "Stored":
        return self  # transformers asks for a copy for each key

    def convert(self, layer_name: str, model: Any = None, **_: object) -> dict[str, Tensor]:  # type: ignore[override]
        path, _dot, name = layer_name.rpartition(".")
        module = model.get_submodule(path)
        keys = self.sources[layer_name]
        empty = getattr(module, name)
        if path in self._cuts:
            return {layer_name: self._share(keys[0], module, name, self._cuts[path], model.dtype)}
        if isinstance(module, Linear4bit):
            shape = module.out_features, module.in_features
            return {layer_name: self._tensor(keys[0], shape, module)}
        is_stack = name in stack_names(module)
        shape = empty.shape
        if is_transposed := is_stack and module.is_transposed:
            shape = empty.mT.shape
        if is_stack and _EXPERT.search(keys[0]):
            parts = self._experts(layer_name, shape)
        else:
            parts = [self._tensor(keys[0], shape)]
        if is_stack and isinstance(module, NF4Experts) and self.is_nf4(layer_name):
            return {layer_name: _joined(layer_name, parts, shape) if parts[1:] else parts[0]}
        floats = torch.cat([_floats(part, empty.dtype) for part in parts]).view(shape)
        found: dict[str, Tensor] = {layer_name: floats.mT.contiguous() if is_transposed else floats}
        if isinstance(module, NF4Experts) and is_stack:
            quantize: Any = self.quantization_operation
            found = quantize.convert(found, model=model)
        return found

    def _share(self, key: str, layer: Any, name: str, cut: Cut, dtype: torch.dtype) -> Tensor:
        """The file is mapped, so what is not copied here is never read."""
        N = layer.out_features
        K = layer.in_features
        if name == "bias":
            return cut.of_rows(self._tensor(key, (N,))).to(dtype)
        stored = self._tensor(key, (N, K))
        if not isinstance(layer, Linear4bit):
            return cut.of_floats(stored).to(dtype)
        if isinstance(stored, Params4bit):
            if reason := bnb.why_not_nf4(stored):
                raise ValueError(f"{key} cannot be split: {reason}")
            own = cut.of_nf4(as_weight(stored))
        elif cut.blocksize(K, 64) == 64 and not self._nests and not holds_fine_tune(stored, dtype):
            with _naming(f"this rank's share of {key}"):
                own = NF4Weight.quantize(cut.of_floats(stored).to(self._device, dtype))
        else:  # its scales, or its random rounding, depend on values outside the share
            floats = stored.to(self._device, dtype)
            with _naming(key):
                whole = quantize_parameter(floats, self._nests)
            keep_fine_tune(whole, floats)
            own = cut.of_nf4(as_weight(whole))
        return as_parameter(own, own.shape, dtype)  # type: ignore[no-any-return]

    def _find_sources(self, model: Any) -> None:
        transforms = self._transforms
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        state = model.state_dict()
        found = defaultdict(list)
        for key in {key for key in self._files if not _PARTS.search(key)} | set(self._parts):
            rules = renamings, converters, model.base_model_prefix, state
            target, pattern = loading.rename_source_key(key, *rules)
            if target not in state and key in state:
                target = key
                pattern = None
            if target in state:
                found[target].append((key, pattern))
        for target, sources in found.items():
            is_cut = target.rpartition(".")[0] in self._cuts
            if not (is_cut or any(key in self._parts for key, _ in sources)):
                continue
            if (pattern := sources[0][1]) and _EXPERT.search(sources[0][0]):
                converter = by_pattern[pattern]
                if tuple(type(op).__name__ for op in converter.operations) in _STACKING:
                    order = converter.source_patterns.index
                    sources.sort(key=lambda each: (_expert_of(each[0]), order(each[1] or "")))
                    pattern = None
            if pattern and not target.endswith(("gate_up_proj", "up_proj", "down_proj")):
                raise ValueError(f"{sources[0][0]} is in 4 bits, and transformers must reshape it")
            self.sources[target] = [key for key, _ in sources]
            for key in self.sources[target]:
                for each in (key, *self._parts.get(key, ())):
                    self._targets[loading.rename_source_key(each, renamings, [])[0]] = target

    def _experts(self, target: str, shape: Sequence[int]) -> list[Tensor]:
        """The linear layers of a stack, in its order."""
        keys = self.sources[target]
        experts, N, K = shape
        layers = 2 if target.endswith("gate_up_proj") else 1
        numbers = list(map(_expert_of, keys))
        if numbers != sorted([*range(experts)] * layers):
            odd = [
                n for n in {*range(experts), *numbers} if numbers.count(n) != layers or n >= experts
            ]
            raise ValueError(
                f"{target} needs {layers} weights of each of {experts} experts, and the checkpoint "
                f"has {numbers.count(odd[0])} of expert {odd[0]}"
            )
        return [self._tensor(key, (N // layers, K)) for key in keys]

    def _tensor(self, key: str, shape: Sequence[int], module: Any = None) -> Tensor:
        """A Params4bit of that shape, or floats."""
        found = self._get(key)
        if key in self._parts:
            state = {part[len(key) + 1 :]: self._get(part) for part in self._parts[key]}
            try:
                found = Params4bit.from_prequantized(found, state, device="cpu", module=module)
                if not bnb.why_not_nf4(found):
                    as_weight(found)  # checks the sizes
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                raise ValueError(f"{key} is no whole 4-bit tensor: {cause}") from error
        if (stored := tuple(getattr(found, "quant_state", found).shape)) != tuple(shape):
            raise ValueError(wrong_shape(key, stored, shape))
        return found

    def _get(self, key: str) -> Tensor:
        if (file := self._files.get(key)) is None:
            raise ValueError(f"the checkpoint lacks {key}")
        if file not in self._mapped:
            self._mapped[file] = self._read(file)
        return self._mapped[file].pop(key)


@contextlib.contextmanager
def _naming(tensor: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{tensor} cannot be quantized: {error}") from error


def _expert_of(key: str) -> int:
    found = _EXPERT.search(key)
    return int(found[1]) if found else -1


def _floats(tensor: Any, dtype: torch.dtype) -> Tensor:
    if not isinstance(tensor, Params4bit):
        found: Tensor = tensor
    elif bnb.why_not_nf4(tensor):
        found = functional.dequantize_4bit(tensor.data, tensor.quant_state)
    else:
        found = as_weight(tensor).dequantize()
    return found.to(dtype)


def _joined(target: str, parts: Sequence[Any], shape: Sequence[int]) -> Any:
    """Stacks the NF4 weights of single experts.

    Nested scales belong to one tensor, so they are expanded, which is exact.
    """
    weights = list(map(as_weight, parts))
    sizes = {weight.blocksize for weight in weights}
    N, K = weights[0].shape
    if len(sizes) > 1 or N * K % max(sizes):
        raise ValueError(
            f"the experts of {target}, {(N, K)}, do not fill blocks of {sorted(sizes)}"
        )
    packed = torch.cat([weight.packed for weight in weights])
    scales = torch.cat([weight._scales(0, len(weight.absmax)) for weight in weights])
    whole = NF4Weight(packed, scales, (len(weights) * N, K), *sizes)
    return as_parameter(whole, tuple(shape), parts[0].quant_state.dtype)
