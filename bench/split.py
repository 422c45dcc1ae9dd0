"""Times a model that is split over ranks of one machine, and measures what loading a share takes.

Ranks of one thread each race one rank with as many threads, on a few random blocks with a tiny
vocabulary. Times are per block. "our lead" is the split model's speed over that row's.
"""

import argparse
import contextlib
import functools
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import command
import nf4fuse
import random_models
import results
from nf4fuse.distributed.group import Group
from nf4fuse.engine.model import Model
from nf4fuse.engine.paged.compiling import borrow
from nf4fuse.hf.weights.synthetic import random_causal_lm
from random_models import count
from resident import own_peak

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
    for module in ("nf4fuse.hf.loading.quantizer", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)  # so that it does not count as loading
    torch.set_num_threads(threads)
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)


def load(folder: Path) -> dict[str, int]:
    ranks = torch.distributed.get_world_size()
    model, peak = own_peak(lambda: nf4fuse.load(folder, tensor_parallel=ranks, device_map="cpu"))
    _MODELS.append(model)
    blocks = sum(x.nbytes for name, x in model.state_dict().items() if ".layers." in name)
    return {
        "blocks": blocks,
        "page": borrow(Model(model)).compiled.layout.page_bytes,
        "peak": peak,
    }


def generate(prompts: list[list[int]], new_tokens: int) -> None:
    nf4fuse.generate(_MODELS[0], None, prompts, max_new_tokens=new_tokens, draft_tokens=0)


def score(prompt: list[int]) -> list[float]:
    return nf4fuse.score(_MODELS[0], None, [prompt])[0].logprobs


def all_reduce(values: int) -> float:
    """The mean seconds of one, between stretches of work."""
    group, x, times = Group(torch.distributed.get_world_size()), torch.zeros(values), []
    for _ in range(300):
        end = time.perf_counter() + 0.002
        while (start := time.perf_counter()) < end:
            pass
        group.all_reduce(x)
        times.append(time.perf_counter() - start)
    return statistics.fmean(times)


def races(split: OnAll, whole: OnAll, hidden: int, args: argparse.Namespace) -> list[results.Row]:
    ids = functools.partial(torch.randint, _VOCABULARY)
    prompt, found = ids((32,)).tolist(), []
    logprobs = [torch.tensor(side(score, prompt)[0]) for side in (split, whole)]
    error = results.error_of("nf4fuse, split", logprobs[0], logprobs[1].double(), _LIMIT)
    sides = {f"{args.ranks} ranks of one thread": split, f"one rank of {args.ranks}": whole}
    for title, rows, length, steps in (
        ("decode", 1, 1, args.steps),
        ("decode", 8, 1, args.steps // 2),
        ("prefill", 1, args.prefill, 1),
    ):
        work = generate, ids((rows, length)).tolist(), steps
        entries = [
            results.Entry(name, [functools.partial(side, *work)], 0, error, steps * args.blocks)
            for name, side in sides.items()
        ]
        own = results.race(entries, rows * length, torch.device("cpu"), args.seconds)
        results.show(title, own)
        found += [{"title": title, **row} for row in own]
    print()
    for tokens in (1, 8, args.prefill):
        seconds = max(split(all_reduce, tokens * hidden))
        print(f"An all-reduce of {tokens} token(s): {1e6 * seconds:,.0f} us")
        found.append({"title": "all-reduce", "tokens": tokens, "seconds": seconds})
    return found


def memory(kind: str, shares: list[dict[str, int]], whole: dict[str, int]) -> results.Row:
    own = {name: max(share[name] for share in shares) for name in whole}
    print(
        f"\nFrom {kind}, the fullest rank has {own['blocks'] / whole['blocks']:.1%} of the blocks' "
        f"{whole['blocks'] / 1e6:,.0f} MB, and {own['page'] / whole['page']:.1%} of the cache.\n"
        f"While loading, its own memory peaks at {own['peak'] / 1e6:,.0f} MB."
    )
    return {"title": f"loading from {kind}", "share": own, "whole": whole}


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__, seconds=15)
    add, shape = parser.add_argument, str(Path(__file__).parent / "configs" / "Llama-3-8B")
    add("model", nargs="?", default=shape, help="only its config is read")
    add("--blocks", type=count, default=4, help="default: 4")
    add("--ranks", type=count, default=2, help="default: 2; each needs a core")
    add("--steps", type=count, default=32, help="of decode in a call; default: 32")
    add("--prefill", type=count, default=256, help="tokens; default: 256")
    parser.set_defaults(device="cpu")
    args = command.parse(parser)
    if args.device != "cpu" or min(args.ranks, args.steps) < 2:
        parser.error("this runs on a CPU, with at least two ranks and two steps")
    return args


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    config, args.blocks, _ = random_models.shape_of(args)
    device, machine = command.start(args, __doc__)
    config.vocab_size, config.bos_token_id = _VOCABULARY, None
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    nf4 = random_causal_lm(config, args.blocks, torch.bfloat16, device)
    with tempfile.TemporaryDirectory() as folder:
        random_models.dense(nf4).save_pretrained(Path(folder, "bfloat16"))
        nf4.config.quantization_config = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
        nf4.save_pretrained(Path(folder, "NF4"))
        with started(args.ranks, 1) as split, started(1, args.ranks) as whole:
            shares, (all_of_it,) = (side(load, Path(folder, "NF4")) for side in (split, whole))
            rows = [
                *races(split, whole, config.hidden_size, args),
                memory("NF4", shares, all_of_it),
            ]
        with started(args.ranks, 1) as split:
            rows.append(memory("bfloat16", split(load, Path(folder, "bfloat16")), all_of_it))
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
