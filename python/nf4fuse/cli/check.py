"""`nf4fuse check`: are the kernels right on this machine, and on this model?"""

import argparse
import platform
import warnings
from collections import defaultdict
from importlib import metadata

import torch

from .. import __version__, backends, features
from ..backends import cases, ground, trust
from ..checks import FLOAT_DTYPES
from ..engine.api import score
from ..engine.choice import open_runner
from ..engine.model import Model
from ..engine.runner import Limits
from ..errors import FallbackWarning
from ..hf import gate, trial
from ..hf.patching.api import patch
from ..packing.prompts import checked_ids
from . import check_engine
from . import model as model_arguments
from .devices import default_device, describe_device

_PACKAGES = ("torch", "triton", "transformers", "bitsandbytes", "peft")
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
    if disabled := features.disabled():
        print(f"turned off: {', '.join(sorted(disabled))}")
    print(f"back end: {backends.describe(torch.zeros(1, device=device), checked=False)}")


def _check_ops(device: torch.device, dtype: torch.dtype) -> list[bool]:
    limit = cases.LIMITS[cases.rounding_of(dtype, device)]
    print(f"\n{dtype}: RMS difference from the reference, at most {limit:g}")
    backend = backends.find_unchecked(torch.zeros(1, dtype=dtype, device=device))
    if isinstance(backend, str) or backend.TRAITS.is_plain_torch:
        print(f"  skipped: {backend if isinstance(backend, str) else 'the reference is named'}")
        return []
    outcomes = []
    for case in (*cases.every_case(device, dtype), *check_engine.cases(device, dtype)):
        try:
            outcomes.append(_judge(case.name, cases.difference(case, backend), limit))
        except Exception as error:  # compilers and drivers have kinds of their own
            print(f"  {case.name:42}FAILED: {type(error).__name__}: {error}", flush=True)
            outcomes.append(False)
    if not check_engine.has_graphs(device, dtype):
        print(f"  {check_engine.GRAPHED:42}skipped: they are off, or this device has none")
    key = trust.key_of(backend, device, dtype)
    if all(outcomes):
        ground.remember(key)
    elif ground.recall(key) == "":  # an earlier pass no longer holds
        ground.forget(key)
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
        print("  FAILED: no layer runs on our kernels, which need bnb_4bit_quant_type='nf4'")
        return False

    limits = Model(model, args.max_length)
    ids = tokenizer(_TEXT).input_ids[: max(1, min(32, limits.context - 1))]
    ids = checked_ids("the tokenizer's output", ids, limits.vocabulary - 1)
    tokens = torch.tensor([ids], device=model.device)
    print(f"  runner: {open_runner(limits, Limits()).name}")
    prompt_tokens = max(len(ids) - trial.DECODE_STEPS, 1)
    ours = trial.own_outputs(limits.inner, tokens, prompt_tokens)
    (scored,) = score(model, None, [ids], max_length=args.max_length)
    with gate.as_stock():
        stock = trial.own_outputs(limits.inner, tokens, prompt_tokens)
    limit = trial.LIMITS[model.dtype]
    difference = trial.distance(model, ours, stock, prompt_tokens)
    passed = _judge(f"logits against stock's, at most {limit:g}", difference, limit)
    if len(ids) == 1:
        return passed
    expected = stock[0].float().log_softmax(1)[range(len(ids) - 1), ids[1:]].cpu()
    difference = float((torch.tensor(scored.logprobs) - expected).norm() / expected.norm())
    return _judge("the runner's log-probabilities, likewise", difference, limit) and passed


def _judge(name: str, difference: float, limit: float) -> bool:
    passed = difference <= limit
    print(f"  {name:42}{difference:.1e}  {'ok' if passed else 'FAILED'}", flush=True)
    return passed
