"""`nf4fuse check`: are the kernels right on this machine, and on this model?"""

import argparse
import itertools
import platform
import warnings
from collections import defaultdict
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from .. import __version__, backends
from ..backends import reference
from ..engine.api import score
from ..engine.model import Model
from ..engine.runner import Limits
from ..engine.runners import open_runner
from ..errors import FLOAT_DTYPES, FallbackWarning
from ..hf.patching import CPU_KERNEL, patch, unpatch
from ..packing.prompts import checked_ids
from . import check_engine, check_ops
from . import model as model_arguments
from .devices import default_device, describe_device

_PACKAGES = ("torch", "triton", "transformers", "bitsandbytes", "peft")
# RMS difference of the logits from stock's, over their RMS. It grows with a model's depth, so these
# leave room: a wrong kernel gives about 1.
_LOGIT_LIMITS = {torch.float32: 5e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_TEXT = "The quick brown fox jumps over the lazy dog, and then it runs back into the forest."


@torch.no_grad()
def run(args: argparse.Namespace) -> int:
    if args.model is None and args.adapter:
        raise ValueError(f"--adapter needs a MODEL, got only {args.adapter}")
    device = args.device or default_device()
    torch.manual_seed(0)
    _show_machine(device)
    dtypes = [getattr(torch, args.dtype)] if args.dtype else FLOAT_DTYPES
    outcomes = [outcome for dtype in dtypes for outcome in _check_ops(device, dtype)]
    if args.model is not None:
        outcomes.append(_check_model(args))
    if not outcomes:
        raise ValueError(f"no kernel can run on {device}, so nothing was checked")
    failed = outcomes.count(False)
    print(
        f"\n{failed} of {len(outcomes)} checks FAILED"
        if failed
        else f"\nall {len(outcomes)} checks passed"
    )
    return 1 if failed else 0


def _show_machine(device: torch.device) -> None:
    print(f"nf4fuse: {__version__}\npython: {platform.python_version()}")
    for package in _PACKAGES:
        try:
            print(f"{package}: {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            print(f"{package}: not installed")
    print(f"device: {describe_device(device)}")
    print(f"back end: {backends.describe(torch.zeros(1, device=device))}")


def _check_ops(device: torch.device, dtype: torch.dtype) -> list[bool]:
    limit = check_ops.LIMITS[dtype]
    print(f"\n{dtype}: RMS difference from the reference, at most {limit:g}")
    if backends.choose(None, torch.zeros(1, dtype=dtype, device=device)) is reference:
        print("  skipped: the kernels do not take it on this device")
        return []
    outcomes = []
    for case in itertools.chain(check_ops.cases(device, dtype), check_engine.cases(device, dtype)):
        try:
            outcomes.append(_judge(case.name, check_ops.difference(case, None), limit))
        except Exception as error:  # compilers and drivers have kinds of their own
            print(f"  {case.name:42}FAILED: {type(error).__name__}: {error}", flush=True)
            outcomes.append(False)
    if not check_engine.has_graphs(device, dtype):
        print(f"  {check_engine.GRAPHED:42}skipped: there are none on this device")
    return outcomes


def _check_model(args: argparse.Namespace) -> bool:
    tokenizer = model_arguments.load_tokenizer(args)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # the report says it
        model = model_arguments.load_model(args)
        report = patch(model)
    print(
        f"\n{args.model}: {len(report.fused)} attention modules fused, "
        f"{len(report.linears)} NF4 layers patched, {len(report.skipped)} modules skipped"
    )
    groups = defaultdict(list, {"fused": report.fused} if report.fused else {})
    for name, reason in report.skipped.items():
        groups[f"skipped, as {reason}"].append(name)
    for what, names in groups.items():
        print(f"  {what}: {names[0]}" + (f" and {len(names) - 1} more" if names[1:] else ""))
    if not report.linears:
        print("  FAILED: it has no NF4 layer; quantize it with bnb_4bit_quant_type='nf4'")
        return False

    limits = Model(model, args.max_length)
    ids = tokenizer(_TEXT).input_ids[: max(1, min(32, limits.context - 1))]
    ids = checked_ids("the tokenizer's output", ids, limits.vocabulary - 1)
    tokens = torch.tensor([ids], device=model.device)
    print(f"  runner: {open_runner(limits, Limits()).name}")
    ours = _logits(model, tokens)
    (scored,) = score(model, None, [ids], max_length=args.max_length)
    unpatch(model)
    for module in model.modules():
        if hasattr(module, CPU_KERNEL):  # it rounds to bfloat16, so it is no yardstick
            setattr(module, CPU_KERNEL, False)
    stock, limit = _logits(model, tokens), _LOGIT_LIMITS[model.dtype]
    difference = float((ours - stock).norm() / stock.norm())
    passed = _judge(f"logits against stock's, at most {limit:g}", difference, limit)
    if len(ids) == 1:
        return passed
    expected = stock[0].log_softmax(1)[range(len(ids) - 1), ids[1:]].cpu()
    difference = float((torch.tensor(scored.logprobs) - expected).norm() / expected.norm())
    return _judge("the runner's log-probabilities, likewise", difference, limit) and passed


def _logits(model: Any, tokens: Tensor) -> Tensor:
    """The logits of a prompt, and of one more token through the cache."""
    first = model(input_ids=tokens, use_cache=True)
    cache = {name: first[name] for name in ("cache", "past_key_values") if name in first}
    last = model(input_ids=tokens[:, :1], **cache)
    return torch.cat([first.logits, last.logits], 1).float()


def _judge(name: str, difference: float, limit: float) -> bool:
    passed = difference <= limit
    print(f"  {name:42}{difference:.1e}  {'ok' if passed else 'FAILED'}", flush=True)
    return passed
