"""Tokens per second of one decoder block with random weights, stock and patched.

The two phases are those of Petals' `--throughput dry_run`.
"""

import inspect
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..hf.families.registry import FAMILIES
from ..hf.patching.api import CPU_KERNEL, patch
from ..hf.weights.synthetic import decode_experts, random_decoder

INFERENCE_STEPS = 100
FORWARD_STEPS = 10
FORWARD_TOKENS = 1024
_FEWEST_STEPS = 3
_MOST_TURNS = 10  # the ratios of the turns give the spread
# RMS difference between the two blocks' outputs, over their RMS. On some CPUs, stock rounds to
# bfloat16 whatever the dtype.
_LARGEST_DIFFERENCE = 0.05

Call = tuple[tuple[Any, ...], dict[str, Any]]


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
        folders = [family.folder for family in FAMILIES if not family.text_model]
        if type(config).__module__.rpartition(".configuration_")[2] not in folders:
            raise ValueError(
                f"model type {config.model_type!r} is not supported; these are: "
                + ", ".join(folders)
            )
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", 1)
        if heads % (kv_heads or 1):
            raise ValueError(f"num_key_value_heads must divide the {heads} heads, got {kv_heads}")
        stock, self._model = (random_decoder(config, 1, dtype, device) for _ in range(2))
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
        name = report.fused[0].rpartition(".")[0]
        self._blocks = stock.get_submodule(name), self._model.get_submodule(name)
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

    def _record(self, tokens: int, steps: int, use_cache: bool) -> list[Call]:
        """What the model hands its block at each step, so that only the block is timed."""
        calls: list[Call] = []
        is_new = "cache" in inspect.signature(self._model.forward).parameters
        cache = {"cache" if is_new else "past_key_values": self._new_cache()} if use_cache else {}
        with self._blocks[1].register_forward_pre_hook(
            lambda _, args, kwargs: calls.append((args, kwargs)), with_kwargs=True
        ):
            for _ in range(steps):
                x = torch.randn(1, tokens, self._hidden, dtype=self._dtype, device=self._device)
                self._model(inputs_embeds=x, use_cache=use_cache, **cache)
        return calls

    def _cost(self, calls: list[Call]) -> float:
        """Times those calls on both blocks. This is also their warm-up."""
        return sum(self._time(block, self._with_new_cache(calls))[0] for block in self._blocks)

    def _race(self, calls: list[Call], tokens: int) -> Result:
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
        stock, ours = (len(calls) * tokens / sum(column) for column in zip(*times, strict=True))
        ratios = sorted(a / b for a, b in times)
        return Result(
            tokens, len(calls), stock, ours, statistics.median(ratios), ratios[0], ratios[-1]
        )

    def _time(self, block: Any, calls: Sequence[Call]) -> tuple[float, Tensor]:
        """The seconds of all the calls, and the output of the last."""
        self._synchronize()
        start = time.perf_counter()
        for args, kwargs in calls:
            out = block(*args, **kwargs)
        self._synchronize()
        return time.perf_counter() - start, (out[0] if isinstance(out, tuple) else out).float()

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)

    def _new_cache(self) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self._model.config)

    def _with_new_cache(self, calls: list[Call]) -> list[Call]:
        cache = self._new_cache()

        def swap(value: Any) -> Any:
            return cache if isinstance(value, type(cache)) else value

        return [
            (tuple(map(swap, args)), {name: swap(value) for name, value in kwargs.items()})
            for args, kwargs in calls
        ]


def _fitting(affordable: float, most: int) -> int:
    return min(max(int(affordable), _FEWEST_STEPS), most)
