"""Times a model that is split over ranks of one machine, beside the whole model.

Ranks of one thread each race one rank with as many threads, on a few random blocks with a tiny
vocabulary. That shows what splitting costs, not what more machines gain. Times are per block.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import nf4fuse
from harness import command, models
from harness.command import count
from harness.results import Entry, Row, error_of, race

_VOCABULARY = 512
_LIMIT = 0.05  # of the log-probabilities, in bfloat16
_MODELS: list[Any] = []  # of this process

OnAll = Callable[..., list[Any]]


@contextlib.contextmanager
def started(ranks: int, threads: int) -> Iterator[OnAll]:
    """Gives a function that makes a call in each of that many new processes."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        options = multiprocessing.get_context("spawn"), _join
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, *options, (folder, rank, ranks, threads)))
            for rank in range(ranks)
        ]
        yield lambda *call: [future.result() for future in [pool.submit(*call) for pool in pools]]


def _join(folder: str, rank: int, ranks: int, threads: int) -> None:
    models.quieten()
    torch.set_num_threads(threads)
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)


def load(folder: str) -> None:
    ranks = torch.distributed.get_world_size()
    _MODELS.append(nf4fuse.load(folder, tensor_parallel=ranks, device_map="cpu"))


def generate(prompts: list[list[int]], new_tokens: int) -> None:
    nf4fuse.generate(_MODELS[0], None, prompts, max_new_tokens=new_tokens, draft_tokens=0)


def score(prompt: list[int]) -> list[float]:
    return nf4fuse.score(_MODELS[0], None, [prompt])[0].logprobs


def races(split: OnAll, whole: OnAll, args: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    prompt = torch.randint(_VOCABULARY, (32,)).tolist()
    ours, exact = (torch.tensor(side(score, prompt)[0]) for side in (split, whole))
    error = error_of("nf4fuse", ours, exact.double(), _LIMIT)
    for work, batch_size, length, steps in (
        ("decode, batch 1", 1, 1, args.steps),
        ("decode, batch 8", 8, 1, args.steps // 2),
        (f"prefill of {args.prefill}", 1, args.prefill, 1),
    ):
        call = generate, torch.randint(_VOCABULARY, (batch_size, length)).tolist(), steps
        repeats = steps * args.blocks
        entries = [
            Entry(
                f"nf4fuse, {args.ranks} ranks", [functools.partial(split, *call)], 0, error, repeats
            ),
            Entry("one rank", [functools.partial(whole, *call)], repeats=repeats),
        ]
        yield work, race(entries, batch_size * length, torch.device("cpu"), args.seconds)


@torch.no_grad()
def main() -> None:
    parser = command.parser(__doc__, seconds=8, cpu_only=True)
    add = parser.add_argument
    add("model", nargs="?", default=str(command.CONFIGS / "Llama-3-8B"), help="its config")
    add("--blocks", type=count, default=4, help="default: 4")
    add("--ranks", type=count, default=2, help="default: 2; each needs a core")
    add("--steps", type=count, default=32, help="of decode in a call; default: 32")
    add("--prefill", type=count, default=256, help="tokens; default: 256")
    args = parser.parse_args()
    if min(args.ranks, args.steps) < 2:
        parser.error(f"--ranks and --steps must be at least 2, got {args.ranks} and {args.steps}")
    device, results = command.start(args, __doc__)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    source = models.Source(args.model, True, args.blocks, _VOCABULARY)
    stock = source.stock("bfloat16", device)
    args.blocks = stock.config.num_hidden_layers
    stock.config.quantization_config = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    with (
        tempfile.TemporaryDirectory() as folder,
        started(args.ranks, 1) as split,
        started(1, args.ranks) as whole,
    ):
        stock.save_pretrained(folder)
        split(load, folder)
        whole(load, folder)
        for work, rows in races(split, whole, args):
            results.add(rows, source.title, "bfloat16", work)


if __name__ == "__main__":
    main()
