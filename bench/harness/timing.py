"""The one way in which the benchmarks time things: interleaved, and on cold weights."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

Call = Callable[[], object]
SAMPLE_SECONDS = 0.005  # long enough that waking the threads does not count


class Timing(NamedTuple):
    samples: dict[int, float]  # seconds a call, by round

    def quantile(self, share: float) -> float:
        return float(torch.tensor(list(self.samples.values())).quantile(share))

    def per(self, count: int) -> "Timing":
        return Timing({round_: seconds / count for round_, seconds in self.samples.items()})

    def times_slower_than(self, other: "Timing") -> float:
        """The median of the ratios within a round, in which both met the same neighbours."""
        rounds = self.samples.keys() & other.samples.keys()
        return statistics.median(self.samples[i] / other.samples[i] for i in rounds)


def cold_copies(weight_bytes: int, device: torch.device) -> int:
    """How many copies of a weight to take in turn, so that none is in a cache when it is read."""
    if device.type == "cuda":
        cache = torch.cuda.get_device_properties(device).L2_cache_size
    else:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        cache = 1024 * max((int(file.read_text().strip("K\n")) for file in files), default=0)
    return math.ceil(max(2 * cache, 2**26) / weight_bytes)


def measure(
    contenders: Sequence[Sequence[Call]],
    device: torch.device,
    seconds: float,
    graphs: bool = False,
    sample_seconds: float = SAMPLE_SECONDS,
) -> list[Timing]:
    """Each contender is one call for each copy of its weights, and gets about `seconds`.

    A round samples them in a turning order. The first is in every round, and slow ones skip some.
    """
    samplers = [
        _graph_sampler(calls, device) if graphs else _sampler(calls, device, sample_seconds)
        for calls in contenders
    ]
    timings = [Timing({0: sampler.first}) for sampler in samplers]
    # A close race gets at least five samples and any other three, whatever they cost.
    least = [5 if sampler.first < 2.5 * samplers[0].first else 3 for sampler in samplers]
    counts = [max(n, round(seconds / s.cost)) for n, s in zip(least, samplers, strict=True)]
    rounds = min(counts[0], 40)
    for round_ in range(1, rounds):
        for turn in range(len(contenders)):
            i = (round_ + turn) % len(contenders)
            if round_ * counts[i] % rounds < counts[i]:  # which spreads its samples evenly
                timings[i].samples[round_] = samplers[i].sample()
    return timings


class _Sampler(NamedTuple):
    sample: Callable[[], float]  # gives the seconds of one call
    first: float
    cost: float  # of a sample, which may be many calls


def _sampler(calls: Sequence[Call], device: torch.device, seconds: float) -> _Sampler:
    turns = itertools.cycle(reversed(calls))  # the check has just warmed the first

    def run(count: int) -> float:
        return _elapsed(lambda: _run_all(itertools.islice(turns, count)), device) / count

    once = run(1)
    if once < seconds:
        once = run(len(calls))
    count = math.ceil(seconds / once)
    return _Sampler(lambda: run(count), once, once * count)


def _graph_sampler(calls: Sequence[Call], device: torch.device) -> _Sampler:
    calls = list(calls) * math.ceil(32 / len(calls))
    _run_all(calls)  # compiles, which a capture may not
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _run_all(calls)
    graph.replay()  # the first replay also uploads the graph
    cost = _elapsed(graph.replay, device)
    return _Sampler(lambda: _elapsed(graph.replay, device) / len(calls), cost / len(calls), cost)


def _run_all(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


def _elapsed(call: Call, device: torch.device) -> float:
    if device.type != "cuda":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    before.record()
    call()
    after.record()
    after.synchronize()
    return float(before.elapsed_time(after)) / 1000
