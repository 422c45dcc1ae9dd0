"""Times `nf4fuse serve` on loopback, beside `generate` called directly.

A client sends one prompt, waits for its 16 new tokens, and then sends its next. Nothing is drafted
or shared, and each reply is checked against `generate`. Times are per new token.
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

import torch

import nf4fuse
from harness import command, models
from harness.machine import DTYPE_NAMES
from harness.prompts import Prompts, ragged
from harness.results import Entry, race
from nf4fuse.checks import require_extra

PROMPTS = 16
NEW_TOKENS = 16
REQUESTS_A_CLIENT = 2
PATIENCE = 600  # seconds, for the server to start and for each reply
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))

Request = tuple[Prompts, Prompts]  # its prompts, and the new tokens that it must get


@contextlib.contextmanager
def serving(name: str, device: torch.device) -> Iterator[str]:
    """Starts a server, and gives its address."""
    program = [sys.executable, "-m", "nf4fuse", "serve", name, "--port", "0"]
    program += ["--device", str(device), "--no-prefix-cache", "--draft-tokens", "0"]
    env = {key: value for key, value in os.environ.items() if key != "NF4FUSE_API_KEY"}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(program, stderr=log, env=env) as process,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            path = Path(log.name)
            while not (found := re.search(r" at (http\S+);", path.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise OSError(f"the server did not start: {path.read_text()}")
                time.sleep(0.1)
            yield found[1]
        finally:
            process.kill()


def ask(url: str, prompts: Prompts) -> Prompts:
    body = {"prompts": prompts, "tokens_to_generate": NEW_TOKENS, "top_k": 1}
    request = urllib.request.Request(f"{url}/api", json.dumps(body).encode(), method="PUT")
    with _OPENER.open(request, timeout=PATIENCE) as response:
        wholes = json.load(response)["tokens"]
    return [whole[len(prompt) :] for prompt, whole in zip(prompts, wholes, strict=True)]


class Clients:
    """Clients that work through their requests together, and check each reply."""

    def __init__(
        self, send: Callable[[Prompts], Prompts], count: int, requests: list[Request]
    ) -> None:
        self._send = send
        self._count = count
        self._requests = requests
        self.tokens = sum(len(new) for _, expected in requests for new in expected)
        self.latencies: list[float] = []

    def __call__(self) -> None:
        if self._count == 1:  # on this thread, which has torch's team of threads
            list(map(self._one, self._requests))
        else:
            with ThreadPoolExecutor(self._count) as pool:
                list(pool.map(self._one, self._requests))

    def _one(self, request: Request) -> None:
        prompts, expected = request
        start = time.perf_counter()
        if self._send(prompts) != expected:
            raise ArithmeticError("a reply differs from that of nf4fuse.generate")
        self.latencies.append(time.perf_counter() - start)


def contenders(model: torch.nn.Module, url: str, counts: list[int]) -> dict[str, Clients]:
    def direct(prompts: Prompts) -> Prompts:
        made = nf4fuse.generate(model, None, prompts, max_new_tokens=NEW_TOKENS, draft_tokens=0)
        return [each.tokens for each in made]

    served = functools.partial(ask, url)
    prompts = ragged(model.config.vocab_size, PROMPTS, median=24)
    expected = direct(prompts)
    found = {
        f"generate, on {PROMPTS} prompts": Clients(direct, 1, [(prompts, expected)]),
        f"one request of those {PROMPTS}": Clients(served, 1, [(prompts, expected)]),
    }
    singles = [([prompt], [new]) for prompt, new in zip(prompts, expected, strict=True)]
    for count in counts:
        places = range(max(4, count * REQUESTS_A_CLIENT))
        requests = [singles[place % PROMPTS] for place in places]
        found[f"{count} client{'s' * (count > 1)}"] = Clients(served, count, requests)
    return found


def main() -> None:
    parser = command.parser(__doc__, seconds=8)
    parser.add_argument("model", nargs="?", default=command.SMALL_MODEL)
    parser.add_argument("--clients", nargs="+", type=command.count, default=[1, 4, 16], metavar="N")
    args = parser.parse_args()
    require_extra("serve", "transformers", "fastapi", "uvicorn", "prometheus_client")
    device, results = command.start(args, __doc__)
    models.quieten()
    model = nf4fuse.load(args.model, device_map={"": device})
    with serving(args.model, device) as url:
        found = contenders(model, url, args.clients)
        entries = [Entry(name, [each], repeats=each.tokens) for name, each in found.items()]
        rows = race(entries, 1, torch.device("cpu"), args.seconds)
    for row, clients in zip(rows, found.values(), strict=True):
        row["latency"] = statistics.median(clients.latencies)
    results.add(rows, models.title_of(args.model), DTYPE_NAMES[model.dtype], "serving")
    print("\nThe median seconds of a request:", *(f"{row['latency']:.2f}" for row in rows))


if __name__ == "__main__":
    main()
