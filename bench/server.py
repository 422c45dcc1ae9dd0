"""Times `nf4fuse serve` on loopback, beside `generate` called directly.

A client sends one prompt, waits for the reply, and then sends its next. Latency is that of one
request. The last two columns compare tokens/s within each round. The model is in float32.
"""

import contextlib
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import command
import nf4fuse
import results
from nf4fuse.checks import require_extra
from packer_lists import Prompts, random_prompts
from timing import measure

PROMPTS, NEW_TOKENS, REQUESTS_A_CLIENT = 16, 16, 2
PATIENCE = 600  # seconds, for the server to start and for each reply
NO_SHORTCUTS = "--no-prefix-cache", "--draft-tokens", "0"  # these prompts recur, and are random
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serving(name: str, device: torch.device, *others: str) -> Iterator[str]:
    flags = ["--port", "0", "--dtype", "float32", "--device", str(device), *others]
    env = {key: value for key, value in os.environ.items() if key != "NF4FUSE_API_KEY"}
    with tempfile.NamedTemporaryFile() as log:
        program = [sys.executable, "-m", "nf4fuse", "serve", name, *flags]
        with subprocess.Popen(program, stderr=log, env=env) as process:
            try:
                deadline, path = time.monotonic() + PATIENCE, Path(log.name)
                while not (found := re.search(r" at (http\S+);", path.read_text())):
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise OSError(f"the server did not start: {path.read_text()}")
                    time.sleep(0.1)
                yield found[1]
            finally:
                process.kill()


def put(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), method="PUT")
    with _OPENER.open(request, timeout=PATIENCE) as response:
        return json.load(response)


def ask(url: str, prompts: Prompts, **fields: Any) -> Prompts:
    body = {"prompts": prompts, "tokens_to_generate": NEW_TOKENS, "top_k": 1} | fields
    wholes = put(f"{url}/api", body)["tokens"]
    return [whole[len(prompt) :] for prompt, whole in zip(prompts, wholes, strict=True)]


class Contender:
    """Clients that work through their requests together, and check each reply."""

    def __init__(
        self,
        send: Callable[[Prompts], Prompts],
        clients: int,
        requests: list[tuple[Prompts, Prompts]],
    ) -> None:
        self._send, self._clients, self._requests = send, clients, requests
        self.tokens = sum(len(new) for _, expected in requests for new in expected)
        self.latencies: list[float] = []

    def __call__(self) -> None:
        if self._clients == 1:  # on this thread, which has torch's team of threads
            list(map(self._one, self._requests))
        else:
            with ThreadPoolExecutor(self._clients) as pool:
                list(pool.map(self._one, self._requests))

    def _one(self, request: tuple[Prompts, Prompts]) -> None:
        start = time.perf_counter()
        if self._send(request[0]) != request[1]:
            raise ArithmeticError("a reply differs from that of nf4fuse.generate")
        self.latencies.append(time.perf_counter() - start)


def contenders(
    name: str, device: torch.device, size: int | None, url: str, counts: list[int]
) -> dict[str, Contender]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = nf4fuse.load(name, dtype=torch.float32, device_map={"": device})

    def direct(prompts: Prompts) -> Prompts:
        options = {"micro_batch_size": size, "max_new_tokens": NEW_TOKENS, "draft_tokens": 0}
        return [each.tokens for each in nf4fuse.generate(model, tokenizer, prompts, **options)]

    prompts = [[i % len(tokenizer) for i in row] for row in random_prompts(PROMPTS, median=24)]
    expected, served = direct(prompts), functools.partial(ask, url)
    found = {
        f"generate, {PROMPTS} prompts": Contender(direct, 1, [(prompts, expected)]),
        f"one request of {PROMPTS}": Contender(served, 1, [(prompts, expected)]),
    }
    singles = [([prompt], [new]) for prompt, new in zip(prompts, expected, strict=True)]
    for count in counts:
        places = range(max(4, count * REQUESTS_A_CLIENT))
        requests = [singles[place % PROMPTS] for place in places]
        found[f"{count} client{'s' * (count > 1)}"] = Contender(served, count, requests)
    return found


def race(found: dict[str, Contender], seconds: float) -> list[results.Row]:
    timings = measure([[each] for each in found.values()], torch.device("cpu"), seconds)
    entries, rows = list(zip(found.values(), timings, strict=True)), []
    print(
        f"\n{'':22}{'tokens/s':>9}{'p20-p80':>15} runs  latency, s   worst  x generate  x 1 client"
    )
    for name, (contender, timing) in zip(found, entries, strict=True):
        low, rate, high = (contender.tokens / timing.quantile(q) for q in (0.8, 0.5, 0.2))
        direct, alone = (
            contender.tokens / other.tokens / timing.times_slower_than(its)
            for other, its in (entries[0], entries[2])
        )
        latency, worst = statistics.median(contender.latencies), max(contender.latencies)
        print(
            f"{name:22}{rate:9.1f}{f'{low:.1f}-{high:.1f}':>15}{len(timing.samples):5}"
            f"{latency:12.2f}{worst:8.2f}{direct:11.2f}x{alone:11.2f}x"
        )
        row = {"contender": name, "tokens_per_second": rate, "runs": len(timing.samples)}
        row |= {"latency": latency, "worst_latency": worst}
        rows.append(row | {"times_generate": direct, "times_one_client": alone})
    return rows


def main() -> None:
    parser = command.parser(__doc__, seconds=20)
    parser.add_argument("--clients", nargs="+", type=int, default=[4, 8, 16], metavar="N")
    parser.add_argument("--micro-batch-size", type=int, metavar="M", help="default: a budget")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = command.parse(parser)
    if not all(0 < count <= 1024 for count in args.clients):
        parser.error("--clients must be from 1 to 1024")
    try:
        require_extra("serve", "transformers", "fastapi", "uvicorn", "prometheus_client")
    except ImportError as error:
        parser.error(str(error))
    device, machine = command.start(args, __doc__)
    size, counts = args.micro_batch_size, sorted({1, *args.clients})
    flags = ["--micro-batch-size", str(size)] if size else []
    with serving(args.model, device, *NO_SHORTCUTS, *flags) as url:
        rows = race(contenders(args.model, device, size, url, counts), args.seconds)
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
