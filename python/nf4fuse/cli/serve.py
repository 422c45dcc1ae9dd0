"""`nf4fuse serve`: Megatron's protocol and OpenAI's, over HTTP."""

import argparse
import ipaddress
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable

import torch

from ..engine.model import Model
from ..engine.runner import Runner
from ..errors import require_extra
from ..packing.prompts import checked_ids, tokenize
from . import model as model_arguments
from . import throughput
from .arguments import KEY_VARIABLE

_TRIAL_TEXT = "Hello, world"


def run(args: argparse.Namespace) -> None:
    if args.throughput:
        if args.adapter or args.no_quantize:
            raise ValueError("a dry run times a plain NF4 block; omit --adapter and --no-quantize")
        return throughput.run(args)
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client", "transformers")
    from ..server.running import Server, bind
    from ..server.service import Service, Settings

    model_arguments.check_sizes(args, "max_prompts", "max_queue", "max_body_bytes")
    if not 0 <= args.port <= 65535:
        raise ValueError(f"--port must be from 0 to 65535, got {args.port}")
    key = _api_key(args)
    batches = args.micro_batch_size, args.token_budget
    limits = args.max_body_bytes, args.max_prompts, args.max_queue, args.max_cache_bytes
    with bind(args.host, args.port) as bound:  # first, since loading may take minutes
        if key is None and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
            warnings.warn(f"without --api-key, all who reach {args.host} may use it", stacklevel=1)
        tokenizer = model_arguments.load_tokenizer(args)
        model = Model(model_arguments.load_model(args, must_be_finite=True), args.max_length)
        with model_arguments.naming(args.model):  # the tokenizer may be another model's
            (ids,) = tokenize(tokenizer, [_TRIAL_TEXT])
            checked_ids(f"the tokenizer's {_TRIAL_TEXT!r}", ids, model.vocabulary - 1)
        shortcuts = args.draft_tokens, not args.no_prefix_cache
        service = Service(
            model, tokenizer, Settings(args.model, *batches, key, *limits, *shortcuts)
        )
        _warm_up(service.runner)
        server = Server(service, bound)
        _log_to_stderr()
        _stop_on_signals(server.stop)
        how = model_arguments.describe(service.runner)
        print(f"serving {args.model} at {server.url}; {how}", file=sys.stderr)
        server.run()


@torch.inference_mode()
def _warm_up(runner: Runner) -> None:
    """The port is still closed, and signals still end the process."""
    from tqdm import tqdm

    steps, interval = runner.warm_ups(), 0.2 if sys.stderr.isatty() else 5  # spares a log
    options = {"unit": " steps", "mininterval": interval, "miniters": 1, "disable": not steps}
    try:
        with tqdm(steps, "compiling kernels", **options) as shown:
            for step in shown:
                step()
    except torch.OutOfMemoryError as error:
        raise runner.explained(error, generates=True) from error


def _api_key(args: argparse.Namespace) -> str | None:
    key: str | None = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not key.strip():  # most likely from a variable that was never set
        raise ValueError(f"the API key is empty; give one, or omit --api-key and {KEY_VARIABLE}")
    return key and key.strip()


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    for name, level in (("nf4fuse.server", logging.INFO), ("uvicorn", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def _stop_on_signals(stop: Callable[[], None]) -> None:
    """The first one lets running requests finish, and a second ends the process at once."""
    numbers = signal.SIGTERM, signal.SIGINT

    def handle(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        stop()

    for number in numbers:
        signal.signal(number, handle)
