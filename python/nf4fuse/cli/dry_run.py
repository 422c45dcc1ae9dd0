"""Tokens per second of one decoder block with random weights, stock and patched.

The two phases are those of Petals' `--throughput dry_run`. Where a model's blocks differ in their
weights, one of each kind is timed, and the figure is that of the model's average block.
"""

import contextlib
import inspect
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hf.families.registry import FAMILIES
from ..hf.patching.api import CPU_KERNEL, patch
from ..hf.weights.synthetic import decode_experts, random_decoder, shares_keys, with_blocks

INFERENCE_STEPS = 100
FORWARD_STEPS = 10
FORWARD_TOKENS = 1024
_FEWEST_STEPS = 3
_MOST_TURNS = 10  # the ratios of the turns give the spread
# RMS difference between the two blocks' outputs, over their RMS. On some CPUs, stock rounds to
# bfloat16 whatever the dtype.
_LARGEST_DIFFERENCE = 0.05

Call = tuple[tuple[Any, ...], dict[str, Any]]
Step = list[Call]  # one for each kind of block


class Result(NamedTuple):
    tokens_per_batch: int
    steps: int
    stock_tokens_per_second: float
    nf4fuse_tokens_per_second: float
    ratio: float  # the median over the turns
    lowest_ratio: float
    highest_ratio: float


class DryRun:
    def __init__(self, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        families = {family.folder: family for family in FAMILIES if family.text_class}
        family = families.get(type(config).__module__.rpartition(".configuration_")[2])
        if family is None:
            raise ValueError(
                f"model type {config.model_type!r} is not supported; these are: "
                + ", ".join(families)
            )
        kinds = _kinds_of_blocks(config)
        # Their mean is 1, so a weighted time stays near what the blocks really take.
        self._weights = [len(kinds) * len(each) / config.num_hidden_layers for each in kinds]
        config = with_blocks(config, [each[0] for each in kinds])
        stock, self._model = (random_decoder(config, len(kinds), dtype, device) for _ in range(2))
        decode_experts(stock)
        for layer in stock.modules() if device.type == "cpu" else ():
            if getattr(layer, CPU_KERNEL, False) and layer.in_features % 64:
                raise ValueError(
                    "on this CPU, stock bitsandbytes runs only layers whose width is a multiple "
                    f"of 64, got {layer.in_features}"
                )
        report = patch(self._model)
        if not report.fused:
            raise ValueError(f"this {config.model_type} block is not supported: {report}")
        self._blocks = stock.get_submodule(family.blocks), self._model.get_submodule(family.blocks)
        self._hidden = config.hidden_size
        self._dtype = dtype
        self._device = device
        # A config may be wrong in ways that only a step shows.
        self._cost(self._record(1, 2, use_cache=True))

    def inference(self, seconds: float, steps: int | None, context: int) -> Result:
        """One token a step, with a cache that grows."""
        if steps is None:
            cost = self._cost(self._record(1, 1, use_cache=True))
            steps = _fitting(seconds / cost, min(INFERENCE_STEPS, context))
        return self._race(self._record(1, steps, use_cache=True), 1)

    def forward(
        self, seconds: float, steps: int | None, tokens: int | None, context: int
    ) -> Result:
        """Many tokens a step, with no cache. To fit the time, steps are cut first."""
        most = tokens or min(FORWARD_TOKENS, context)
        size = tokens or min(4, most)
        cost = self._cost(calls := self._record(size, 1, use_cache=False))
        fixed = 0.0  # what a step costs besides its tokens, such as dequantizing
        while size < most:
            allowed = (seconds / ((steps or _FEWEST_STEPS) + 1) - fixed) / (cost - fixed)
            if allowed < 2:
                break
            larger = min(most, size * (4 if allowed >= 4 else 2))
            before = cost
            cost = self._cost(calls := self._record(larger, 1, use_cache=False))
            fixed = min(max(before - (cost - before) * size / (larger - size), 0), 0.9 * cost)
            size = larger
            seconds = seconds - before
        return self._race(calls * (steps or _fitting(seconds / cost - 1, FORWARD_STEPS)), size)

    def _record(self, tokens: int, steps: int, use_cache: bool) -> list[Step]:
        """What the model hands its blocks at each step, so that only the blocks are timed."""
        calls: list[Step] = []
        is_new = "cache" in inspect.signature(self._model.forward).parameters
        cache = {"cache" if is_new else "past_key_values": self._new_cache()} if use_cache else {}

        def record(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            calls[-1].append((args, kwargs))

        with contextlib.ExitStack() as hooks:
            for block in self._blocks[1]:
                hooks.enter_context(block.register_forward_pre_hook(record, with_kwargs=True))
            for _ in range(steps):
                calls.append([])
                self._model(**self._inputs(tokens), use_cache=use_cache, **cache)
        return calls

    def _inputs(self, tokens: int) -> dict[str, Tensor]:
        shapes: dict[str, tuple[int, ...]] = {"inputs_embeds": (self._hidden,)}
        if width := getattr(self._model.config, "hidden_size_per_layer_input", 0):
            shapes["per_layer_inputs"] = len(self._weights), width
        return {
            name: torch.randn(1, tokens, *shape, dtype=self._dtype, device=self._device)
            for name, shape in shapes.items()
        }

    def _cost(self, calls: list[Step]) -> float:
        """Times those calls on both models. This is also their warm-up."""
        return sum(self._time(each, self._with_new_cache(calls))[0] for each in self._blocks)

    def _race(self, calls: list[Step], tokens: int) -> Result:
        own = [self._with_new_cache(calls) for _ in self._blocks]
        turns = min(len(calls), _MOST_TURNS)
        times = []
        for first, end in itertools.pairwise(len(calls) * i // turns for i in range(turns + 1)):
            stock, expected = self._time(self._blocks[0], own[0][first:end])
            ours, actual = self._time(self._blocks[1], own[1][first:end])
            difference = float((actual - expected).norm() / expected.norm())
            if not difference <= _LARGEST_DIFFERENCE:
                raise FloatingPointError(
                    f"the patched block is {difference:.1e} from stock, so its speed means "
                    "nothing; run `nf4fuse check`"
                )
            times.append((stock, ours))
        work = len(calls) * tokens * len(self._weights)
        stock, ours = (work / sum(column) for column in zip(*times, strict=True))
        ratios = sorted(a / b for a, b in times)
        return Result(
            tokens, len(calls), stock, ours, statistics.median(ratios), ratios[0], ratios[-1]
        )

    def _time(self, blocks: Any, calls: Sequence[Step]) -> tuple[float, Tensor]:
        """The weighted seconds of all the calls, and each block's last output."""
        seconds = 0.0
        outputs = []
        for index, (block, weight) in enumerate(zip(blocks, self._weights, strict=True)):
            self._synchronize()
            start = time.perf_counter()
            for step in calls:
                args, kwargs = step[index]
                out = block(*args, **kwargs)
            self._synchronize()
            seconds += weight * (time.perf_counter() - start)
            outputs.append(out[0] if isinstance(out, tuple) else out)
        return seconds, torch.stack(outputs).float()

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    def _new_cache(self) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self._model.config)

    def _with_new_cache(self, calls: list[Step]) -> list[Step]:
        cache = self._new_cache()

        def swap(value: Any) -> Any:
            return cache if isinstance(value, type(cache)) else value

        def swapped(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
            return tuple(map(swap, args)), {name: swap(value) for name, value in kwargs.items()}

        return [[swapped(*call) for call in step] for step in calls]


def _kinds_of_blocks(config: Any) -> list[list[int]]:
    """The blocks' indices, in groups whose attention has weights of the same shapes."""
    kinds = defaultdict(list)
    layer_types = getattr(config, "layer_types", None)
    for index in range(config.num_hidden_layers):
        own = config.per_layer_config[index] if getattr(config, "is_heterogeneous", 0) else config
        heads = own.num_attention_heads
        kv_heads = getattr(own, "num_key_value_heads", 1)
        if heads % (kv_heads or 1):
            raise ValueError(f"num_key_value_heads must divide the {heads} heads, got {kv_heads}")
        is_recurrent = bool(layer_types and layer_types[index] == "linear_attention")
        head_dim = getattr(own, "head_dim", None)
        kinds[is_recurrent, kv_heads, head_dim, shares_keys(config, index)].append(index)
    return list(kinds.values())


def _fitting(affordable: float, most: int) -> int:
    return min(max(int(affordable), _FEWEST_STEPS), most)
