"""Every command's flags. Nothing heavy is imported here, so that --help answers at once."""

import argparse
import os
from typing import Any

from .. import __version__

KEY_VARIABLE = "NF4FUSE_API_KEY"
# Their defaults shrink where memory is short: with these, one request may take about 1 GB.
REQUEST_LIMITS = {
    "max_body_bytes": (2**25, "of a request"),
    "max_text_bytes": (2**21, "of one text to tokenize"),
    "max_reply_tokens": (3_000_000, "new or scored, with their alternatives"),
}
_DTYPES = ("float32", "bfloat16", "float16")


def parser() -> argparse.ArgumentParser:
    """The parser of all commands. The `command` that it finds names a module in this folder."""
    root = argparse.ArgumentParser(prog="nf4fuse", description="Run NF4 language models fast.")
    root.add_argument("--version", action="version", version=f"nf4fuse {__version__}")
    commands = root.add_subparsers(required=True, dest="command", metavar="COMMAND")
    _generate(commands.add_parser("generate", help="continue prompts"))
    _score(commands.add_parser("score", help="give prompts' log-probabilities"))
    _serve(commands.add_parser("serve", help="answer over HTTP"))
    _quantize(commands.add_parser("quantize", help="save a model in NF4"))
    _merge(commands.add_parser("merge", help="save an adapter merged into its NF4 base"))
    _throughput(commands.add_parser("throughput", help="time one block, from the config alone"))
    _model(commands.add_parser("check", help="test the kernels on this machine"), optional=True)
    return root


def _generate(parser: argparse.ArgumentParser) -> None:
    sources = parser.add_mutually_exclusive_group(required=True)
    sources.add_argument("--prompt", action="extend", nargs="+", metavar="TEXT", help="one or more")
    _job(parser, sources)
    add = parser.add_argument
    add("--max-new-tokens", type=int, default=64, metavar="N", help="default: 64")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="and among those that add up to P")
    add("--min-p", type=float, metavar="P", help="and those at least P times as likely as the best")
    add("--repetition-penalty", type=float, metavar="X", help="as in transformers; 1 is off")
    add("--presence-penalty", type=float, metavar="X", help="as at OpenAI, from -2 to 2")
    add("--frequency-penalty", type=float, metavar="X", help="likewise")
    add("--json-schema", metavar="SCHEMA", help="that each answer follows: JSON, or its file")
    _generation_config(parser)
    add("--seed", type=int, metavar="N", help="default: a new one for each job")
    add("--stop", action="append", metavar="TEXT", help="ends a completion; may be repeated")
    _drafts(parser)


def _score(parser: argparse.ArgumentParser) -> None:
    _job(parser)
    parser.set_defaults(draft_tokens=None, draft_model=None)


def _job(parser: argparse.ArgumentParser, sources: Any = None) -> None:
    """Adds a file job's flags. --input joins `sources`, a group that excludes each other."""
    (sources or parser).add_argument(
        "--input",
        metavar="FILE",
        required=sources is None,
        help="a prompt on each line, JSON, CSV or Parquet; - is standard input",
    )
    _model(parser)
    add = parser.add_argument
    formats = ["text", "jsonl", "csv", "parquet"]
    add("--format", choices=formats, help="default: by the suffix, or else the first line")
    add("--field", metavar="NAME", help="the prompt's field; default: prompt, or else text")
    add("--encoding", default="utf-8", help="of an input with no byte-order mark; default: utf-8")
    add("--output", metavar="FILE", help="JSON Lines; a job that was stopped continues")
    add("--overwrite", action="store_true", help="replace an output that exists")
    add("--chat", action="store_true", help="send each prompt as a user's chat message")
    _batches(parser)


def _serve(parser: argparse.ArgumentParser) -> None:
    _model(parser, names_adapters=True)
    _generation_config(parser)
    _batches(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, so this machine only")
    add("--port", type=int, default=5000, help="default: 5000; 0 takes any free one")
    add("--api-key", metavar="KEY", help=f"that clients must send; default: ${KEY_VARIABLE}")
    add("--max-prompts", type=int, default=4096, metavar="N", help="in a request; default: 4096")
    add("--max-queue", type=int, default=16384, metavar="N", help="that wait; default: 16384")
    for name, (most, meaning) in REQUEST_LIMITS.items():
        flag = f"--{name.replace('_', '-')}"
        add(flag, type=int, metavar="N", help=f"{meaning}; default: up to {most}")
    _drafts(parser)
    add("--no-prefix-cache", action="store_true", help="share no keys and values between prompts")
    meaning = "JSON that says how to read the model's calls and reasoning; default: its own"
    add("--response-template", metavar="FILE", help=meaning)
    add("--throughput", choices=["dry_run"], help="run `nf4fuse throughput`, and no server")
    _dry_run(parser.add_argument_group("with --throughput"))


def _quantize(parser: argparse.ArgumentParser) -> None:
    _checkpoint(parser)
    parser.add_argument(
        "folder", metavar="FOLDER", help="a new one, for the model and its tokenizer"
    )
    parser.add_argument(
        "--nested", action="store_true", help="quantize the scales too: 8%% smaller"
    )
    parser.set_defaults(adapter=None, no_quantize=False, quantize_experts=True)


def _merge(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="ADAPTER", help="a hub name or a folder; with --adapter, the base model's")
    add("folder", metavar="FOLDER", help="a new one, for the model and its tokenizer")
    add("--nf4", action="store_true", help="save NF4, rounded without bias; default: floats")
    add("--dtype", choices=_DTYPES, help="to save in; default: float32, or the base's with --nf4")
    add("--adapter", action=_Adapter, help="for another base model than its config names")
    add("--nested", action="store_true", help="a float base had nested scales in training")
    add("--quantize-experts", action="store_true", help="its float experts were NF4 in training")
    _device_flag(parser)
    parser.set_defaults(no_quantize=False)


def _throughput(parser: argparse.ArgumentParser) -> None:
    _config(parser)
    _tensor_parallel(parser, "also give the memory on each of N devices; default: 2, 4 and 8")
    _dry_run(parser)


def _dry_run(parser: Any) -> None:
    add = parser.add_argument
    add("--seconds", type=float, default=45.0, help="that the defaults are cut to fit; default: 45")
    add("--inference-steps", type=int, metavar="N", help="of one token each; default: up to 100")
    add("--forward-steps", type=int, metavar="N", help="default: up to 10")
    add("--forward-tokens", type=int, metavar="N", help="in each batch; default: up to 1024")
    add("--json", action="store_true", help="print one JSON object")


def _model(
    parser: argparse.ArgumentParser, optional: bool = False, names_adapters: bool = False
) -> None:
    _config(parser, optional)
    add = parser.add_argument
    meaning = "a LoRA adapter to put on the model"
    if names_adapters:
        meaning += "; or NAME=PATH, repeated, for requests to pick by their `model`"
        parser.set_defaults(named_adapters={})
    add("--adapter", action=_Adapter, help=meaning)
    add("--no-quantize", action="store_true", help="run a float checkpoint as it is")
    add("--quantize-experts", action="store_true", help="make float experts NF4 too")


def _config(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    _checkpoint(parser, optional)
    meaning = "in tokens; default: the model's context"
    parser.add_argument("--max-length", type=int, metavar="N", help=meaning)


def _checkpoint(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    add = parser.add_argument
    count = "?" if optional else None
    add("model", metavar="MODEL", nargs=count, help="a hub name or a folder, or an adapter's")
    add("--dtype", choices=_DTYPES, help="default: the checkpoint's")
    _device_flag(parser)


def _device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, help="default: the GPU, if there is one")


def _batches(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--micro-batch-size", type=int, metavar="M", help="the rows of a step")
    add("--token-budget", type=int, metavar="N", help="the most tokens of the running rows")
    add("--max-cache-bytes", type=int, metavar="N", help="the most memory for keys and values")
    _tensor_parallel(parser, "N ranks of torchrun hold the model between them")


def _tensor_parallel(parser: argparse.ArgumentParser, meaning: str) -> None:
    parser.add_argument("--tensor-parallel", type=int, default=1, metavar="N", help=meaning)


def _drafts(parser: argparse.ArgumentParser) -> None:
    meaning = "the most that a row guesses ahead; 0 is off; default: adaptive, on a GPU only with "
    parser.add_argument("--draft-tokens", type=int, metavar="N", help=meaning + "--draft-model")
    meaning = "a small model with the same tokenizer, which guesses ahead to save time"
    parser.add_argument("--draft-model", metavar="NAME", help=meaning)


def _generation_config(parser: argparse.ArgumentParser) -> None:
    meaning = "sampling settings that are left out come from the model's own"
    parser.add_argument("--generation-config", action="store_true", help=meaning)


class _Adapter(argparse.Action):
    """One plain adapter; or, where the command has `named_adapters`, any number with names."""

    def __call__(self, _parser: Any, args: Any, value: Any, _flag: Any = None) -> None:
        named = getattr(args, "named_adapters", None)
        is_plain = named is None or "=" not in value or os.path.exists(value)
        if args.adapter is not None or (is_plain and named):
            several = "`nf4fuse serve` takes several, each as NAME=PATH"
            raise ValueError(
                f"--adapter is given more than once, and not all have names; {several}"
            )
        if named is None or is_plain:
            args.adapter = value
            return
        name, _, path = value.partition("=")
        if not name or not path or name in named:
            raise ValueError(f"--adapter needs a name of its own and a path, got {value!r}")
        args.named_adapters = named | {name: path}


def _device(text: str) -> Any:
    from .devices import checked_device

    return checked_device(text)
