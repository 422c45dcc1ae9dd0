"""A command under torchrun: its ranks connect, agree on their flags, and end together."""

import argparse
import atexit
import contextlib
import os
import sys
import time
from collections.abc import Iterator

import torch.distributed as dist

from ..checks import positive_int
from ..distributed import world
from ..distributed.group import Group
from ..distributed.heartbeat import beating
from ..distributed.link import FOREVER
from ..engine.model import Model
from . import STATUSES

_GRACE_SECONDS = 5  # in which a busy rank meets the loss by itself, and ends in good order
# They may differ between machines, or only rank 0 reads them.
_OWN_FLAGS = {
    "model", "adapter", "named_adapters", "device", "input", "prompt", "format", "field",
    "encoding", "output", "overwrite", "json_schema", "host", "port", "api_key", "draft_model",
}  # fmt: skip


def split_size(args: argparse.Namespace) -> int:
    """The ranks that hold one model."""
    size = positive_int("--tensor-parallel", args.tensor_parallel)
    world.check_size("--tensor-parallel", size)
    return size


@contextlib.contextmanager
def connected(args: argparse.Namespace) -> Iterator[None]:
    """Joins any other ranks. Within it, a lost rank ends this process, even an idle one."""
    if (count := world.rank_and_count()[1]) == 1:
        split_size(args)
        yield
        return
    everyone = Group(count)
    try:
        with beating(_end_at_loss):
            everyone.agree({"--tensor-parallel": args.tensor_parallel})
            if split_size(args) > 1:
                everyone.agree(_shared_flags(args))
            yield
    except BaseException as error:  # a thread that waits in gloo would abort Python's shutdown
        atexit.register(os._exit, STATUSES.get(type(error), 1))
        raise
    dist.destroy_process_group()


def follow(model: Model) -> None:
    """The life of a rank that holds a share, and does not lead."""
    from ..engine.paged import ranks

    ranks.follow(model, FOREVER)


def dismiss(model: Model) -> None:
    """Lets any such ranks go. After an error they get no word, so that the cause is said first."""
    if model.share:
        from ..engine.paged import ranks

        ranks.dismiss(model)


def _shared_flags(args: argparse.Namespace) -> dict[str, object]:
    flags = {f"--{k.replace('_', '-')}": v for k, v in vars(args).items() if k not in _OWN_FLAGS}
    return flags | {"the names of --adapter": list(getattr(args, "named_adapters", ()))}


def _end_at_loss(error: ConnectionError) -> None:
    time.sleep(_GRACE_SECONDS)
    with contextlib.suppress(OSError, ValueError):
        print(f"nf4fuse: error: {error}", file=sys.stderr, flush=True)
    os._exit(1)
