"""The `nf4fuse` command. Results go to standard output, and all else to standard error."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from . import check, generate, score, serve


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nf4fuse", description="Run NF4 language models fast.")
    parser.add_argument("--version", action="version", version=f"nf4fuse {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate.add_arguments(commands.add_parser("generate", help="continue prompts"))
    score.add_arguments(commands.add_parser("score", help="give prompts' log-probabilities"))
    serve.add_arguments(commands.add_parser("serve", help="answer over HTTP"))
    check.add_arguments(commands.add_parser("check", help="test the kernels on this machine"))
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return args.run(args) or 0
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
