"""`nf4fuse serve`: Megatron's protocol and OpenAI's, over HTTP."""

import argparse
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import resources
from ..chat.responses import ResponseTemplate, response_template_of
from ..checks import require_extra
from ..distributed.world import rank_and_count
from ..engine.model import Model
from ..engine.params import Params
from ..engine.runner import Runner
from ..hf.loading.sources import Source, locate
from ..jobs.lines import read_whole
from ..packing.prompts import checked_ids, tokenize
from . import model as model_arguments
from . import ranks, throughput
from .arguments import KEY_VARIABLE, REQUEST_LIMITS
from .sampling import all_options

_TRIAL_TEXT = "Hello, world"
# The model's thread needs the GIL back after each kernel. Beside a thread that builds a large
# reply, it would wait Python's usual 5 ms each time.
_SWITCH_SECONDS = 0.0005
# The cache may take half of the free memory, and the largest request half of the rest.
_MEMORY_FOR_FULL_LIMITS = 2**32
_LEAST_SHARE_OF_LIMITS = 1 / 64


def run(args: argparse.Namespace) -> None:
    if args.throughput:
        if args.adapter or args.named_adapters or args.no_quantize:
            raise ValueError("a dry run times a plain NF4 block; omit --adapter and --no-quantize")
        return throughput.run(args)
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client", "transformers")
    model_arguments.check_sizes(
        args, "max_prompts", "max_queue", "max_body_bytes", "max_text_bytes", "max_reply_tokens"
    )
    if args.model in args.named_adapters:
        raise ValueError(f"--adapter needs another name than the model's, got {args.model!r}")
    if not 0 <= args.port <= 65535:
        raise ValueError(f"--port must be from 0 to 65535, got {args.port}")
    if args.tensor_parallel == 1:  # under torchrun too, each process is a server of its own
        return _serve(args)
    with ranks.connected(args):
        rank, count = rank_and_count()
        if count != args.tensor_parallel:
            raise ValueError(
                f"a server has no replicas, so --tensor-parallel must be the count of ranks, which "
                f"is {count}, got {args.tensor_parallel}"
            )
        if not rank:
            return _serve(args)
        model = _load_model(args, _adapter_sources(args))
        _stop_on_signals(lambda: None)  # torchrun signals all, and rank 0 has requests to finish
        return ranks.follow(model)


def _serve(args: argparse.Namespace) -> None:
    from ..server.running import Server, bind, is_loopback
    from ..server.service import NamedAdapter, Service, Settings

    key = _api_key(args)
    template = None if args.response_template is None else _read_template(args.response_template)
    with bind(args.host, args.port) as bound:  # first, since loading may take minutes
        if key is None and not is_loopback(bound):
            warnings.warn(f"without --api-key, all who reach {args.host} may use it", stacklevel=1)
        tokenizer = model_arguments.load_tokenizer(args)
        adapters: list[NamedAdapter] = []
        sources = _adapter_sources(args)
        for name, (inner, source) in zip(args.named_adapters, sources.items(), strict=True):
            has_own = source.file("tokenizer_config.json")
            own = model_arguments.load_tokenizer(args, source) if has_own else tokenizer
            adapters.append(NamedAdapter(name, inner, own))
        tokenizers = {args.model: tokenizer} | {each.name: each.tokenizer for each in adapters}
        for name, own in () if template else tokenizers.items():
            response_template_of(name, own)  # a broken one fails before the loading
        draft = model_arguments.load_draft_model(args, tokenizer)
        model = _load_model(args, sources)
        for name, own in tokenizers.items():
            _check_tokenizer(name, own, model)
        settings = Settings(
            name=args.model,
            micro_batch_size=args.micro_batch_size,
            token_budget=args.token_budget,
            api_key=key,
            max_prompts=args.max_prompts,
            max_queue=args.max_queue,
            max_cache_bytes=args.max_cache_bytes,
            draft_tokens=args.draft_tokens,
            draft_model=draft,
            shares_prefixes=not args.no_prefix_cache,
            response_template=template,
            **_request_limits(args),
        )
        options = all_options(args, model, {}, Params(temperature=1.0))
        service = Service(model, tokenizer, settings, adapters, options)
        _warm_up(service.runner)
        if not (service.runner.pads or model.share or model_arguments.uses_kernels(model)):
            del service  # a kernel has just failed, and stock code is faster than the reference
            service = Service(model, tokenizer, settings, adapters, options)
        server = Server(service, bound)
        _log_to_stderr()
        _stop_on_signals(server.stop)
        for served in (service.base, *service.adapters.values()):
            if served.tokenizer.chat_template:
                print(served.describe_chats(), file=sys.stderr)
        how = model_arguments.describe(service.runner)
        print(f"serving {args.model} at {server.url}; {how}", file=sys.stderr)
        sys.setswitchinterval(_SWITCH_SECONDS)
        server.run()
    ranks.dismiss(model)


def _read_template(path: str) -> ResponseTemplate:
    """Reads a response template, alone or within a tokenizer's config."""
    origin = f"the response template in {path}"
    try:
        data = read_whole(path, origin)
    except OSError as error:
        raise ValueError(f"--response-template cannot read {path!r}: {error.strerror}") from None
    try:
        spec = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from None
    if isinstance(spec, dict):
        spec = spec.get("response_template", spec)
    return ResponseTemplate(origin, spec)


def _request_limits(args: argparse.Namespace) -> dict[str, int]:
    """The flags' values, and for the others as much as the free memory allows."""
    share = min(resources.free_memory(torch.device("cpu")) / _MEMORY_FOR_FULL_LIMITS, 1)
    share = max(share, _LEAST_SHARE_OF_LIMITS)
    return {
        name: getattr(args, name) or int(most * share) for name, (most, _) in REQUEST_LIMITS.items()
    }


def _adapter_sources(args: argparse.Namespace) -> dict[str, Source]:
    """The named adapters, by the keys that PEFT will know them by.

    It takes no dots, and finds an adapter's tensors by a part of their names.
    """
    paths = enumerate(args.named_adapters.values())
    return {f"named{number:06}": _locate_adapter(args.model, path) for number, path in paths}


def _locate_adapter(model: str, path: str) -> Source:
    with model_arguments.naming(path):
        base, adapter = locate(model, path)
        if (revision := base.options.get("revision", "main")) != "main":
            raise ValueError(f"it needs revision {revision} of its base, so it cannot share it")
    assert adapter
    return adapter


def _load_model(args: argparse.Namespace, adapters: dict[str, Source]) -> Model:
    module = model_arguments.load_model(args, must_be_finite=True)
    if adapters:
        from ..hf.loading.named_adapters import add_named

        with model_arguments.naming(args.model):
            module = add_named(module, adapters)
    return Model(module, args.max_length, list(adapters))


def _check_tokenizer(name: str, tokenizer: Any, model: Model) -> None:
    """Refuses a tokenizer that gives ids which the model lacks, as another model's would."""
    with model_arguments.naming(name):
        (ids,) = tokenize(tokenizer, [_TRIAL_TEXT])
        checked_ids(f"the tokenizer's {_TRIAL_TEXT!r}", ids, model.vocabulary - 1)


@torch.inference_mode()
def _warm_up(runner: Runner[Any]) -> None:
    """Compiles the kernels, while the port is still closed and signals still end the process."""
    from tqdm import tqdm

    steps = runner.warm_ups()
    interval = 0.2 if sys.stderr.isatty() else 5  # spares a log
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
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level)


def _stop_on_signals(stop: Callable[[], None]) -> None:
    """Has a first signal let running requests finish, and a second end the process at once."""
    numbers = signal.SIGTERM, signal.SIGINT

    def handle(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        stop()

    for number in numbers:
        signal.signal(number, handle)
