"""Times generation and prefill on a whole model with random weights, built from its config.

"our lead" is how many times faster the first row is than that row; under 1 is a loss. In generation
the times are per step. The engine pays for its whole call, setup and prefill included.
transformers' loop is slow, so it makes fewer tokens, and gets its prefill free. "error" is the RMS
difference from stock bitsandbytes' logits, over their RMS: of the chosen tokens from the best ones,
or of all that a forward pass gives.
"""

import argparse
import copy
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import command
import nf4fuse
import random_models
import results
from nf4fuse.engine.choice import open_runner
from nf4fuse.engine.model import Model
from nf4fuse.engine.runner import Limits
from nf4fuse.hf.weights.synthetic import random_causal_lm
from random_models import bytes_read, count

_LIMIT = 0.1  # rounding gives about 0.02 over 32 blocks of bfloat16, and a wrong token about 1
_PARTS = ["generate", "prefill"]
_OPTIONAL = ["no-graphs", "patched", "dense"]

Models = dict[str, Any]  # "nf4fuse", "bitsandbytes" and perhaps "dense"


def on_engine(model: Any, prompts: list[list[int]], new_tokens: int, graphs: bool) -> Tensor:
    with mock.patch.dict(os.environ, {} if graphs else {"NF4FUSE_DISABLE": "graphs"}):
        # Random weights loop, which would flatter drafts.
        completions = nf4fuse.generate(
            model, None, prompts, max_new_tokens=new_tokens, draft_tokens=0
        )
    return torch.tensor([completion.tokens for completion in completions])


def its_own(model: Any, prompts: Tensor, new_tokens: int) -> Tensor:
    """The model's own `generate`, on the engine. An idle logits processor keeps drafts out."""
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": new_tokens}
    tokens: Tensor = model.generate(prompts, remove_invalid_values=True, do_sample=False, **options)
    return tokens[:, prompts.shape[1] :]


def in_transformers_loop(model: Any, prompts: Tensor, new_tokens: int) -> Callable[[], Tensor]:
    """A call of `generate` that starts from a cache of all but the prompts' last tokens."""
    warnings.filterwarnings("ignore", "`past_key_values`")  # the one name all versions know
    cache = model(prompts[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
    options = {"attention_mask": torch.ones_like(prompts), "max_new_tokens": new_tokens}
    # A window's cache and a recurrent state cannot go back.
    can_crop = set(getattr(model.config, "layer_types", None) or ()) <= {"full_attention"}

    def call() -> Tensor:
        own = cache if can_crop else copy.deepcopy(cache)
        tokens: Tensor = model.generate(prompts, past_key_values=own, do_sample=False, **options)
        if can_crop:
            cache.crop(-new_tokens)
        return tokens[:, prompts.shape[1] :]

    return call


def last_logits(model: Any, ids: Tensor, count: int = 1) -> Tensor:
    logits: Tensor = model(ids, use_cache=True, logits_to_keep=count).logits
    return logits


def generation_entry(
    name: str, call: Callable[[], Tensor], model: Any, stock: Any, prompts: Tensor
) -> results.Entry:
    """Random weights have near ties, so a token need only be about as likely as stock's choice."""
    tokens = call().to(prompts.device)
    logits = last_logits(stock, torch.cat([prompts, tokens[:, :-1]], 1), tokens.shape[1])
    chosen = logits.gather(2, tokens[..., None])[..., 0]
    error = results.error_of(name, chosen, logits.amax(2).double(), _LIMIT)
    return results.Entry(name, [call], bytes_read(model), error, tokens.shape[1])


def generation(
    nf4: Any, models: Models, prompts: Tensor, args: argparse.Namespace
) -> list[results.Entry]:
    ours, stock = models["nf4fuse"], models["bitsandbytes"]
    engine = functools.partial(on_engine, prompts=prompts.tolist(), new_tokens=args.new_tokens)
    calls: dict[str, tuple[Callable[[], Tensor], Any]] = {
        "nf4fuse.generate": (lambda: engine(ours, graphs=True), ours)
    }
    calls["nf4fuse model.generate"] = lambda: its_own(ours, prompts, args.new_tokens), ours
    if prompts.is_cuda and "no-graphs" not in args.skip:
        twin = random_models.patched(nf4)  # or each call would undo what the other has kept
        calls["nf4fuse.generate, no graphs"] = lambda: engine(twin, graphs=False), twin
    for kind, model in models.items():
        if model is not ours or "patched" not in args.skip:
            loop = in_transformers_loop(model, prompts, args.loop_tokens)
            calls[f"{kind}, transformers' loop"] = loop, model
    return [generation_entry(name, *pair, stock, prompts) for name, pair in calls.items()]


def prefill(models: Models, prompt: Tensor) -> list[results.Entry]:
    ours, stock = models["nf4fuse"], models["bitsandbytes"]
    exact, entries = last_logits(stock, prompt).double(), []
    for kind, model in models.items():
        call = functools.partial(last_logits, model, prompt)
        error = results.error_of(kind, call(), exact, _LIMIT)
        entries.append(results.Entry(f"{kind} forward", [call], bytes_read(model), error))
    engine = functools.partial(on_engine, ours, prompt.tolist(), 1, True)
    entries.insert(1, generation_entry("nf4fuse.generate, one token", engine, ours, stock, prompt))
    return entries


@torch.no_grad()
def races(nf4: Any, args: argparse.Namespace) -> Iterator[tuple[str, list[results.Row]]]:
    """Each piece of work, and its rows."""
    stock = random_models.bitsandbytes(nf4)
    models = {"nf4fuse": random_models.patched(nf4), "bitsandbytes": stock}
    device = nf4.device
    if "dense" not in args.skip:
        models["dense"] = random_models.dense(stock)
    runner = open_runner(Model(models["nf4fuse"]), Limits.checked(None, None, None)).name
    if runner != "engine":
        raise ValueError(f"the model must run on the engine, got {runner}")
    ids = functools.partial(torch.randint, stock.config.vocab_size, device=device)
    for rows in args.rows if "generate" in args.parts else ():
        entries = generation(nf4, models, ids((rows, args.prompt)), args)
        found = results.race(entries, rows, device, args.seconds)
        pairs = zip(found, entries, strict=True)
        yield f"generate, {rows} row(s)", [row | {"new_tokens": e.repeats} for row, e in pairs]
    if "prefill" in args.parts:
        entries = prefill(models, ids((1, args.prefill)))
        yield "prefill", results.race(entries, args.prefill, device, args.seconds)


def parse_arguments() -> argparse.Namespace:
    parser = command.parser(__doc__)
    random_models.add_flags(parser, ["bfloat16", "float16"])
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--skip", nargs="+", choices=_OPTIONAL, default=[], help="contenders")
    parser.add_argument("--rows", nargs="+", type=count, default=[1, 16], help="default: 1 16")
    parser.add_argument("--vocabulary", type=count, help="to spare the head; default: the config's")
    for flag, default, meaning in (
        ("--prompt", 128, "tokens before generation"),
        ("--new-tokens", 256, "of nf4fuse.generate"),
        ("--loop-tokens", 16, "new tokens of transformers' loop"),
        ("--prefill", 1024, "tokens"),
    ):
        parser.add_argument(
            flag, type=count, default=default, help=f"{meaning}; default: {default}"
        )
    args = command.parse(parser)
    if args.prompt < 2:
        parser.error(f"--prompt must be at least 2, got {args.prompt}")
    return args


def main() -> None:
    args = parse_arguments()
    config, blocks, name = random_models.shape_of(args)
    if args.vocabulary:
        config.vocab_size = args.vocabulary
        config.bos_token_id = None
        name += f", with a vocabulary of {args.vocabulary}"
    device, machine = command.start(args, __doc__)
    print(
        f"\nAfter a prompt of {args.prompt}, nf4fuse.generate makes {args.new_tokens} tokens a "
        f"row, and transformers' model.generate makes {args.loop_tokens}."
    )
    rows = []
    for dtype in args.dtypes:
        nf4 = random_causal_lm(config, blocks, getattr(torch, dtype), device)
        for work, found in races(nf4, args):
            results.show(title := f"{name}, {dtype}: {work}", found)
            rows += [{"title": title, "dtype": dtype, **row} for row in found]
            if args.json:
                results.save(args.json, machine, rows)


if __name__ == "__main__":
    main()
