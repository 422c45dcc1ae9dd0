"""`nf4fuse throughput`: a block's speed and the model's memory, from its config alone."""

import argparse
import json
from typing import Any

import torch

from .. import backends
from ..checks import FLOAT_DTYPES, real
from ..engine.model import context_length
from ..hf.weights.fitting import format_size
from . import memory
from . import model as model_arguments
from .devices import default_device, describe_device
from .dry_run import DryRun, Result

_INFERENCE_SHARE = 0.3  # of the time
_USUAL_DEVICES = 2, 4, 8


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    seconds = real("--seconds", args.seconds, positive=True)
    model_arguments.check_flags(
        args, "inference_steps", "forward_steps", "forward_tokens", "tensor_parallel"
    )
    config = model_arguments.load_config(args)
    context = context_length(config, 0, args.max_length)
    lengths = {"--inference-steps": args.inference_steps, "--forward-tokens": args.forward_tokens}
    for flag, length in lengths.items():
        if length and length > context:
            raise ValueError(f"{flag} is past the context length of {context}, got {length}")
    device = args.device or default_device()
    dtype = getattr(torch, args.dtype) if args.dtype else config.dtype
    dtype = dtype if dtype in FLOAT_DTYPES else torch.float32

    with model_arguments.naming(args.model):
        dry_run = DryRun(config, dtype, device)
        empty = memory.empty_model(config, dtype)
    counts = _USUAL_DEVICES if args.tensor_parallel == 1 else (args.tensor_parallel,)
    needs = [_memory(empty, context, devices) for devices in (1, *counts)]
    facts: dict[str, Any] = {
        "model": args.model, "device": describe_device(device),
        "dtype": str(dtype).removeprefix("torch."), "quantization": "nf4",
        "kernels": backends.describe(torch.zeros(1, dtype=dtype, device=device)),
    }  # fmt: skip
    inference = dry_run.inference(_INFERENCE_SHARE * seconds, args.inference_steps, context)
    if not args.json:
        print(", ".join(f"{name}: {value}" for name, value in facts.items()))
        _show("Inference", inference)
    seconds *= 1 - _INFERENCE_SHARE
    forward = dry_run.forward(seconds, args.forward_steps, args.forward_tokens, context)
    if args.json:
        phases = {"inference": inference._asdict(), "forward": forward._asdict()}
        print(json.dumps(facts | phases | {"memory": needs}))
    else:
        _show("Forward pass", forward)
        _show_memory(needs)


def _memory(model: Any, tokens: int, devices: int) -> dict[str, Any]:
    try:
        weights, cache = memory.needed(model, tokens, devices)
    except ValueError as error:
        return {"devices": devices, "refused": str(error)}
    sizes = {"weight_bytes": weights, "cache_bytes": cache, "cache_tokens": tokens}
    return {"devices": devices, **sizes}


def _show_memory(needs: list[dict[str, Any]]) -> None:
    print(f"Memory of the whole model, with the cache of {needs[0]['cache_tokens']} tokens:")
    for need in needs:
        where = f"each of {need['devices']}" if need["devices"] > 1 else "1 device"
        if not (text := need.get("refused")):
            weights = need["weight_bytes"]
            cache = need["cache_bytes"]
            text = "{} ({} of weights, {} of cache)".format(
                *map(format_size, (weights + cache, weights, cache))
            )
        print(f"  {where:10} {text}")


def _show(phase: str, result: Result) -> None:
    print(
        f"{phase} throughput ({result.tokens_per_batch} tokens/batch, {result.steps} steps):\n"
        f"  nf4fuse {result.nf4fuse_tokens_per_second:12,.1f} tokens/sec per block\n"
        f"  stock   {result.stock_tokens_per_second:12,.1f} tokens/sec per block\n"
        f"  ratio   {result.ratio:12.2f} ({result.lowest_ratio:.2f} to {result.highest_ratio:.2f})",
        flush=True,
    )
