"""The `nf4fuse` command. Results go to standard output, and all else to standard error."""

import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from . import arguments


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return importlib.import_module(f"{__name__}.{args.command}").run(args) or 0
    except BrokenPipeError:  # the reader has gone, as `head` does; so must the flush at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ImportError, OSError, ValueError, FloatingPointError) as error:
        _say(f"error: {error}")
        return 1


def _say(message: str) -> None:
    print(f"nf4fuse: {message}", file=sys.stderr)
