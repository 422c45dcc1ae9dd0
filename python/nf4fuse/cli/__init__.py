"""The `nf4fuse` command. Results go to standard output, and all else to standard error."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import TextIO

from . import arguments


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = arguments.parser().parse_args(argv)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            status = importlib.import_module(f"{__name__}.{args.command}").run(args)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        _say("error: the reader of the output has gone")
        return 141
    except KeyboardInterrupt:
        return 130
    except (ImportError, OSError, ValueError, FloatingPointError) as error:
        _say(f"error: {error}")
        return 1
    except (MemoryError, RuntimeError) as error:
        from ..errors import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _say(f"error: out of memory; try a smaller batch or model ({error})")
        return 1
    finally:
        for stream in (sys.stdout, sys.stderr):
            _flush_or_drop(stream)


def _say(message: str) -> None:
    with contextlib.suppress(OSError):
        print("nf4fuse:", *message.splitlines(), file=sys.stderr)


def _flush_or_drop(stream: TextIO) -> None:
    """Python would try again as it exits, and complain."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
