"""The `nf4fuse` command. Results go to standard output, and all else to standard error."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import TextIO

from . import arguments

STATUSES = {KeyboardInterrupt: 130, BrokenPipeError: 141}  # as of a shell; other errors give 1
_SAVING = "quantize", "merge"


def main(argv: Sequence[str] | None = None) -> int:
    sys.stderr = sys.stderr or io.StringIO()  # None if it is closed
    try:
        if sys.stdout is None:
            raise OSError("standard output is closed")
        with _ending_at_ctrl_c():
            _announce(sys.argv[1:] if argv is None else argv)
            args = _parse(argv)
            command = importlib.import_module(f"{__name__}.{args.command}")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            _keep_to_limits()
            status = command.run(args)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        _say("error: the reader of the output has gone")
        return STATUSES[BrokenPipeError]
    except KeyboardInterrupt:
        return STATUSES[KeyboardInterrupt]
    except (ImportError, OSError, ValueError, FloatingPointError) as error:
        _say(f"error: {error}")
        return 1
    except (MemoryError, RuntimeError) as error:
        from ..errors import DeviceMemoryError, is_out_of_memory

        if not is_out_of_memory(error):
            raise
        general = f"out of memory; try a smaller batch or model ({error})"
        _say(f"error: {error.with_flags() if isinstance(error, DeviceMemoryError) else general}")
        return 1
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            _flush_or_drop(stream)


def _announce(words: Sequence[str]) -> None:
    """Importing torch takes seconds, in which a user should see that something happens.

    It comes before the parsing, since --device imports torch too. A log gets it only from the
    commands that show their progress there.
    """
    is_work = len(words) > 1 and not {"-h", "--help", "--version"}.intersection(words)
    if is_work and "torch" not in sys.modules and (sys.stderr.isatty() or words[0] in _SAVING):
        _say("loading PyTorch and the model")


def _keep_to_limits() -> None:
    import torch

    from .. import resources

    resources.spare_address_space()
    # torch starts a thread for each of the host's cores, whatever a container's quota.
    is_chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    if not is_chosen and (cores := resources.usable_cores()) < torch.get_num_threads():
        torch.set_num_threads(cores)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses the flags, and writes any help itself: argparse would hide a failure to write."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as text:
            return arguments.parser().parse_args(argv)
    finally:
        print(text.getvalue(), end="", flush=True)


@contextlib.contextmanager
def _ending_at_ctrl_c() -> Iterator[None]:
    """Exits at once on Ctrl-C.

    Importing torch swallows a KeyboardInterrupt, and leaves numpy half imported.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(STATUSES[KeyboardInterrupt]))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print("nf4fuse:", *message.splitlines(), file=sys.stderr)


def _flush_or_drop(stream: TextIO) -> None:
    """Flushes a stream, or drops its text: Python would try again as it exits, and complain."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
