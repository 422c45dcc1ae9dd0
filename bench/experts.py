"""Times the blocks of a mixture of experts on a CPU, and the memory that loading them takes.

Times are per block, with a share of the whole call. Weights and tokens are random, so tokens spread
over the experts. "our lead" is how many times faster the first row is than that row; under 1 is a
loss. "error" is the RMS distance of the log-probabilities from those of transformers, on the same
decoded weights, over their spread.
"""

import argparse
import contextlib
import functools
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import command
import model_runs
import nf4fuse
import random_models
import results
from nf4fuse.hf.experts import dense_bytes, stack_names
from nf4fuse.hf.weights.synthetic import decode_experts
from random_models import count
from resident import own_peak

_PARTS = ["decode", "prefill", "memory"]
_IMPLEMENTATIONS = ("eager", "grouped_mm", "batched_mm")  # of transformers' experts
_VOCABULARY = 1024  # so that the head costs next to nothing
_CHECKED_TOKENS, _LIMIT = 32, 0.15
_CPU = torch.device("cpu")


def stock_call(model: Any, implementation: str, ids: torch.Tensor, piece: int) -> None:
    model.set_experts_implementation(implementation)
    cache = None
    for part in ids.split(piece, 1):
        output = model(part, past_key_values=cache, use_cache=True)
        cache = output.past_key_values


def error_of(ours: Any, stock: Any) -> float:
    ids = torch.randint(_VOCABULARY, (_CHECKED_TOKENS,))
    (scored,) = nf4fuse.score(ours, None, [ids.tolist()])
    exact = stock(ids[None]).logits[0, :-1].double().log_softmax(1)[range(len(ids) - 1), ids[1:]]
    mean = exact.mean()
    return results.error_of("nf4fuse", torch.tensor(scored.logprobs) - mean, exact - mean, _LIMIT)


def races(ours: Any, stock: Any, args: argparse.Namespace) -> list[results.Row]:
    error, blocks, rows = error_of(ours, stock), ours.config.num_hidden_layers, []
    timed_stock = None if args.no_stock else stock
    with contextlib.ExitStack() as stack:
        peers, folder = {}, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for format in model_runs.llama_formats(ours.config, _CPU):
            from llama_cpp_peer import LlamaCpp

            longest = max(args.steps, args.prefill)
            peer = LlamaCpp(ours.config, format, longest, torch.get_num_threads(), folder)
            context = stack.enter_context(contextlib.closing(peer)).context(longest)
            peers[f"llama.cpp {format}"] = stack.enter_context(contextlib.closing(context))
        for phase in [part for part in args.parts if part != "memory"]:
            tokens, steps = (1, args.steps) if phase == "decode" else (args.prefill, 1)
            entries = [
                results.Entry(name, [call], 0, error if name == "nf4fuse" else None, blocks * steps)
                for name, call in contenders(ours, timed_stock, peers, tokens, steps).items()
            ]
            found = results.race(entries, tokens, _CPU, args.seconds)
            results.show(title := f"{Path(args.model).name}, per block: {phase}", found)
            rows += [{"title": title, **row} for row in found]
    return rows


def contenders(
    ours: Any, stock: Any, peers: dict[str, Any], tokens: int, steps: int
) -> dict[str, Callable[[], object]]:
    """All compute every token's logits, or the last block would skip its experts."""
    ids = torch.randint(_VOCABULARY, (1, tokens * steps))
    hot = {"max_new_tokens": steps, "temperature": 100.0, "draft_tokens": 0}
    calls: dict[str, Callable[[], object]] = {
        "nf4fuse": functools.partial(nf4fuse.generate, ours, None, [[1]], **hot)
        if tokens == 1
        else functools.partial(nf4fuse.score, ours, None, [[*ids[0].tolist(), 0]])
    }
    # The last copies an expert for each of its tokens, which takes gigabytes in prefill.
    for name in _IMPLEMENTATIONS[: 3 if tokens == 1 else 2] if stock else ():
        calls[f"dense bf16, {name}"] = functools.partial(stock_call, stock, name, ids, tokens)

    def peer_call(context: Any) -> None:
        context.crop(0)
        for _ in range(steps):
            context.step(tokens, all_logits=True)

    return calls | {name: functools.partial(peer_call, peer) for name, peer in peers.items()}


def loading(folder: str) -> dict[str, int]:
    """Measures the memory of loading. It needs a process of its own, and omits the libraries."""
    import bitsandbytes  # noqa: F401
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    model, peak = own_peak(lambda: nf4fuse.load(folder, quantize_experts=True, device_map="cpu"))
    state = model.state_dict()
    stacks = [f"{path}.{name}" for path, m in model.named_modules() for name in stack_names(m)]
    experts = sum(tensor.nbytes for key, tensor in state.items() if key.startswith(tuple(stacks)))
    return {"peak": peak, "model": sum(t.nbytes for t in state.values()), "experts": experts}


def memory(stock: Any) -> list[results.Row]:
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(loading, folder).result()
    block = sum(weight.nbytes for weight in stock.model.layers[0].parameters())
    share = found["experts"] / sum(map(dense_bytes, stock.modules()))
    print(
        f"\nLoading from bfloat16: the experts keep {share:.1%} of their bytes. The peak is "
        f"{found['peak'] / 1e6:,.0f} MB:\nthe loaded model's {found['model'] / 1e6:,.0f} MB, and "
        f"{(found['peak'] - found['model']) / block:.2f} float blocks of {block / 1e6:,.0f} MB."
    )
    return [{"title": "loading", "float_block": block, "share_of_experts": share, **found}]


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__, seconds=8)
    add, shape = parser.add_argument, str(Path(__file__).parent / "configs" / "Qwen3-30B-A3B")
    add("model", nargs="?", default=shape, help="only its config is read")
    add("--blocks", type=count, default=4, help="default: 4, which takes 12 GB")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    add("--steps", type=count, default=32, help="of decode in a call; default: 32")
    add("--prefill", type=count, default=256, help="tokens; default: 256")
    add("--no-stock", action="store_true", help="check against transformers, but do not time it")
    parser.set_defaults(device="cpu")
    args = command.parse(parser)
    if args.device != "cpu":
        parser.error("this runs on a CPU")
    return args


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    config, blocks, _ = random_models.shape_of(args)
    import transformers  # `shape_of` says if it is missing

    _, machine = command.start(args, __doc__)
    warnings.filterwarnings("ignore", "`past_key_values`")  # the one name all versions know
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    nf4 = random_models.mixture(config, blocks, _VOCABULARY)
    ours, stock = random_models.patched(nf4), decode_experts(random_models.dense(nf4))
    rows = races(ours, stock, args) if args.parts != ["memory"] else []
    if "memory" in args.parts:
        rows += memory(stock)
    if args.json:
        results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
