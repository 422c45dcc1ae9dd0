"""What `/metrics` shows."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..engine.runner import Load
from ..engine.scheduler import Step

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    def __init__(self, queued: Callable[[], int], running: Callable[[], int]) -> None:
        registry = self.registry = CollectorRegistry()
        self._total = Load()
        self._total_prompt_tokens = 0

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"nf4fuse_{name}", meaning, labels, registry=registry)

        self._requests = counter("requests", "Finished requests", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that were started")
        self._cached_tokens = counter("cached_tokens", "Of those, the ones shared and not read")
        self._new_tokens = counter("generated_tokens", "New tokens, of every beam too")
        self._seconds = Histogram(
            "nf4fuse_request_seconds", "Latency", ["route"], buckets=_SECONDS, registry=registry
        )
        gauges = {
            "queue_depth": ("Prompts that wait", queued),
            "running_prompts": ("Prompts in a batch", running),
            "filler_share": ("Of the model's rows, those with no live prompt", self._fillers),
            "padding_share": ("Of the live rows' input, the padding", self._padding),
            "cached_share": ("Of the prompts' tokens, those shared and not read", self._cached),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"nf4fuse_{name}", meaning, registry=registry).set_function(read)

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def note_step(self, step: Step) -> None:
        self._prompt_tokens.inc(step.prompt_tokens)
        self._total_prompt_tokens += step.prompt_tokens
        self._cached_tokens.inc(step.load.cached_tokens)
        self._new_tokens.inc(step.new_tokens)
        self._total = Load(*map(sum, zip(self._total, step.load, strict=True)))

    def _fillers(self) -> float:
        return self._total.fillers / (self._total.rows or 1)

    def _cached(self) -> float:
        return self._total.cached_tokens / (self._total_prompt_tokens or 1)

    def _padding(self) -> float:
        return self._total.padding / (self._total.places or 1)
